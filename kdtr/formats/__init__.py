"""Named arrays in the file formats that users already have, chosen by the file's extension."""

from collections.abc import Callable
from pathlib import Path

from kdtr import container
from kdtr.container import Bundle
from kdtr.errors import FormatError
from kdtr.files import StrPath
from kdtr.formats import hdf5, npz

__all__ = ["EXTENSIONS", "read"]

_READERS: dict[str, Callable[[StrPath], Bundle]] = {
    ".kdtr": container.load,
    ".npz": npz.read,
    ".h5": hdf5.read,
    ".hdf5": hdf5.read,
}

EXTENSIONS = tuple(_READERS)


def read(path: StrPath) -> Bundle:
    """Return the file's arrays and text by name. Nothing in it is run or leads to another file.

    A malformed file is a `FormatError`; one that cannot be opened is the usual `OSError`.
    """
    reader = _READERS.get(Path(path).suffix.lower())
    if reader is None:
        raise FormatError(f"{path}: unknown format; the name must end in {', '.join(EXTENSIONS)}")
    return reader(path)
