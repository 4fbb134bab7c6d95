"""HDF5: a dataset's path, such as `in/budget`, is its name. Attributes are not read."""

from typing import Any

import numpy as np

from kdtr.container import Bundle, Value
from kdtr.errors import FormatError
from kdtr.files import StrPath
from kdtr.formats.foreign import as_value, blaming

__all__ = ["read"]


def read(path: StrPath) -> Bundle:
    """Return every dataset. A file that refers to other files is refused."""
    import h5py  # Slow to import, and only this format needs it.

    bundle: Bundle = {}
    with (
        open(path, "rb") as file,
        blaming(f"{path}: unreadable as HDF5"),
        h5py.File(file, "r") as root,
    ):
        links: dict[str, object] = {}
        root.visititems_links(links.__setitem__)
        # Before any link is followed, because a soft link may lead through an external one.
        for name, link in links.items():
            if isinstance(link, h5py.ExternalLink):
                raise FormatError(f"entry {name!r}: it is a link to another file")
        for name in links:
            with blaming(f"entry {name!r}"):
                if isinstance(item := root[name], h5py.Dataset):
                    bundle[name] = _read_dataset(item)
    return bundle


def _read_dataset(dataset: Any) -> Value:
    import h5py

    if dataset.is_virtual or dataset.external:
        raise FormatError("its data may be stored in another file")
    if dataset.shape is None:
        raise FormatError("it has no shape and no data")
    if h5py.check_string_dtype(dataset.dtype):
        return as_value(np.asarray(dataset.asstr("utf-8")[()], dtype=str))
    if dataset.dtype.hasobject:
        raise FormatError("it holds references or rows of varying length")
    return as_value(dataset[...])
