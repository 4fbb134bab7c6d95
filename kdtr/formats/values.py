"""The types that a bundle holds, and stand-ins for those that npz and HDF5 lack."""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.container import TYPES, Bundle, Value
from kdtr.errors import FormatError

Array = NDArray[Any]

TEXT = "text"
BLOCK = 1 << 18  # elements that are converted at a time, so that temporary copies stay small
DTYPES = {dtype.name: dtype for dtype in TYPES.values()}

# A bfloat16 is the upper half of a float32, and an e5m2 of a float16, NaN payloads included.
_WIDER = {"bfloat16": "float32", "float8_e5m2": "float16", "float8_e4m3fn": "float16"}
_UPPER_HALVES = ("bfloat16", "float8_e5m2")


class Bare(np.ndarray[Any, np.dtype[Any]]):
    """Numbers that were written with no type, so they may be rounded to the one an op takes."""


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def as_value(array: Array) -> Value:
    """Return a single string as `str`, and numbers in native byte order. Refuse the rest."""
    if array.dtype.kind in "SU":
        if array.size != 1:
            raise FormatError("it is a list of strings, but text is a single string")
        text: bytes | str = array.item()
        return text.decode() if isinstance(text, bytes) else text
    if array.dtype == np.dtype("V2"):
        # numpy and h5py both store bfloat16 as two opaque bytes.
        return np.asarray(array.view(ml_dtypes.bfloat16))
    if array.dtype == np.dtype("V1"):
        raise FormatError(
            "its opaque bytes may be any 8-bit type: save it with torch.save or safetensors"
        )
    if array.dtype.name not in DTYPES:
        raise FormatError(f"a bundle has no type {array.dtype}")
    return array.astype(DTYPES[array.dtype.name], copy=False)


def blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in row-major order, at most `BLOCK` elements each."""
    if math.prod(shape) <= BLOCK:
        yield (...,)
    elif rows := BLOCK // math.prod(shape[1:]):
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in blocks(shape[1:]))


def stored_as(value: Value) -> tuple[Value, str]:
    """The value to store, once `widened`, and its true type's name if plain numpy lacks it."""
    if isinstance(value, str):
        # Strings in both formats end at a NUL, or drop it.
        return (np.frombuffer(value.encode(), np.uint8), TEXT) if "\0" in value else (value, "")
    return value, value.dtype.name if value.dtype.name in _WIDER else ""


def stand_in_type(array: Array) -> np.dtype[Any]:
    return np.dtype(_WIDER.get(array.dtype.name, array.dtype))


def widened(array: Array) -> Array:
    """The same values in a type that plain numpy has."""
    if array.dtype.name not in _UPPER_HALVES:
        return array.astype(stand_in_type(array), copy=False)
    wide = bits(array).astype(f"u{2 * array.itemsize}")
    wide <<= 8 * array.itemsize
    return wide.view(stand_in_type(array))


def data_size(bundle: Bundle) -> int:
    return sum(len(value) if isinstance(value, str) else value.nbytes for value in bundle.values())


def widened_size(bundle: Bundle) -> int:
    narrow = {name: value for name, value in bundle.items() if stored_as(value)[1] in _WIDER}
    return data_size(bundle) + data_size(narrow)


def from_stand_in(value: Value, name: str) -> Value:
    """Undo `widened`, in the memory of `value`, which is overwritten.

    The file may have been edited since it was written, so the values must still fit.
    """
    if not name:
        return value
    stored = "uint8" if name == TEXT else _WIDER.get(name)
    if isinstance(value, str) or value.dtype.name != stored:
        raise FormatError(f"it is marked as {name!r}, which does not go with its stored type")
    if name == TEXT:
        return value.tobytes().decode()
    flat = np.require(value, requirements=["C", "W"]).reshape(-1)
    narrow = flat.view(DTYPES[name])[: flat.size]
    for block in blocks(flat.shape):
        wide = flat[block].copy()
        if name in _UPPER_HALVES:
            bits(narrow)[block] = bits(wide) >> 8 * narrow.itemsize
        else:
            with np.errstate(all="ignore"):
                narrow[block] = wide.astype(narrow.dtype)
        if not np.array_equal(bits(widened(narrow[block])), bits(wide)):
            raise FormatError(f"it is marked as {name}, which cannot hold all of its values")
    return narrow.reshape(value.shape)
