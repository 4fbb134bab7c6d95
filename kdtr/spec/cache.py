"""Compaction of the paged KV cache."""

import numpy as np

from kdtr.spec.op import FP8_TYPES, HALF_TYPES, Field, OpSpec, Role
from kdtr.spec.tree import ACCEPTED_PATH, ANY_NODES, COMMIT_LEN, NODE_COUNT

# What a bundle can hold. The op itself moves bytes, and so takes any type.
CACHE_TYPES: tuple[type[np.generic], ...] = (
    *(np.float32, *HALF_TYPES, np.float64),
    *(*FP8_TYPES, np.bool_),
    *(np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64),
)
PAGE_TABLE = Field("page_table", np.int32, "B max_pages", indexes="pages")
PREFIX_LEN = Field("prefix_len", np.int32, "B")

_CACHE = Field(
    "cache",
    CACHE_TYPES[0],
    "layers pages page_size ...",
    Role.BYTES,
    other_types=CACHE_TYPES[1:],
    strided=True,
    layered=True,
)

KV_COMPACT = OpSpec(
    "kv_compact",
    inputs=(_CACHE, PAGE_TABLE, PREFIX_LEN, ACCEPTED_PATH, COMMIT_LEN),
    outputs=(_CACHE.alike("cache", _CACHE.axes),),
    limits={"N": ANY_NODES, "commit_len": NODE_COUNT},
)
