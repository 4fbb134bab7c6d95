"""Lays an op's `strided` arguments out as views of a larger block, as they are in an engine."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kdtr.fixtures.op import Arrays
from kdtr.spec import OpSpec
from kdtr.spec.limits import INT32_MAX

_FAR = "offsets past 2^31 and 2^32"
_ROW_ALIGNMENT = 16  # in bytes, which vector loads and TMA need
_ALIGNMENT = 256
_FAR_ELEMENTS = 2**32 * 9 // 8  # so that more than the last page lies past 2^32
FAR_BYTES = 10 << 30  # of every far block, so that one allocation on a GPU serves all calls


@dataclass(frozen=True)
class View:
    """One argument's place in the block."""

    start: int  # in bytes
    storage: tuple[int, ...]  # the shape of the contiguous array that it is a view of
    select: Callable[[Any], Any]  # from that array to the argument; it keeps any further axis
    # A pool whose entries were spread out is handed over whole, in this shape.
    whole: tuple[int, ...] | None = None

    def of(self, block: Any, itemsize: int, dtype: Any = None) -> Any:
        """What the port gets; or without a `dtype`, the argument's bytes along a last axis."""
        flat = block[self.start : self.start + math.prod(self.storage) * itemsize]
        if dtype is None:
            return self.select(flat.reshape(*self.storage, itemsize))
        typed = flat.view(dtype)
        return typed.reshape(self.whole) if self.whole else self.select(typed.reshape(self.storage))


def layouts_of(spec: OpSpec) -> dict[str, Callable[["Layout"], None]]:
    """The layouts to try on an op, by name, each with the function that places its views."""
    if not any(field.strided for field in spec.inputs):
        return {}
    if not (pools := _pool_axes(spec)):
        return {"strided views": Layout.stride, _FAR: Layout.spread_longest_axis}
    # An argument with a layer axis can be as large as a pool.
    others = (f.name for f in spec.inputs if f.strided and f.layered and f.name not in pools)
    return {
        "strided views": Layout.stride,
        "interleaved caches": Layout.interleave,
        _FAR: Layout.spread_pools,
        **{
            f"{_FAR} between the layers of {n}": partial(Layout.spread_layers, name=n)
            for n in others
        },
    }


