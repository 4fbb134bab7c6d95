"""`torch.save` files: a dict of tensors, numbers, text and further dicts. They are only read."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

from kdtr.container import Value
from kdtr.errors import FormatError
from kdtr.formats.entries import Entry, ready
from kdtr.formats.values import Bare, as_value
from kdtr.spec.values import to_numpy

_FIRST_SAFE_TORCH = "2.6"  # before it, a file could run code in spite of `weights_only`


@contextmanager
def entries(file: BinaryIO) -> Iterator[list[Entry]]:
    needs = f"it needs torch {_FIRST_SAFE_TORCH} or later"
    try:
        import torch
    except ImportError:
        raise FormatError(f"{needs}: install it, or save the file as safetensors") from None
    if torch.__version__ < _FIRST_SAFE_TORCH:  # torch's own str, which compares as a version
        raise FormatError(f"{needs}, since {torch.__version__} may run code from the file")
    try:
        with warnings.catch_warnings(action="ignore"):
            top = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise FormatError(
            "it is damaged, or holds objects that are never loaded, such as numpy arrays: "
            "save only tensors, numbers and text"
        ) from None
    if not isinstance(top, Mapping):
        raise FormatError(f'it holds a {type(top).__name__}: save a dict, such as {{"q": q}}')
    yield list(_flattened(top, ""))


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
            yield Entry(name, partial(_load, value), _tensor_bytes(value))


def _tensor_bytes(value: Any) -> int:
    """An expanded tensor may be far larger than its file."""
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    return int(value.numel() * value.element_size()) if hasattr(value, "element_size") else 0


def _load(value: Any) -> Value:
    """A list of tensors is stacked. Python's own numbers have no type, like JSON's."""
    array = to_numpy("it", value)
    is_plain = array.size and not _tensor_bytes(value)
    return array.view(Bare) if is_plain else as_value(array)
