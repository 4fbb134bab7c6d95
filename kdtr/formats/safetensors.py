"""safetensors: arrays are its tensors, and text is its metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from kdtr.container import Bundle
from kdtr.errors import InputError
from kdtr.formats.entries import Entry, defective, ready
from kdtr.formats.values import DTYPES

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


@contextmanager
def entries(file: BinaryIO) -> Iterator[list[Entry]]:
    content = file.read()
    # The library's numpy loader lacks the 8-bit reals, so the tensors are taken as bytes.
    tensors = dict(safetensors.deserialize(content))  # type: ignore[no-untyped-call]
    # As pairs, because the library keeps only the last of two equal names.
    length = int.from_bytes(content[:_LENGTH_BYTES], "little")
    header = json.loads(content[_LENGTH_BYTES : _LENGTH_BYTES + length], object_pairs_hook=list)
    yield [
        *(ready(*pair) for name, pairs in header if name == _METADATA for pair in pairs or ()),
        *(_tensor(name, tensors[name]) for name, _ in header if name != _METADATA),
    ]


def encode(bundle: Bundle) -> bytes:
    texts = {name: value for name, value in bundle.items() if isinstance(value, str)}
    arrays = {name: value for name, value in bundle.items() if not isinstance(value, str)}
    if _METADATA in arrays:
        raise InputError(f"cannot store {_METADATA!r}: safetensors keeps that name for itself")
    return safetensors.numpy.save(arrays, texts or None)


def _tensor(name: str, tensor: dict[str, Any]) -> Entry:
    if tensor["dtype"] not in _TYPE_NAMES:
        return defective(name, f"a bundle has no type {tensor['dtype']}")
    dtype = DTYPES[_TYPE_NAMES[tensor["dtype"]]]
    return Entry(name, lambda: np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"]))
