"""numpy's .npz: a zip archive with one .npy member an array."""

import zipfile

import numpy as np

from kdtr.container import Bundle, Value
from kdtr.errors import FormatError
from kdtr.files import StrPath
from kdtr.formats.foreign import as_value, blaming

__all__ = ["read"]

_DIRECTORY_RECORD = b"PK\x01\x02"


def read(path: StrPath) -> Bundle:
    """Return every member under its name less `.npy`. Pickled members are refused."""
    bundle: Bundle = {}
    with (
        open(path, "rb") as file,
        blaming(f"{path}: unreadable as .npz"),
        zipfile.ZipFile(file) as archive,
    ):
        for member in archive.infolist():
            if member.is_dir():
                continue
            name = member.filename.removesuffix(".npy")
            with blaming(f"entry {name!r}"):
                if name in bundle:
                    raise FormatError("the name is used twice")
                bundle[name] = _read_member(archive, member)
    return bundle


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Value:
    # zipfile lets a damaged comment length swallow the members after this one, unnoticed.
    if _DIRECTORY_RECORD in member.comment:
        raise FormatError("the archive's directory is damaged")
    with archive.open(member) as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False)
        # zipfile checks the CRC only at a member's end, which a damaged shape may stop short of.
        if stream.read(1):
            raise FormatError(f"it holds more bytes than shape {list(array.shape)} takes")
    return as_value(array)
