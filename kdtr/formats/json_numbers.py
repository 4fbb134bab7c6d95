"""Arrays <-> JSON's nested lists, with strings for the values that JSON has no number for."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from kdtr.errors import FormatError
from kdtr.formats.entries import PAD_ROWS
from kdtr.formats.values import Array, Bare, bits

_WORD = re.compile(r"(?i:[+-]?(?:inf|infinity|nan))|NaN\((0x[0-9a-fA-F]+)\)")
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
    items = np.array(data, object)  # where lists differ in length, they become its elements
    kinds = set(map(type, items.ravel()))
    dtype: type = np.bool_ if kinds == {bool} else np.float64
    if kinds == {int}:
        dtype = np.uint64 if items.min() >= 0 and items.max() >= 2**63 else np.int64
    return _converted(items, np.dtype(dtype)).view(Bare)


def typed(data: object, dtype: np.dtype[Any], shape: list[int]) -> Array:
    """`data` is nested as `shape` says, or flat in row-major order."""
    items = np.array(data, object)
    found = list(items.shape)
    if items.size != math.prod(shape) or (items.size and items.ndim > 1 and found != shape):
        raise FormatError(f"its data has shape {found}, but its shape is given as {shape}")
    return _converted(items, dtype).reshape(shape)


def _converted(items: Array, dtype: np.dtype[Any]) -> Array:
    """Decimals are rounded, but no other value may change."""
    flat = items.ravel().tolist()
    is_whole = dtype.kind in "biu"
    numbers: list[Any] = list(map(_whole(dtype) if is_whole else _real, flat))
    if None in numbers:
        raise _misfit(items, numbers.index(None), dtype)
    with np.errstate(all="ignore"):
        array = np.array(numbers, dtype if is_whole else np.float64).astype(dtype)
        for index in np.flatnonzero(~np.isfinite(array)).tolist():
            fits = math.isnan(numbers[index]) or float(array[index]) == numbers[index]
            if (match := _WORD.fullmatch(str(flat[index]))) and match[1]:
                overflow, bits(array)[index] = divmod(int(match[1], 16), 256**dtype.itemsize)
                fits = not overflow and np.isnan(array[index])
            if not fits:
                raise _misfit(items, index, dtype)
    return array.reshape(items.shape)


def _whole(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def convert(item: Any) -> int | None:
        is_whole = type(item) is float and item.is_integer() and abs(item) < _EXACT_INTEGERS
        is_whole |= type(item) is int or (type(item) is bool and dtype.kind == "b")
        return int(item) if is_whole and low <= item <= high else None

    return convert


def _real(item: Any) -> float | None:
    if isinstance(item, str) and (match := _WORD.fullmatch(item)):
        return math.nan if match[1] else float(item)
    is_exact = type(item) is int and item.bit_length() < 1024 and float(item) == item
    return float(item) if type(item) is float or is_exact else None


def _misfit(items: Array, index: int, dtype: np.dtype[Any]) -> FormatError:
    at = [int(i) for i in np.unravel_index(index, items.shape)]
    item = items[tuple(at)]
    if item is None:
        what = 'null, which may stand for NaN or either infinity: write "-Infinity" or the like'
    elif isinstance(item, list):
        what = f"a list of {len(item)}, but others beside it are not: {PAD_ROWS}"
    elif isinstance(item, bool):
        what = f"{str(item).lower()}, among numbers"
    elif isinstance(item, str) and not _WORD.fullmatch(item):
        what = f"the text {item[:40]!r}, not a number"
    elif isinstance(item, str | int | float | Decimal):
        what = f"{str(item)[:40]}{'...' * (len(str(item)) > 40)}, which {dtype} cannot hold"
    else:
        what = "an object, but a list holds only numbers"
    return FormatError(f"element {at} is {what}" if at else f"it is {what}")
