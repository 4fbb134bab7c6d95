"""`torch.save` files: a dict of tensors, numbers, text and further dicts. They are only read."""

import os
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from kdtr.container import Value
from kdtr.errors import FormatError
from kdtr.formats.entries import PAD_ROWS, Entry, check_size, load_rows, ready
from kdtr.formats.values import Bare, as_value
from kdtr.spec.values import to_numpy

_FIRST_SAFE_TORCH = "2.6"  # before it, a file could run code in spite of `weights_only`


def entries(file: BinaryIO) -> Iterator[Entry]:
    is_mapped = _can_be_mapped(file)
    needs = f"it needs torch {_FIRST_SAFE_TORCH} or later"
    try:
        import torch
    except ImportError:
        raise FormatError(f"{needs}: install it, or save the file as safetensors") from None
    if torch.__version__ < _FIRST_SAFE_TORCH:  # torch's own str, which compares as a version
        raise FormatError(f"{needs}, since {torch.__version__} may run code from the file")
    try:
        with warnings.catch_warnings(action="ignore"):
            top = torch.load(file.name, map_location="cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError:
        raise FormatError(
            "it is damaged, or holds objects that are never loaded, such as numpy arrays: "
            "save only tensors, numbers and text"
        ) from None
    if not isinstance(top, Mapping):
        raise FormatError(f'it holds a {type(top).__name__}: save a dict, such as {{"q": q}}')
    return _flattened(top, "")


def _can_be_mapped(file: BinaryIO) -> bool:
    """torch loads the other files whole, so those are held to the size limit here."""
    if not zipfile.is_zipfile(file):
        check_size("the file takes", os.fstat(file.fileno()).st_size)
        return False
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    # torch would map a compressed member too, and take its bytes for the tensor's.
    if all(each.compress_type == zipfile.ZIP_STORED for each in members):
        return True
    check_size("its contents take", sum(each.file_size for each in members))
    return False


def _flattened(mapping: Mapping[Any, Any], prefix: str) -> Iterator[Entry]:
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}/")
        elif value is None or isinstance(value, str):
            yield ready(name, value)
        else:
            load = partial(load_rows, _load, value)
            yield Entry(name, load, _tensor_bytes(value), partial(_shape, value))


def _shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        return tuple(getattr(value, "shape", ()))
    first, *others = dict.fromkeys(map(_shape, value)) or [()]
    if others:
        raise FormatError(f"its rows have the shapes {[*first]} and {[*others[0]]}: {PAD_ROWS}")
    return len(value), *first


def _tensor_bytes(value: Any) -> int:
    """An expanded tensor may be far larger than its file."""
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    return int(value.numel() * value.element_size()) if hasattr(value, "element_size") else 0


def _load(value: Any) -> Value:
    """A list of tensors is stacked. Python's own numbers have no type, like JSON's."""
    _shape(value)
    # A copy, since a tensor is mapped from a file that may change.
    array = np.array(to_numpy("it", value), copy=hasattr(value, "shape") or None, order="C")
    is_plain = array.size and not _tensor_bytes(value)
    return array.view(Bare) if is_plain else as_value(array)
