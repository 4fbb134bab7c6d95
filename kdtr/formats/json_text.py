"""JSON: an object of entries, each typed, bare, text, or an object of further entries."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from kdtr.container import Bundle, Value
from kdtr.errors import FormatError
from kdtr.formats import json_numbers
from kdtr.formats.entries import Entry, check_size, load_rows, ready
from kdtr.formats.values import BLOCK, DTYPES, Array

_TYPED_KEYS = ["data", "dtype", "shape"]
_LONGEST_INTEGER = 400  # characters; no float64 has more digits
_SAMPLE = 4096  # elements from which an array's size as text is estimated


@dataclass
class _Object:
    pairs: list[tuple[str, Any]]  # a dict would keep only the last of two equal keys


def entries(file: BinaryIO) -> Iterator[Entry]:
    check_size("the file takes", os.fstat(file.fileno()).st_size)
    try:
        # Given bytes, the parser finds the encoding and skips a byte order mark.
        top = json.load(file, object_pairs_hook=_Object, parse_int=_integer, parse_float=_real)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20] or "the end"
        raise FormatError(
            f"{error}, at {found!r}; JSON has no comments or trailing commas, and inf is Infinity"
        ) from None
    if not isinstance(top, _Object):
        raise FormatError('it must be an object of named entries, such as {"budget": 64}')
    return _flattened(top, "")


def write(file: BinaryIO, bundle: Bundle) -> None:
    """Strict JSON in ASCII, one entry a line."""
    file.writelines(piece.encode() for piece in _pieces(bundle))


def size(bundle: Bundle) -> int:
    """About how many bytes `write` takes, going by a sample of each array."""
    arrays = [value for value in bundle.values() if not isinstance(value, str) and value.size]
    draw = partial(np.random.default_rng(0).integers, size=_SAMPLE)
    return sum(len(_numbers(a.flat[draw(a.size)])) * a.size // _SAMPLE for a in arrays)


def _pieces(bundle: Bundle) -> Iterator[str]:
    yield "{\n"
    for index, (name, value) in enumerate(bundle.items()):
        yield ",\n" * (index > 0) + f"  {json.dumps(name)}: "
        if isinstance(value, str):
            yield json.dumps(value)
        else:
            yield f'{{"dtype": "{value.dtype.name}", "shape": {list(value.shape)}, "data": '
            yield from _nested(value)
            yield "}"
    yield "\n}\n"


def _nested(array: Array) -> Iterator[str]:
    """An array's lists, a block at a time: as Python objects, numbers take ten times the room."""
    if array.size <= BLOCK:
        yield _numbers(array)
        return
    rows = BLOCK // array[0].size
    for start in range(0, len(array), rows or 1):
        yield ", " if start else "["
        yield from [_numbers(array[start : start + rows])[1:-1]] if rows else _nested(array[start])
    yield "]"


def _numbers(array: Array) -> str:
    return json.dumps(json_numbers.to_lists(array), allow_nan=False)


def _integer(text: str) -> int | float | Decimal:
    if text == "-0":  # how C and Go print -0.0
        return -0.0
    return int(text) if len(text) <= _LONGEST_INTEGER else Decimal(text)


def _real(text: str) -> float | Decimal:
    """A number that is too large stays a `Decimal`, to be refused under its entry's name."""
    number = float(text)
    return number if number - number == 0 else Decimal(text)


def _flattened(parent: _Object, prefix: str) -> Iterator[Entry]:
    for key, value in parent.pairs:
        name = prefix + key
        if value is None or isinstance(value, str):
            yield ready(name, value)
        elif not isinstance(value, _Object):
            yield Entry(name, partial(load_rows, json_numbers.bare, value))
        elif "data" in (keys := dict(value.pairs)) and ("dtype" in keys or "shape" in keys):
            yield Entry(name, partial(_load_typed, value.pairs))
        else:
            yield from _flattened(value, f"{name}/")


def _load_typed(pairs: list[tuple[str, Any]]) -> Value:
    if (keys := sorted(key for key, _ in pairs)) != _TYPED_KEYS:
        raise FormatError(f"a typed entry has dtype, shape and data, once each, not {keys}")
    data, name, shape = (dict(pairs)[key] for key in _TYPED_KEYS)
    dtype = DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise FormatError(f"unknown dtype {name!r}; the types are {', '.join(DTYPES)}")
    if not (isinstance(shape, list) and all(type(each) is int and each >= 0 for each in shape)):
        raise FormatError("its shape must be a list of whole numbers, such as [2, 3]")
    return json_numbers.typed(data, dtype, shape)
