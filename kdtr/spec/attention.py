"""Tree-verify attention over a paged KV cache."""

import math
from dataclasses import replace

import numpy as np

from kdtr.errors import InputError
from kdtr.spec.cache import PAGE_TABLE, PREFIX_LEN
from kdtr.spec.call import Call
from kdtr.spec.limits import INT32_MAX, MAX_GPU_POSITIONS
from kdtr.spec.op import HALF_TYPES, Field, Limit, OpSpec, Role
from kdtr.spec.tree import ANY_NODES, NODE_COUNT, NUM_NODES, VISIBILITY, mask_width

_Q = Field("q", np.float32, "B N H C", other_types=HALF_TYPES, strided=True)
_REQUESTS = PAGE_TABLE, PREFIX_LEN, VISIBILITY, NUM_NODES, Field("scale", np.float32)
_OUTPUT = _Q.alike(
    "output", "B N H v_dim", role=Role.APPROXIMATE, length="num_nodes", strided=False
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


def _finite_scale(call: Call) -> None:
    if math.isinf(call["scale"]):
        raise InputError(f"scale must be finite, not {call['scale']}")


def _whole_groups(call: Call) -> None:
    heads, kv_heads = call.sizes["H"], call.sizes["H_kv"]
    if heads % kv_heads:
        raise InputError(f"q has {heads} heads, which is not a multiple of the caches' {kv_heads}")


VERIFY_ATTN_MLA = OpSpec(
    "verify_attn_mla",
    inputs=(_Q, _Q.alike("kv_cache", "pages page_size C"), *_REQUESTS, Field("v_dim", np.int32)),
    outputs=(_OUTPUT, _LSE),
    limits=_LIMITS | {"v_dim": Limit(1, within="C")},
    derived={"W": mask_width, "H_kv": lambda sizes: 1},
    rules=(_finite_scale,),
)

VERIFY_ATTN_GQA = replace(
    VERIFY_ATTN_MLA,
    name="verify_attn_gqa",
    inputs=(
        _Q,
        _Q.alike("k_cache", "pages page_size H_kv C"),
        _Q.alike("v_cache", "pages page_size H_kv C"),
        *_REQUESTS,
        Field("window", np.int32, optional=True, released=True),
    ),
    limits=_LIMITS | {"window": Limit(1)},
    derived={"W": mask_width, "v_dim": lambda sizes: sizes["C"]},
    rules=(_finite_scale, _whole_groups),
)
