"""Tree-verify attention over a paged KV cache."""

from dataclasses import replace

import numpy as np

from kdtr.errors import InputError
from kdtr.spec.cache import PAGE_TABLE, PREFIX_LEN
from kdtr.spec.call import Call, finite_scale
from kdtr.spec.limits import INT32_MAX, MAX_GPU_POSITIONS
from kdtr.spec.op import FP8_TYPES, HALF_TYPES, Field, Limit, OpSpec, Role
from kdtr.spec.tree import ANY_NODES, NODE_COUNT, NUM_NODES, VISIBILITY, mask_width

_Q = Field("q", np.float32, "B N H C", other_types=(*HALF_TYPES, FP8_TYPES[0]), strided=True)
_REQUESTS = PAGE_TABLE, PREFIX_LEN, VISIBILITY, NUM_NODES, Field("scale", np.float32)
_OPTIONS = (
    Field("softcap", np.float32, optional=True),
    Field("sinks", np.float32, "H", optional=True),
    Field("k_scale", np.float32, optional=True),
    Field("v_scale", np.float32, optional=True),
    Field("q_scale", np.float32, optional=True),
)
_OUTPUT = _Q.alike(
    "output",
    "B N H v_dim",
    role=Role.APPROXIMATE,
    length="num_nodes",
    strided=False,
    fp8_becomes="bfloat16",
)
_LSE = Field(
    "lse", np.float32, "B N H", Role.APPROXIMATE, optional=True, length="num_nodes", padding=-np.inf
)
_LIMITS = {
    "N": ANY_NODES,
    "H": Limit(0, gpu=(1, INT32_MAX), meaning="the head count"),
    "H_kv": Limit(1, meaning="the KV head count"),
    "C": Limit(1, meaning="the head size"),
    "page_size": Limit(0, gpu=(1, MAX_GPU_POSITIONS)),
    "num_nodes": NODE_COUNT,
}


def _cache(name: str, axes: str) -> Field:
    return _Q.alike(name, axes, quantized_types=FP8_TYPES)


def _positive_factors(call: Call) -> None:
    limits = np.finfo(np.float32)
    for name in ("softcap", "k_scale", "v_scale", "q_scale"):
        if call[name] is not None and not float(limits.tiny) <= call[name] <= float(limits.max):
            raise InputError(
                f"{name} must be positive and finite in float32, or left out, not {call[name]}"
            )


def _scaled_fp8(call: Call) -> None:
    types = {f.name: str(call[f.name].dtype) for f in call.spec.inputs if f.quantized_types}
    if not any(dtype.startswith("float8") for dtype in types.values()):
        return
    found = " and ".join(f"{name} has type {dtype}" for name, dtype in types.items())
    if len(set(types.values())) > 1:
        raise InputError(f"{found}, but they should be the same")
    q_type = str(call["q"].dtype)
    if q_type == "float8_e4m3fn":
        if q_type not in types.values():
            raise InputError(f"{found}, but should be {q_type}, as q is")
        if call["q_scale"] is None:
            raise InputError(f"q has type {q_type}, so give q_scale, even if it is 1")
    elif q_type not in ("bfloat16", "float16"):
        raise InputError(f"{found}, so q should be bfloat16 or float16, not {q_type}")
    if call["k_scale"] is None and call["v_scale"] is None:
        raise InputError(f"{found}, so give k_scale and v_scale, even if they are 1")


def _whole_groups(call: Call) -> None:
    heads, kv_heads = call.sizes["H"], call.sizes["H_kv"]
    if heads % kv_heads:
        raise InputError(f"q has {heads} heads, which is not a multiple of the caches' {kv_heads}")


VERIFY_ATTN_MLA = OpSpec(
    "verify_attn_mla",
    inputs=(
        _Q,
        _cache("kv_cache", "pages page_size C"),
        *_REQUESTS,
        Field("v_dim", np.int32),
        *_OPTIONS,
    ),
    outputs=(_OUTPUT, _LSE),
    limits=_LIMITS | {"v_dim": Limit(1, within="C")},
    derived={"W": mask_width, "H_kv": lambda sizes: 1},
    rules=(finite_scale, _positive_factors, _scaled_fp8),
)


VERIFY_ATTN_GQA = replace(
    VERIFY_ATTN_MLA,
    name="verify_attn_gqa",
    inputs=(
        _Q,
        _cache("k_cache", "pages page_size H_kv C"),
        _cache("v_cache", "pages page_size H_kv v_dim"),
        *_REQUESTS,
        Field("window", np.int32, optional=True),
        Field("v_dim", np.int32, optional=True),
        *_OPTIONS,
    ),
    limits=_LIMITS | {"window": Limit(1), "v_dim": Limit(1)},
    derived={"W": mask_width, "v_dim": lambda sizes: sizes["C"]},
    rules=(*VERIFY_ATTN_MLA.rules, _whole_groups),
)
