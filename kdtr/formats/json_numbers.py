"""Arrays <-> JSON's nested lists, with strings for the values that JSON has no number for."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.errors import FormatError
from kdtr.formats.entries import PAD_ROWS
from kdtr.formats.values import Bare, bits

Array = NDArray[Any]
Shape = Sequence[int]

_WORD = re.compile(r"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_NAN_BITS = re.compile(r"NaN\((0x[0-9a-fA-F]+)\)")
_EXACT_INTEGERS = 2**53  # float64 holds every integer up to this


def to_lists(array: Array) -> object:
    """Nested lists that `typed` turns back into the same bits."""
    if array.size == 0:
        return []
    if array.dtype.kind in "biu":
        return array.tolist()
    with np.errstate(invalid="ignore"):
        wide = array.astype(np.float64)
    items = wide.astype(object)
    items[wide == np.inf], items[wide == -np.inf] = "Infinity", "-Infinity"
    usual = bits(np.array(np.nan).astype(array.dtype))
    nans = np.isnan(wide)
    items[nans] = ["NaN" if each == usual else f"NaN({each:#x})" for each in bits(array)[nans]]
    return items.tolist()


def bare(data: object) -> Array:
    """A number or nested list as bool, int64, uint64 or float64: the first that holds it."""
    items, shape = _flat(data)
    kinds = set(map(type, items))
    dtype: type = np.float64
    if kinds == {bool}:
        dtype = np.bool_
    elif kinds == {int}:
        dtype = np.uint64 if min(items) >= 0 and max(items) >= 2**63 else np.int64
    return _array(items, shape, np.dtype(dtype)).view(Bare)


def typed(data: object, dtype: np.dtype[Any], shape: Shape) -> Array:
    """`data` is nested as `shape` says, or flat in row-major order."""
    items, found = _flat(data)
    if len(items) != math.prod(shape) or (items and len(found) > 1 and found != list(shape)):
        raise FormatError(f"its data has shape {found}, but its shape is given as {list(shape)}")
    return _array(items, shape, dtype)


def _flat(data: object) -> tuple[list[Any], list[int]]:
    items: list[Any] = [data]
    shape: list[int] = []
    while list in set(map(type, items)):
        lengths = [len(item) if isinstance(item, list) else None for item in items]
        for index, length in enumerate(lengths):
            if length != lengths[0]:
                first, other = (
                    f"{_place(i, shape)} "
                    + ("is no list" if lengths[i] is None else f"has length {lengths[i]}")
                    for i in (0, index)
                )
                raise FormatError(f"its lists are ragged: {first}, but {other}; {PAD_ROWS}")
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    return items, shape


def _place(index: int, shape: Shape) -> str:
    return f"element {[int(i) for i in np.unravel_index(index, shape)]}" if shape else "it"


def _array(items: list[Any], shape: Shape, dtype: np.dtype[Any]) -> Array:
    is_whole = dtype.kind in "biu"
    limits = range(2) if dtype.kind == "b" else _range(dtype) if is_whole else range(0)
    numbers: list[float] = []
    for index, item in enumerate(items):
        try:
            numbers.append(_whole(item, dtype, limits) if is_whole else _real(item, dtype))
        except FormatError as error:
            raise FormatError(f"{_place(index, shape)} is {error}") from None
    if is_whole:
        return np.array(numbers, dtype).reshape(shape)

    wide = np.array(numbers, np.float64)
    with np.errstate(all="ignore"):
        array = wide.astype(dtype)
    for index in np.flatnonzero(~np.isfinite(array)).tolist():
        item = items[index]
        fits = np.isnan(wide[index]) or float(array[index]) == wide[index]
        if isinstance(item, str) and (match := _NAN_BITS.fullmatch(item)):
            pattern = int(match[1], 16)
            bits(array)[index] = pattern % 256**dtype.itemsize
            with np.errstate(invalid="ignore"):
                fits = pattern < 256**dtype.itemsize and np.isnan(array[index])
        if not fits:
            raise FormatError(f"{_place(index, shape)} is {_misfit(item, dtype)}")
    return array.reshape(shape)


def _range(dtype: np.dtype[Any]) -> range:
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def _whole(item: object, dtype: np.dtype[Any], limits: range) -> int:
    if type(item) is float and item.is_integer() and abs(item) < _EXACT_INTEGERS:
        item = int(item)
    is_integer = type(item) is int or dtype.kind == "b"
    if is_integer and isinstance(item, int) and item in limits:
        return item
    raise FormatError(_misfit(item, dtype))


def _real(item: object, dtype: np.dtype[Any]) -> float:
    if type(item) is float:
        return item
    if type(item) is int and item.bit_length() < 1024 and float(item) == item:
        return float(item)
    if isinstance(item, str) and _WORD.fullmatch(item):
        return float(item)
    if isinstance(item, str) and _NAN_BITS.fullmatch(item):
        return math.nan
    raise FormatError(_misfit(item, dtype))


def _misfit(item: object, dtype: np.dtype[Any]) -> str:
    """Completes "element [0] is ..."."""
    if item is None:
        return 'null, which may stand for NaN or either infinity: write "-Infinity" or the like'
    if isinstance(item, tuple):
        return "an object, but a list holds only numbers"
    if isinstance(item, bool):
        return f"{str(item).lower()}, among numbers"
    if isinstance(item, str) and not (_WORD.fullmatch(item) or _NAN_BITS.fullmatch(item)):
        return f"the text {item[:40]!r}, not a number"
    text = str(item)
    shown = f"{Decimal(text):.6e}" if len(text) > 40 and not isinstance(item, str) else text[:40]
    return f"{shown}, which {dtype} cannot hold"
