"""HDF5: a dataset's or an attribute's path, such as `in/budget`, is its name.

h5py is imported where it is used, because it is slow to import and only this format needs it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from kdtr.container import Bundle, Value
from kdtr.errors import FormatError, InputError
from kdtr.formats.entries import Entry, defective
from kdtr.formats.values import as_value, blocks, from_stand_in, stand_in_type, stored_as, widened

_TRUE_TYPE = "kdtr_dtype"  # a dataset's attribute
_E5M2_BIAS = 15


def opened(file: BinaryIO) -> Any:
    import h5py

    return h5py.File(file, "r")


def entries(root: Any) -> Iterator[Entry]:
    """Every dataset and attribute. A file that links to other files is refused."""
    import h5py

    links: dict[str, object] = {}
    root.visititems_links(links.__setitem__)
    # Before any link is followed, because a soft link may lead through an external one.
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise FormatError(f"entry {name!r}: it is a link to another file")
    yield from _attributes(root, "")
    for name in links:
        try:
            item = root[name]
        except (KeyError, RuntimeError) as error:
            yield defective(name, f"it cannot be opened: {error}")
            continue
        if isinstance(item, h5py.Dataset):
            # A chunk is unpacked whole, and may be far larger than its dataset.
            count = max(math.prod(item.shape or ()), math.prod(item.chunks or ()))
            size, shape = count * item.id.get_type().get_size(), partial(_shape, item)
            yield Entry(name, partial(_load_dataset, item), size, shape)
        yield from _attributes(item, f"{name}/")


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


def _shape(dataset: Any) -> Any:
    return dataset.shape + dataset.dtype.shape


def _attributes(item: Any, prefix: str) -> Iterator[Entry]:
    for key in item.attrs:
        if key != _TRUE_TYPE:
            stored = item.attrs.get_id(key)
            size = math.prod(stored.shape or ()) * stored.get_type().get_size()
            yield Entry(prefix + key, partial(_load_attribute, item, key), size)


def _load_attribute(item: Any, key: str) -> Value:
    return _load(item.attrs.get_id(key), lambda: item.attrs[key])


def _load_dataset(dataset: Any) -> Value:
    if dataset.is_virtual or dataset.external:
        raise FormatError("its data may be stored in another file")
    true_type = _load_attribute(dataset, _TRUE_TYPE) if _TRUE_TYPE in dataset.attrs else ""
    return from_stand_in(_load(dataset.id, lambda: dataset[...]), str(true_type))


def _load(stored: Any, read: Callable[[], object]) -> Value:
    """Refuses anything but a plain array, since its size is unknown until it has been read."""
    import h5py

    if stored.shape is None:
        raise FormatError("it has no shape and no data")
    if h5py.check_string_dtype(stored.dtype):
        if math.prod(stored.shape) != 1:
            raise FormatError("it is a list of strings, but text is a single string")
    elif stored.dtype.hasobject:
        raise FormatError("it holds references or rows of varying length")
    array, element = np.asarray(read()), stored.get_type()
    while element.get_class() == h5py.h5t.ARRAY:
        element = element.get_super()
    # HDF5 takes the largest exponent for infinity or NaN. Of the 8-bit floats, only e5m2 does.
    is_fp8 = element.get_class() == h5py.h5t.FLOAT and element.get_size() == 1
    if is_fp8 and element.get_ebias() != _E5M2_BIAS and not np.isfinite(array).all():
        raise FormatError("HDF5 reads its largest fp8 values as inf or NaN: save it as safetensors")
    return as_value(np.asarray(array.item()) if array.dtype.hasobject else array)
