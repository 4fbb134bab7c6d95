"""numpy's .npz: a zip archive with one .npy member an array."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from kdtr.container import Bundle, Value
from kdtr.errors import FormatError
from kdtr.formats.entries import Entry
from kdtr.formats.values import as_value, from_stand_in, to_stand_in

_DIRECTORY_RECORD = b"PK\x01\x02"
_TRUE_TYPE = b"kdtr_dtype="  # starts a member's comment, where numpy.load does not see it


@contextmanager
def entries(file: BinaryIO) -> Iterator[list[Entry]]:
    """Every member, under its name less `.npy`."""
    with zipfile.ZipFile(file) as archive:
        # zipfile lets a damaged comment length swallow the members after it, unnoticed.
        if any(_DIRECTORY_RECORD in member.comment for member in archive.infolist()):
            raise FormatError("the archive's directory is damaged")
        yield [
            Entry(each.filename.removesuffix(".npy"), partial(_load, archive, each), each.file_size)
            for each in archive.infolist()
            if not each.is_dir()
        ]


def encode(bundle: Bundle) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, value in bundle.items():
            stored, true_type = to_stand_in(value)
            member = zipfile.ZipInfo(f"{name}.npy")
            member.comment = _TRUE_TYPE + true_type.encode() if true_type else b""
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, np.asarray(stored), allow_pickle=False)
    return content.getvalue()


def _load(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Value:
    # zipfile unpacks the other methods without regard to the member's stated size.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FormatError("it is not compressed with deflate, as numpy.savez_compressed does it")
    with archive.open(member) as stream:
        _check_header(stream, member.file_size)
        stream.seek(0)
        value = as_value(npy.read_array(stream, allow_pickle=False))
    before, _, true_type = member.comment.partition(_TRUE_TYPE)
    return from_stand_in(value, "" if before else true_type.decode())


def _check_header(stream: IO[bytes], size: int) -> None:
    """numpy allocates whatever the shape asks for, and zipfile checks the CRC only at the end."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise FormatError("it holds pickled objects, which are never loaded: save plain arrays")
    if spare := size - stream.tell() - math.prod(shape) * dtype.itemsize:
        amount = "more" if spare > 0 else "fewer"
        raise FormatError(f"it holds {amount} bytes than shape {list(shape)} takes")
