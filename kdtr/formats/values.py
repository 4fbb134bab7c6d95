"""The types that a bundle holds, and stand-ins for those that npz and HDF5 lack."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.container import Value
from kdtr.errors import FormatError

Array = NDArray[Any]

TEXT = "text"
_INTEGERS = (np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64)
_REALS = (np.float16, np.float32, np.float64)
_NARROW_REALS = (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
DTYPES: dict[str, np.dtype[Any]] = {
    np.dtype(each).name: np.dtype(each) for each in (np.bool_, *_INTEGERS, *_REALS, *_NARROW_REALS)
}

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
        raise FormatError("its opaque bytes may be any 8-bit type: save them as float16")
    if array.dtype.name not in DTYPES:
        raise FormatError(f"a bundle has no type {array.dtype}")
    return array.astype(DTYPES[array.dtype.name], copy=False)


def to_stand_in(value: Value) -> tuple[Value, str]:
    """The same value in a type that plain numpy has, and the true type's name if it differs."""
    if isinstance(value, str):
        # Strings in both formats end at a NUL, or drop it.
        return (np.frombuffer(value.encode(), np.uint8), TEXT) if "\0" in value else (value, "")
    name = value.dtype.name
    if name not in _WIDER:
        return value, ""
    if name not in _UPPER_HALVES:
        return value.astype(_WIDER[name]), name
    wide = bits(value).astype(f"u{2 * value.itemsize}")
    wide <<= 8 * value.itemsize
    return wide.view(_WIDER[name]), name


def from_stand_in(value: Value, name: str) -> Value:
    """Undo `to_stand_in`. The file may have been edited since, so the values must still fit."""
    if not name:
        return value
    stored = "uint8" if name == TEXT else _WIDER.get(name)
    if isinstance(value, str) or value.dtype.name != stored:
        raise FormatError(f"it is marked as {name!r}, which does not go with its stored type")
    if name == TEXT:
        return value.tobytes().decode()
    dtype = DTYPES[name]
    if name in _UPPER_HALVES:
        narrow = np.asarray(bits(value) >> 8 * dtype.itemsize, f"u{dtype.itemsize}").view(dtype)
    else:
        with np.errstate(all="ignore"):
            narrow = value.astype(dtype)
    if not np.array_equal(bits(np.asarray(to_stand_in(narrow)[0])), bits(value)):
        raise FormatError(f"it is marked as {name}, which cannot hold all of its values")
    return narrow
