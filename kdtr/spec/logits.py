"""From rows of logits to a draft table or a tree, and to the target's token after each node."""

from dataclasses import replace

import numpy as np

from kdtr.errors import InputError
from kdtr.spec.call import Call
from kdtr.spec.limits import INT64_MAX, INT64_MIN, MAX_VOCABULARY, MAX_WIDTH
from kdtr.spec.masks import mask_words
from kdtr.spec.op import HALF_TYPES, Field, Limit, OpSpec, Role, chain
from kdtr.spec.tree import DEPTH, NODE_COUNT, TREE_BUILD
from kdtr.spec.values import integer

VOCABULARY = Limit(1, MAX_VOCABULARY, meaning="the vocabulary")

# The options of every op that samples, and the axis that they derive.
FILTERS = (
    Field("allowed", np.uint32, "B N VW", Role.MASK, optional=True, bit_axis="V"),
    Field("top_k", np.int32, "B", optional=True),
    Field("top_p", np.float32, "B", optional=True),
    Field("min_p", np.float32, "B", optional=True),
    Field("joint_filters", np.bool_, optional=True, default=False),
)
ANY_INT64 = Limit(INT64_MIN, INT64_MAX)
FILTER_AXES = {"VW": lambda sizes: mask_words(sizes["V"])}


def _temperature_has_uniform(call: Call) -> None:
    if call["temperature"] is not None and call["uniform"] is None:
        raise InputError("temperature needs uniform, the random numbers to draw by")


def _filters_have_temperature(call: Call) -> None:
    for name in "top_k", "top_p", "min_p":
        if call[name] is not None and call["temperature"] is None:
            raise InputError(f"{name} needs temperature and uniform: without them a pick is greedy")


DRAFT_TOPK = OpSpec(
    "draft_topk",
    inputs=(
        Field("logits", np.float32, "B D V", other_types=HALF_TYPES, strided=True),
        Field("k", np.int32),
    ),
    outputs=(
        Field("top_log_probs", np.float32, "B D k", Role.APPROXIMATE),
        Field("top_token_ids", np.int32, "B D k"),
    ),
    limits={"D": DEPTH, "V": VOCABULARY, "k": Limit(0, MAX_WIDTH, within="V")},
)

TARGET_PICK = OpSpec(
    "target_pick",
    inputs=(
        Field("logits", np.float32, "B N V", other_types=HALF_TYPES, strided=True),
        Field("num_nodes", np.int32, "B", optional=True),
        Field("temperature", np.float32, "B", optional=True),
        Field("uniform", np.float32, "B N", optional=True),
        *FILTERS,
    ),
    outputs=(Field("target_predict", np.int32, "B N", length="num_nodes", padding=-1),),
    limits={"V": VOCABULARY, "num_nodes": NODE_COUNT, "top_k": ANY_INT64},
    derived=FILTER_AXES,
    rules=(_temperature_has_uniform, _filters_have_temperature),
)


def _k_within_vocabulary(call: Call) -> None:
    integer("k", call.sizes["k"], 0, min(call.sizes["V"], MAX_WIDTH))


_STAGES = chain("draft_tree", DRAFT_TOPK, TREE_BUILD)
_INPUTS = {field.name: field for field in _STAGES.inputs}

DRAFT_TREE = replace(
    _STAGES,
    inputs=[
        replace(_INPUTS[name], optional=True) if name == "k" else _INPUTS[name]
        for name in ("logits", "root_token", "budget", "k", "min_score", "pad_token", "max_nodes")
    ],
    outputs=[
        replace(field, role=Role.APPROXIMATE) if field.name == "scores" else field
        for field in TREE_BUILD.outputs
    ],
    # An option that overrides a derived axis is read before V is known, so a rule bounds it.
    limits={**_STAGES.limits, "k": Limit()},
    derived={
        **_STAGES.derived,
        "k": lambda sizes: min(sizes["budget"], sizes["V"], MAX_WIDTH),
        "K": lambda sizes: sizes["k"],
    },
    rules=[_k_within_vocabulary],
)
