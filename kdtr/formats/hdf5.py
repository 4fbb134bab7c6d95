"""HDF5: a dataset's or an attribute's path, such as `in/budget`, is its name.

h5py is imported where it is used, because it is slow to import and only this format needs it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from kdtr.container import Bundle, Value
from kdtr.errors import FormatError, InputError
from kdtr.formats.entries import Entry, defective
from kdtr.formats.values import (
    Array,
    as_value,
    bits,
    blocks,
    from_stand_in,
    stand_in_type,
    stored_as,
    widened,
)

_TRUE_TYPE = "kdtr_dtype"  # a dataset's attribute
# By bytes, exponent bias, sign's place, and the place and width of the exponent and the mantissa.
_FLOATS = {
    (1, 7, 7, 3, 4, 0, 3): ml_dtypes.float8_e4m3fn,
    (1, 15, 7, 2, 5, 0, 2): ml_dtypes.float8_e5m2,
    (2, 127, 15, 7, 8, 0, 7): ml_dtypes.bfloat16,
    (2, 15, 15, 10, 5, 0, 10): np.float16,
    (4, 127, 31, 23, 8, 0, 23): np.float32,
    (8, 1023, 63, 52, 11, 0, 52): np.float64,
}
_E4M3_256, _E4M3_NAN = 0x78, 0x7F  # without the sign


@contextmanager
def entries(file: BinaryIO) -> Iterator[list[Entry]]:
    """Every dataset and attribute. A file that links to other files is refused."""
    import h5py

    with h5py.File(file, "r") as root:
        links: dict[str, object] = {}
        root.visititems_links(links.__setitem__)
        # Before any link is followed, because a soft link may lead through an external one.
        for name, link in links.items():
            if isinstance(link, h5py.ExternalLink):
                raise FormatError(f"entry {name!r}: it is a link to another file")
        yield [*_attributes(root, ""), *(entry for name in links for entry in _at(root, name))]


def write(file: BinaryIO, bundle: Bundle) -> None:
    import h5py

    for name in bundle:
        _check_name(name, bundle)
    with h5py.File(file, "w") as root:
        for name, value in bundle.items():
            stored, true_type = stored_as(value)
            if isinstance(stored, str) or not true_type:
                root[name] = stored
                continue
            dataset = root.create_dataset(name, stored.shape, stand_in_type(stored))
            dataset.attrs[_TRUE_TYPE] = true_type
            for block in blocks(stored.shape):
                dataset[block] = widened(stored[block])


def _check_name(name: str, bundle: Bundle) -> None:
    parts = name.split("/")
    if "" in parts or "." in parts:
        raise InputError(f"cannot store {name!r}: no part of an HDF5 path is empty or '.'")
    for group in ("/".join(parts[:end]) for end in range(1, len(parts))):
        if group in bundle:
            raise InputError(
                f"cannot store {name!r} beside {group!r}: in HDF5 a dataset cannot be a group too"
            )


def _at(root: Any, name: str) -> Iterator[Entry]:
    import h5py

    try:
        item = root[name]
    except (KeyError, RuntimeError) as error:
        yield defective(name, f"it cannot be opened: {error}")
        return
    if isinstance(item, h5py.Dataset):
        # A chunk is unpacked whole, and may be far larger than its dataset.
        count = max(math.prod(item.shape or ()), math.prod(item.chunks or ()))
        size = count * item.id.get_type().get_size()
        yield Entry(name, partial(_load_dataset, item), size, lambda: item.shape + item.dtype.shape)
    yield from _attributes(item, f"{name}/")


def _attributes(item: Any, prefix: str) -> Iterator[Entry]:
    for key in item.attrs:
        if key != _TRUE_TYPE:
            stored = item.attrs.get_id(key)
            size = math.prod(stored.shape or ()) * stored.get_type().get_size()
            yield Entry(prefix + key, partial(_load_attribute, item, key), size)


def _load_attribute(item: Any, key: str) -> Value:
    stored = item.attrs.get_id(key)
    return _load(stored, lambda: item.attrs[key], stored.read)


def _load_dataset(dataset: Any) -> Value:
    from h5py.h5s import ALL

    if dataset.is_virtual or dataset.external:
        raise FormatError("its data may be stored in another file")
    true_type = _load_attribute(dataset, _TRUE_TYPE) if _TRUE_TYPE in dataset.attrs else ""
    value = _load(dataset.id, lambda: dataset[...], partial(dataset.id.read, ALL, ALL))
    return from_stand_in(value, str(true_type))


def _load(stored: Any, read: Callable[[], object], read_as: Callable[[Array, Any], None]) -> Value:
    """Refuses anything but a plain array, since its size is unknown until it has been read."""
    import h5py

    if stored.shape is None:
        raise FormatError("it has no shape and no data")
    element, shape = stored.get_type(), stored.shape
    while element.get_class() == h5py.h5t.ARRAY:
        element, shape = element.get_super(), shape + element.get_array_dims()
    if element.get_class() == h5py.h5t.FLOAT:
        # The bits are read as they are: HDF5 would convert e4m3's 256 to 448 to inf and NaN.
        floats = np.empty(shape, _float_type(element))
        read_as(bits(floats), stored.get_type())
        if element.get_order() == h5py.h5t.ORDER_BE:
            bits(floats).byteswap(inplace=True)
        if floats.dtype == ml_dtypes.float8_e4m3fn:
            _refuse_doubtful_e4m3(floats)
        return floats
    if h5py.check_string_dtype(stored.dtype):
        if math.prod(stored.shape) != 1:
            raise FormatError("it is a list of strings, but text is a single string")
    elif stored.dtype.hasobject:
        raise FormatError("it holds references or rows of varying length")
    array = np.asarray(read())
    return as_value(np.asarray(array.item()) if array.dtype.hasobject else array)


def _float_type(element: Any) -> Any:
    from h5py import h5t

    dtype = _FLOATS.get((element.get_size(), element.get_ebias(), *element.get_fields()))
    is_plain = element.get_order() in (h5t.ORDER_LE, h5t.ORDER_BE)
    if dtype is None or element.get_norm() != h5t.NORM_IMPLIED or not is_plain:
        raise FormatError("its floats have a layout that no bundle has: save them as float32")
    return dtype


def _refuse_doubtful_e4m3(floats: Array) -> None:
    """HDF5 writes infinity with the bits of 256, and never writes those of 288 to 448."""
    seen = {int(n) & _E4M3_NAN for at in blocks(floats.shape) for n in np.unique(bits(floats)[at])}
    if max(seen - {_E4M3_NAN}, default=0) == _E4M3_256:
        raise FormatError("its largest e4m3 value may be 256 or infinity: save it as safetensors")
