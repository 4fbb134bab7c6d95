"""Trees and accept results in other engines' layouts. Their inputs are an op's result's fields."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from kdtr.errors import InputError
from kdtr.spec import tree
from kdtr.spec.cache import PREFIX_LEN
from kdtr.spec.op import Field, Limit, OpSpec
from kdtr.spec.values import HostArray

_MASK_TYPES = ("bfloat16", "float16", "float32")
_PREFIXES = PREFIX_LEN, Field("max_prefix", np.int32), Field("window", np.int32, optional=True)

# An entry's value when it is hidden, and when it is visible.
BOOLEANS = np.array([False, True])
INFINITE_BIAS = np.array([-np.inf, 0], np.float32)


def from_result(spec: OpSpec, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments`, with the result `name` replaced by the spec's inputs that it holds."""
    given = dict(arguments)
    result = given.pop(name)
    for field in spec.inputs:
        if field.name not in given:
            if not hasattr(result, field.name):
                kind = type(result).__name__
                raise InputError(f"{name} must be a result with the field {field.name}, not {kind}")
            given[field.name] = getattr(result, field.name)
    return given


def _of_tree(name: str, inputs: tuple[Field, ...], *outputs: Field) -> OpSpec:
    within = "max_prefix" if _PREFIXES[1] in inputs else ""
    return OpSpec(
        name,
        (*inputs, tree.NUM_NODES),
        outputs,
        limits={
            "N": tree.NODES,
            "num_nodes": tree.NODE_COUNT,
            "max_prefix": Limit(0),
            "window": Limit(1),
            "prefix_len": Limit(0, within=within),
        },
        derived={
            "W": tree.mask_width,
            "1": lambda sizes: 1,
            "B+1": lambda sizes: sizes["B"] + 1,
            "B*N": lambda sizes: sizes["B"] * sizes["N"],
            "B*N*N": lambda sizes: sizes["B*N"] * sizes["N"],
            "max_prefix+N": lambda sizes: sizes["max_prefix"] + sizes["N"],
        },
    )


class Ragged(NamedTuple):
    """A flat mask: an [N, prefix + N] block for each request, each starting on a byte."""

    spec: OpSpec
    bits: int  # mask entries in a byte


def _ragged(name: str, bits: int, dtype: DTypeLike, index: type[np.integer], filler: int) -> Ragged:
    def capacity(sizes: Mapping[str, int]) -> int:
        size = sizes["B"] * -(-sizes["N"] * sizes["max_prefix+N"] // bits)
        if size > np.iinfo(index).max:
            raise InputError(
                f"max_prefix {sizes['max_prefix']} makes a mask of {size} bytes, "
                f"which is too many for its {index.__name__} offsets"
            )
        return size

    outputs = Field("mask", dtype, "bytes", padding=filler), Field("indptr", index, "B+1")
    spec = _of_tree(name, (tree.VISIBILITY, *_PREFIXES), *outputs)
    return Ragged(replace(spec, derived={**spec.derived, "bytes": capacity}), bits)


def transformers_form(dtype: object) -> tuple[OpSpec, HostArray]:
    """The spec for a mask of `dtype` (a name, or a numpy or torch type), and its two values."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _MASK_TYPES:
        raise InputError(f"dtype is {name}, but should be {' or '.join(_MASK_TYPES)}")
    return _transformers_form(name)


@functools.cache
def _transformers_form(name: str) -> tuple[OpSpec, HostArray]:
    lowest = float(ml_dtypes.finfo(name).min)  # type: ignore[no-untyped-call]
    spec = _of_tree(
        "transformers_inputs",
        (tree.VISIBILITY, tree.DEPTHS, *_PREFIXES),
        Field("attention_mask", name, "B 1 N max_prefix+N", padding=lowest),
        Field("position_ids", np.int64, "B N"),
    )
    return spec, np.array([lowest, 0], name)


SGLANG_FULL_MASK = _ragged("sglang_full_mask", 1, np.bool_, np.int64, filler=1)
FLASHINFER_MASK = _ragged("flashinfer_mask", 8, np.uint8, np.int32, filler=0)
SGLANG_TREE_MASK = _of_tree("sglang_tree_mask", (tree.VISIBILITY,), Field("mask", bool, "B*N*N"))
VLLM_BIAS = _of_tree("vllm_bias", (tree.VISIBILITY,), Field("mask", np.float32, "B N N"))
SGLANG_TREE = _of_tree(
    "sglang_tree",
    (tree.TOKENS, tree.DEPTHS, *tree.LINKS, PREFIX_LEN),
    Field("draft_token", np.int64, "B*N"),
    Field("positions", np.int64, "B*N"),
    Field("retrive_index", np.int64, "B N"),
    Field("retrive_next_token", np.int64, "B N"),
    Field("retrive_next_sibling", np.int64, "B N"),
)
TRTLLM_TREE = _of_tree(
    "trtllm_tree",
    (tree.VISIBILITY, tree.DEPTHS),
    Field("packed_mask", np.int32, "B N W"),
    Field("position_offsets", np.int32, "B N"),
)
SGLANG_ACCEPT = OpSpec(
    "sglang_accept",
    (tree.ACCEPTED_PATH, tree.PROPOSED, tree.COMMIT_LEN, Field("width", np.int32, optional=True)),
    (
        Field("predicts", np.int32, "B*N"),
        Field("accept_index", np.int32, "B width", padding=-1),
        Field("accept_token_num", np.int32, "B"),
    ),
    limits={
        "B*N": Limit(0, meaning="the batch's node count"),
        "commit_len": tree.NODE_COUNT,
        "width": Limit(1),
    },
    derived={"B*N": lambda sizes: sizes["B"] * sizes["N"], "width": lambda sizes: sizes["N"]},
)
