"""safetensors: arrays are its tensors, and text is its metadata.

The library cannot give fp8 to numpy, and maps the whole file even to read one small tensor.
"""

import json
import math
import os
from typing import Any, BinaryIO

import numpy as np

from kdtr.container import Bundle
from kdtr.errors import FormatError, InputError
from kdtr.formats.entries import Entry, defective, ready
from kdtr.formats.values import DTYPES, Array

_METADATA = "__metadata__"
_LENGTH_BYTES = 8  # the header's length comes first
_LONGEST_HEADER = 100_000_000  # bytes; the format's own limit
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


def entries(file: BinaryIO) -> list[Entry]:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    start, size = _LENGTH_BYTES + length, os.fstat(file.fileno()).st_size
    if length > _LONGEST_HEADER or start > size:
        raise FormatError(f"it has {size:,} bytes, but claims a header of {length:,}")
    # As pairs, because a dict would keep only the last of two equal names.
    header = json.loads(file.read(length), object_pairs_hook=list)
    texts = [pair for name, pairs in header if name == _METADATA for pair in pairs or ()]
    if not all(isinstance(text, str) for _, text in texts):
        raise FormatError("its metadata is not all text")
    tensors = [(name, dict(pairs)) for name, pairs in header if name != _METADATA]
    spans = sorted(tensor["data_offsets"] for _, tensor in dict(tensors).items())
    if [0, *(end for _, end in spans)] != [*(first for first, _ in spans), size - start]:
        raise FormatError("it is truncated or damaged: its tensors do not fill the file exactly")
    return [*(ready(*pair) for pair in texts), *(_tensor(file, start, *each) for each in tensors)]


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
        code, span = _CODES[array.dtype.name], [end, end + array.nbytes]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
        end += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    file.writelines(array.reshape(-1).view(np.uint8).data for array in arrays.values())


def _tensor(file: BinaryIO, start: int, name: str, tensor: dict[str, Any]) -> Entry:
    if tensor["dtype"] not in _TYPE_NAMES:
        return defective(name, f"a bundle has no type {tensor['dtype']}")
    dtype, shape = DTYPES[_TYPE_NAMES[tensor["dtype"]]], tensor["shape"]
    first, end = tensor["data_offsets"]
    if min(shape, default=0) < 0 or end - first != math.prod(shape) * dtype.itemsize:
        return defective(name, f"it has {end - first:,} bytes, which is wrong for shape {shape}")

    def load() -> Array:
        file.seek(start + first)
        return np.fromfile(file, np.uint8, end - first).view(dtype).reshape(shape)

    return Entry(name, load, end - first, lambda: shape)
