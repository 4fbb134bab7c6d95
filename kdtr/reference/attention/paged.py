"""Finds each request's keys in the paged cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.errors import InputError
from kdtr.spec import HostCall, OpSpec
from kdtr.spec.masks import unpack_mask
from kdtr.spec.values import refuse

Reals = NDArray[np.float64]


@dataclass(frozen=True)
class Stream:
    """One request's keys and values for one KV head, from the root's window to the last node.

    With sinks, one more key follows. Every node sees it, and its key and value are 0.
    """

    request: int
    heads: NDArray[np.intp]  # the query heads that read it
    keys: Reals  # [keys, C], times k_scale
    values: Reals  # [keys, v_dim], times v_scale
    visible: NDArray[np.bool_]  # [nodes, keys]


class Problem(HostCall):
    """A call of either attention op."""

    def __init__(self, spec: OpSpec, arguments: Mapping[str, Any]) -> None:
        super().__init__(spec, arguments)
        self.q, self.window = self["q"], self.values.get("window")
        self.scale = self["scale"] * (self["q_scale"] or 1.0)
        self.softcap, self.sinks = self["softcap"], self["sinks"]
        self.k_scale, self.v_scale = self["k_scale"] or 1.0, self["v_scale"] or 1.0
        if self.sinks is not None:
            too_large = ~(self.sinks.astype(np.float64) <= np.finfo(np.float32).max)
            refuse("sinks", self.sinks, too_large, "it must be finite in float32, or -inf for none")
        # Keys first and values last. In MLA they are one array.
        self.caches = {name: self[name] for name in self.values if name.endswith("_cache")}
        prefixes, counts = self["prefix_len"], self["num_nodes"]
        refuse("prefix_len", prefixes, (prefixes < 0) & (counts > 0), "it must not be negative")
        _finite_rows("q", self.q, np.nonzero(np.arange(self.sizes["N"]) < counts[:, None]))

    def streams(self) -> Iterator[Stream]:
        for b in np.flatnonzero(self["num_nodes"]).tolist():
            prefix, nodes = int(self["prefix_len"][b]), int(self["num_nodes"][b])
            first = 0 if self.window is None else max(prefix - self.window + 1, 0)
            slots = self._slots(b, first, prefix + nodes)
            visible = self._visible(b, prefix - first, nodes)
            # [keys, H_kv, C], where MLA's cache has one head
            rows = [
                _finite_rows(name, cache, slots).reshape(len(slots[0]), -1, cache.shape[-1])
                for name, cache in self.caches.items()
            ]
            if self.sinks is not None:
                rows = [np.concatenate([each, np.zeros_like(each[:1])]) for each in rows]
                visible = np.pad(visible, ((0, 0), (0, 1)), constant_values=True)
            for g, heads in enumerate(np.split(np.arange(self.q.shape[2]), rows[0].shape[1])):
                keys = rows[0][:, g].astype(np.float64)
                keys *= self.k_scale
                values = keys[:, : self.sizes["v_dim"]]  # as in MLA, at no cost in memory
                if len(rows) > 1 or self.v_scale != self.k_scale:
                    values = rows[-1][:, g, : self.sizes["v_dim"]].astype(np.float64)
                    values *= self.v_scale
                yield Stream(b, heads, keys, values, visible)

    def _visible(self, b: int, prefix: int, nodes: int) -> NDArray[np.bool_]:
        tree = unpack_mask(self["visibility"][b, :nodes], nodes)
        visible = np.hstack([np.ones((nodes, prefix), np.bool_), tree])
        if self.window is not None:
            depths = np.maximum(tree.sum(axis=1) - 1, 0)
            positions = np.concatenate([np.arange(-prefix, 0), depths])  # counted from the root
            visible &= positions > depths[:, None] - self.window
        return visible

    def _slots(self, b: int, first: int, end: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The page of each logical position from `first` up to `end`, and its place there."""
        pages, page_size = next(iter(self.caches.values())).shape[:2]
        entries = self["page_table"].shape[1]
        if end > entries * page_size:
            raise InputError(
                f"prefix_len[{b}] + num_nodes[{b}] is {end}, but page_table maps only "
                f"{entries * page_size} positions ({entries} pages of {page_size})"
            )
        return locate(
            self["page_table"], np.full(end - first, b), np.arange(first, end), pages, page_size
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
