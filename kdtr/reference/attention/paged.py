"""Checks the attention ops' arguments, and finds each request's keys in the paged cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import integer, mask_words, real
from kdtr.errors import InputError
from kdtr.reference.inputs import Arguments, refuse
from kdtr.reference.masks import unpack_mask

Reals = NDArray[np.float64]

REAL_TYPES = ml_dtypes.bfloat16, np.float16, np.float32, np.float64


@dataclass(frozen=True)
class Stream:
    """One request's keys and values for one KV head, from the root's window to the last node."""

    request: int
    heads: NDArray[np.intp]  # the query heads that read it
    keys: Reals  # [keys, C]
    values: Reals  # [keys, v_dim]
    visible: NDArray[np.bool_]  # [nodes, keys]


@dataclass(frozen=True)
class Problem:
    """The arguments of either op, with their shapes and types checked."""

    q: NDArray[Any]
    caches: dict[str, NDArray[Any]]  # keys first and values last, which in MLA are the same
    page_table: NDArray[np.int32]
    prefix_len: NDArray[np.int32]
    visibility: NDArray[np.uint32]
    num_nodes: NDArray[np.int32]
    scale: float
    v_dim: int
    window: int | None

    def streams(self) -> Iterator[Stream]:
        for b in np.flatnonzero(self.num_nodes).tolist():
            prefix, nodes = int(self.prefix_len[b]), int(self.num_nodes[b])
            first = 0 if self.window is None else max(prefix - self.window + 1, 0)
            slots = self._slots(b, first, prefix + nodes)
            visible = self._visible(b, prefix - first, nodes)
            # [keys, H_kv, C], where MLA's cache has one head
            rows = [
                _finite_rows(name, cache, slots).reshape(len(slots[0]), -1, cache.shape[-1])
                for name, cache in self.caches.items()
            ]
            for g, heads in enumerate(np.split(np.arange(self.q.shape[2]), rows[0].shape[1])):
                wide = [each[:, g].astype(np.float64) for each in rows]
                yield Stream(b, heads, wide[0], wide[-1][:, : self.v_dim], visible)

    def _visible(self, b: int, prefix: int, nodes: int) -> NDArray[np.bool_]:
        tree = unpack_mask(self.visibility[b, :nodes], nodes)
        visible = np.hstack([np.ones((nodes, prefix), np.bool_), tree])
        if self.window is not None:
            depths = np.maximum(tree.sum(axis=1) - 1, 0)
            positions = np.concatenate([np.arange(-prefix, 0), depths])  # counted from the root
            visible &= positions > depths[:, None] - self.window
        return visible

    def _slots(self, b: int, first: int, end: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The page of each logical position from `first` up to `end`, and its place there."""
        pages, page_size = next(iter(self.caches.values())).shape[:2]
        entries = self.page_table.shape[1]
        if end > entries * page_size:
            raise InputError(
                f"prefix_len[{b}] + num_nodes[{b}] is {end}, but page_table maps only "
                f"{entries * page_size} positions ({entries} pages of {page_size})"
            )
        return locate(
            self.page_table, np.full(end - first, b), np.arange(first, end), pages, page_size
        )


def locate(
    page_table: NDArray[np.int32],
    requests: NDArray[Any],
    positions: NDArray[Any],
    pages: int,
    page_size: int,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The page of each request's logical position, and its place there."""
    mapped = page_table.shape[1] * page_size
    if (bad := np.flatnonzero(positions >= mapped)).size:
        raise InputError(
            f"request {requests[bad[0]]} uses position {positions[bad[0]]}, "
            f"but page_table maps only {mapped}"
        )
    entry, offset = np.divmod(positions, page_size)
    page = page_table[requests, entry]
    if (bad := np.flatnonzero((page < 0) | (page >= pages))).size:
        raise InputError(
            f"page_table[{requests[bad[0]]}, {entry[bad[0]]}] is {page[bad[0]]}: "
            f"it is in use, so it must name one of the cache's {pages} pages"
        )
    return page, offset


def _finite_rows(name: str, array: NDArray[Any], index: tuple[NDArray[Any], ...]) -> NDArray[Any]:
    rows: NDArray[Any] = array[index]
    with np.errstate(invalid="ignore"):  # bfloat16 warns of a signalling NaN
        finite = np.isfinite(rows)
    if not finite.all():
        row, *rest = map(int, np.unravel_index(finite.argmin(), finite.shape))
        at = [*(int(axis[row]) for axis in index), *rest]
        raise InputError(f"{name}{at} is {array[tuple(at)]}: it is in use, so it must be finite")
    return rows


def mla_problem(
    q: ArrayLike,
    kv_cache: ArrayLike,
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    visibility: ArrayLike,
    num_nodes: ArrayLike,
    scale: float,
    v_dim: int,
) -> Problem:
    args = Arguments()
    q, caches = _reals(args, q, {"kv_cache": kv_cache}, "pages page_size C")
    requests = _requests(args, q, page_table, prefix_len, visibility, num_nodes)
    return Problem(
        q, caches, *requests, _scale(scale), integer("v_dim", v_dim, 1, args.sizes["C"]), None
    )


def gqa_problem(
    q: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    visibility: ArrayLike,
    num_nodes: ArrayLike,
    scale: float,
    window: int | None = None,
) -> Problem:
    args = Arguments()
    q, caches = _reals(args, q, {"k_cache": k_cache, "v_cache": v_cache}, "pages page_size H_kv C")
    heads, kv_heads = args.sizes["H"], integer("the caches' H_kv", args.sizes["H_kv"], 1)
    if heads % kv_heads:
        raise InputError(f"q has {heads} heads, which is not a multiple of the caches' {kv_heads}")
    requests = _requests(args, q, page_table, prefix_len, visibility, num_nodes)
    window = None if window is None else integer("window", window, 1)
    return Problem(q, caches, *requests, _scale(scale), args.sizes["C"], window)


def _reals(
    args: Arguments, q: ArrayLike, given: dict[str, ArrayLike], axes: str
) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
    q = args.shaped("q", q, "B N H C")
    if q.dtype not in REAL_TYPES:
        raise InputError(f"q must hold bfloat16, float16, float32 or float64, not {q.dtype}")
    integer("the head size C", args.sizes["C"], 1)
    caches = {name: args.shaped(name, cache, axes) for name, cache in given.items()}
    for name, cache in caches.items():
        if cache.dtype != q.dtype:
            raise InputError(f"{name} holds {cache.dtype}, but should hold {q.dtype}, as q does")
    return q, caches


def _requests(
    args: Arguments,
    q: NDArray[Any],
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    visibility: ArrayLike,
    num_nodes: ArrayLike,
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.uint32], NDArray[np.int32]]:
    slots = args.sizes["N"]
    table = args.integers("page_table", page_table, "B max_pages")
    prefixes = args.integers("prefix_len", prefix_len, "B")
    counts = args.counts("num_nodes", num_nodes, "B", slots)
    refuse("prefix_len", prefixes, (prefixes < 0) & (counts > 0), "it must not be negative")
    args.sizes["W"] = mask_words(slots)
    words = args.shaped("visibility", visibility, "B N W")
    if words.dtype not in (np.uint32, np.int32):
        raise InputError(f"visibility must be packed in uint32 or int32, not {words.dtype}")
    _finite_rows("q", q, np.nonzero(np.arange(slots) < counts[:, None]))
    return table, prefixes, words.astype(np.uint32, copy=False), counts


def _scale(value: float) -> float:
    scale = real("scale", value)
    if math.isinf(scale):
        raise InputError(f"scale must be finite, not {scale}")
    return scale