class Layout:
    """The views for one call, and its inputs with any tables changed to suit them."""

    def __init__(self, spec: OpSpec, inputs: Arrays, name: str) -> None:
        self.inputs, self.size = inputs, 0
        self.views: dict[str, View] = {}
        strided = (f.name for f in spec.inputs if f.strided and f.name in inputs)
        self._arrays = {each: inputs[each] for each in strided if inputs[each].size}
        self._pools = {n: axis for n, axis in _pool_axes(spec).items() if n in self._arrays}
        self._tables = [f.name for f in spec.inputs if f.indexes and f.name in inputs]
        if name:
            layouts_of(spec)[name](self)

    def gathered(self, name: str, output: Any) -> Any:
        """An output; but if it is a whole pool that was spread out, only the entries in use."""
        view = self.views.get(name)
        if view is None or view.whole is None or getattr(output, "shape", ()) != view.whole:
            return output
        return view.select(output.reshape(view.storage))

    def _reserve(self, storage: tuple[int, ...], itemsize: int) -> int:
        start = self.size
        self.size += -(-math.prod(storage) * itemsize // _ALIGNMENT) * _ALIGNMENT
        return start

    def _alike(self, axes: dict[str, int]) -> dict[tuple[tuple[int, ...], int, int], list[str]]:
        """The arguments by their shape, item size and axis."""
        groups: dict[tuple[tuple[int, ...], int, int], list[str]] = {}
        for name, axis in axes.items():
            array = self.inputs[name]
            groups.setdefault((array.shape, array.itemsize, axis), []).append(name)
        return groups

    def stride(self) -> None:
        """The two axes before the last trade places, and no stride follows from the shape."""
        for name, array in self._arrays.items():
            shape, itemsize = array.shape, array.itemsize
            a, b = max(len(shape) - 3, 0), max(len(shape) - 2, 0)
            sizes = [*shape[:-1], shape[-1] + _ROW_ALIGNMENT // itemsize]
            sizes[a], sizes[b] = sizes[b], sizes[a]
            storage = tuple(size + (0 < axis < len(shape) - 1) for axis, size in enumerate(sizes))
            select = partial(_swapped_corner, a, b, shape)
            self.views[name] = View(self._reserve(storage, itemsize), storage, select)

    def interleave(self) -> None:
        """Like pools take turns page by page, as K and V do in vLLM. A lone one leaves gaps."""
        for (shape, itemsize, axis), names in self._alike(self._pools).items():
            storage = _split(shape, axis, max(len(names), 2))
            start = self._reserve(storage, itemsize)
            for turn, name in enumerate(names):
                self.views[name] = View(start, storage, _taking(axis, turn))

    def spread_layers(self, name: str) -> None:
        if name in self._arrays:
            self._spread({name: 0}, whole=False)

    def spread_longest_axis(self) -> None:
        for name, array in list(self._arrays.items())[:1]:
            if longer := [axis for axis, size in enumerate(array.shape[:-1]) if size > 1]:
                self._spread({name: max(longer, key=array.shape.__getitem__)}, whole=False)

    def spread_pools(self) -> None:
        if not self._pools:
            return self.spread_longest_axis()
        factor = self._spread(self._pools, whole=True)
        count = next(self.inputs[name].shape[axis] for name, axis in self._pools.items())
        for name in self._tables:
            table = self.inputs[name]
            moved = np.where((table >= 0) & (table < count), table * factor, table)
            self.inputs = self.inputs | {name: moved}

    def _spread(self, axes: dict[str, int], whole: bool) -> int:
        """Move the entries along these axes apart, all by one factor, and return that.

        Like pools overlap, each with its entries in the other's gaps, which halves the memory.
        """
        groups = self._alike(axes)
        reach = min(max(s[axis] - 1, 1) * math.prod(s[axis + 1 :]) for s, _, axis in groups)
        once = sum(math.prod(shape) * itemsize for shape, itemsize, _ in groups)
        affordable = (FAR_BYTES - _ALIGNMENT * len(axes)) // once - len(axes)
        factor = min(_FAR_ELEMENTS // reach + 1, affordable)
        if whole:
            factor = min(factor, INT32_MAX // max(shape[axis] for shape, _, axis in groups))
        factor = max(factor, len(axes))
        for (shape, itemsize, axis), names in groups.items():
            storage = _split(shape, axis, factor)
            merged = (*shape[:axis], shape[axis] * factor, *shape[axis + 1 :]) if whole else None
            start = self._reserve(_split(shape, axis, factor + len(names)), itemsize)
            for turn, name in enumerate(names):
                shift = turn * math.prod(shape[axis + 1 :]) * itemsize
                self.views[name] = View(start + shift, storage, _taking(axis, 0), merged)
        self.size = max(self.size, FAR_BYTES)
        return factor


def _pool_axes(spec: OpSpec) -> dict[str, int]:
    """The strided arguments that have an axis which a table indexes, and that axis."""
    indexed = {field.indexes for field in spec.inputs}
    return {
        field.name: position
        for field in spec.inputs
        for position, axis in enumerate(field.axes.split())
        if field.strided and axis in indexed
    }


def _split(shape: tuple[int, ...], axis: int, ways: int) -> tuple[int, ...]:
    return (*shape[: axis + 1], ways, *shape[axis + 1 :])


def _swapped_corner(a: int, b: int, shape: tuple[int, ...], array: Any) -> Any:
    return array.swapaxes(a, b)[tuple(map(slice, shape))]


def _taking(axis: int, turn: int) -> Callable[[Any], Any]:
    return lambda array: array[(*[slice(None)] * (axis + 1), turn)]
