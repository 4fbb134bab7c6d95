"""Keeps the accepted path's rows of a paged cache."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from kdtr.reference.attention.paged import locate
from kdtr.results import Compacted
from kdtr.spec import HostCall
from kdtr.spec.cache import KV_COMPACT
from kdtr.spec.docs import documented
from kdtr.spec.values import HostArray, refuse

Cache = TypeVar("Cache", bound=HostArray | Sequence[HostArray])


@documented(KV_COMPACT)
def kv_compact(
    cache: Cache,
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    accepted_path: ArrayLike,
    commit_len: ArrayLike,
) -> Compacted[Cache]:
    """For j < `commit_len`, position `prefix_len + j` gets what the path's j-th node held.

    `cache` changes in place, and not at all if the call is refused.
    """
    call = HostCall(KV_COMPACT, locals())
    layers = [each[None] for each in cache] if isinstance(cache, Sequence) else [call["cache"]]
    table, prefixes = call["page_table"], call["prefix_len"]
    paths, lengths, slots = call["accepted_path"], call["commit_len"], call.sizes["N"]
    kept = np.arange(slots) < lengths[:, None]
    refuse("prefix_len", prefixes, (prefixes < 0) & (lengths > 0), "it must not be negative")
    refuse("accepted_path", paths, kept & ((paths < 0) | (paths >= slots)), "it must name a node")
    if not layers:
        return Compacted(cache)

    requests, steps = np.nonzero(kept)
    starts = prefixes[requests].astype(np.int64)
    paging = layers[0].shape[1:3]
    sources = locate(table, requests, starts + paths[kept], *paging)
    targets = locate(table, requests, starts + steps, *paging)
    # Everything is read first, since a sequence may list one array twice.
    rows = [each[:, *sources] for each in layers]
    for each, moved in zip(layers, rows, strict=True):
        each[:, *targets] = moved
    return Compacted(cache)
