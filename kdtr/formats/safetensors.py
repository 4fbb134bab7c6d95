"""safetensors: arrays are its tensors, and text is its metadata.

The library checks a file's header, but the data is moved here. The library would copy it, lacks
the 8-bit reals for numpy, and aborts the process when it runs out of memory.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import safetensors

from kdtr.container import Bundle
from kdtr.errors import InputError
from kdtr.formats.entries import Entry, defective, ready
from kdtr.formats.values import DTYPES, Array

_METADATA = "__metadata__"
_LENGTH_BYTES = 8  # the header's length comes first
_TYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{width}": f"float{width}" for width in (16, 32, 64)},
    **{f"I{width}": f"int{width}" for width in (8, 16, 32, 64)},
    **{f"U{width}": f"uint{width}" for width in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _TYPE_NAMES.items()}


@contextmanager
def entries(file: BinaryIO) -> Iterator[list[Entry]]:
    safetensors.safe_open(file.name, "numpy")
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    # As pairs, because the library keeps only the last of two equal names.
    header = json.loads(file.read(length), object_pairs_hook=list)
    checked, start = dict(header), _LENGTH_BYTES + length
    yield [
        *(ready(*pair) for name, pairs in header if name == _METADATA for pair in pairs or ()),
        *(
            _tensor(file, start, name, dict(checked[name]))
            for name, _ in header
            if name != _METADATA
        ),
    ]


def write(file: BinaryIO, bundle: Bundle) -> None:
    texts = {name: value for name, value in bundle.items() if isinstance(value, str)}
    arrays = {name: value for name, value in bundle.items() if not isinstance(value, str)}
    if _METADATA in arrays:
        raise InputError(f"cannot store {_METADATA!r}: safetensors keeps that name for itself")
    # The widest types come first, so that every tensor is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    header: dict[str, object] = {_METADATA: texts} if texts else {}
    end = 0
    for name, array in arrays.items():
        span = [end, end + array.nbytes]
        end += array.nbytes
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    file.writelines(array.reshape(-1).view(np.uint8).data for array in arrays.values())


def _tensor(file: BinaryIO, start: int, name: str, tensor: dict[str, Any]) -> Entry:
    if tensor["dtype"] not in _TYPE_NAMES:
        return defective(name, f"a bundle has no type {tensor['dtype']}")
    return Entry(name, partial(_load, file, start, tensor))


def _load(file: BinaryIO, start: int, tensor: dict[str, Any]) -> Array:
    first, end = tensor["data_offsets"]
    file.seek(start + first)
    data = np.fromfile(file, np.uint8, end - first)
    return data.view(DTYPES[_TYPE_NAMES[tensor["dtype"]]]).reshape(tensor["shape"])
