"""Keeps the accepted path's rows of a paged cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import bind_axes
from kdtr.errors import InputError
from kdtr.reference.attention.paged import locate
from kdtr.reference.inputs import Arguments, refuse
from kdtr.results import Compacted

Cache = NDArray[Any] | Sequence[NDArray[Any]]


def _layers(arguments: Arguments, cache: Cache) -> list[NDArray[Any]]:
    """Views of the cache as [layers, pages, page_size, ...]."""
    stacked = not isinstance(cache, Sequence)
    named = {"cache": cache} if stacked else {f"cache[{i}]": each for i, each in enumerate(cache)}
    layers = []
    for name, array in named.items():
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise InputError(f"{name} must be a writable numpy array, as it is changed in place")
        if array.ndim < 2 + stacked:
            wanted = "layers, " * stacked + "pages, page_size, ..."
            raise InputError(f"{name} has shape {list(array.shape)}, but should be [{wanted}]")
        layers.append(array if stacked else array[None])
        bind_axes(arguments.sizes, f"{name}'s paging", layers[-1].shape[1:3], "pages page_size")
    return layers


def kv_compact(
    cache: Cache,
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    accepted_path: ArrayLike,
    commit_len: ArrayLike,
) -> Compacted[Any]:
    """For j < `commit_len`, position `prefix_len + j` gets what the path's j-th node held.

    `cache` is [layers, pages, page_size, ...] or a sequence of [pages, page_size, ...] arrays, of
    any type. It changes in place, and not at all if the call is refused.
    """
    arguments = Arguments()
    layers = _layers(arguments, cache)
    table = arguments.integers("page_table", page_table, "B max_pages")
    prefixes = arguments.integers("prefix_len", prefix_len, "B")
    paths = arguments.integers("accepted_path", accepted_path, "B N")
    slots = paths.shape[1]
    lengths = arguments.counts("commit_len", commit_len, "B", slots)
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
