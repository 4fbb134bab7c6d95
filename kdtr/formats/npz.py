"""numpy's .npy files, one an array, in a zip archive (.npz) or in a folder."""

import glob
import math
import pickletools
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from kdtr.container import Bundle, Value
from kdtr.errors import FormatError
from kdtr.formats.entries import Entry, defective
from kdtr.formats.values import as_value, blocks, from_stand_in, stand_in_type, stored_as, widened

_DIRECTORY_RECORD = b"PK\x01\x02"
_TRUE_TYPE = b"kdtr_dtype="  # starts a member's comment, where numpy.load does not see it
# How the pickle of an array ends if its only element is None.
_ONLY_NONE = ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]
_LONGEST_NONE = 512  # bytes


@contextmanager
def entries(file: BinaryIO) -> Iterator[list[Entry]]:
    """Every member, under its name less `.npy`."""
    with zipfile.ZipFile(file) as archive:
        # zipfile lets a damaged comment length swallow the members after it, unnoticed.
        if any(_DIRECTORY_RECORD in member.comment for member in archive.infolist()):
            raise FormatError("the archive's directory is damaged")
        yield [
            Entry(
                each.filename.removesuffix(".npy"),
                partial(_load, archive, each),
                each.file_size,
                partial(_shape, partial(_open, archive, each)),
            )
            for each in archive.infolist()
            if not each.is_dir()
        ]


def folder_entries(folder: Path) -> list[Entry]:
    """Every .npy file at any depth, under its path less `.npy`."""
    # Unlike `Path.rglob`, this enters linked folders.
    found = glob.glob("**/*.[nN][pP][yY]", root_dir=folder, recursive=True, include_hidden=True)
    paths = {each: folder / each for each in sorted(found) if not (folder / each).is_dir()}
    return [_file_entry(name[: -len(".npy")], path) for name, path in paths.items()]


def _file_entry(name: str, path: Path) -> Entry:
    if not path.is_file():
        return defective(name, "it is a broken link, or not a regular file")
    shape = partial(_shape, lambda: path.open("rb"))
    return Entry(name, partial(_load_file, path), path.stat().st_size, shape)


def write(file: BinaryIO, bundle: Bundle) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in bundle.items():
            stored, true_type = stored_as(value)
            array = np.asarray(stored)
            member = zipfile.ZipInfo(f"{name}.npy")
            member.comment = _TRUE_TYPE + true_type.encode() if true_type else b""
            header = {"descr": stand_in_type(array).str, "fortran_order": False}
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array_header_1_0(stream, header | {"shape": array.shape})
                for block in blocks(array.shape):
                    stream.write(widened(array[block]).tobytes())


def _open(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile unpacks the other methods without regard to the member's stated size.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FormatError("it is not compressed with deflate, as numpy.savez_compressed does it")
    return archive.open(member)


def _load(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Value | None:
    with _open(archive, member) as stream:
        value = _read_npy(stream, member.file_size)
    before, _, true_type = member.comment.partition(_TRUE_TYPE)
    return None if value is None else from_stand_in(value, "" if before else true_type.decode())


def _load_file(path: Path) -> Value | None:
    with path.open("rb") as stream:
        return _read_npy(stream, path.stat().st_size)


def _shape(opened: Callable[[], IO[bytes]]) -> tuple[int, ...]:
    with opened() as stream:
        return _header(stream)[0]


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)


def _read_npy(stream: IO[bytes], size: int) -> Value | None:
    shape, _, dtype = _header(stream)
    if dtype.hasobject:
        if shape == () and size <= _LONGEST_NONE and _is_none(stream.read()):
            return None
        raise FormatError("it holds pickled objects, which are never loaded: save plain arrays")
    # numpy allocates whatever the shape asks for, and zipfile checks the CRC only at the end.
    if spare := size - stream.tell() - math.prod(shape) * dtype.itemsize:
        amount = "more" if spare > 0 else "fewer"
        raise FormatError(f"it holds {amount} bytes than shape {list(shape)} takes")
    stream.seek(0)
    return as_value(npy.read_array(stream, allow_pickle=False))


def _is_none(pickled: bytes) -> bool:
    """numpy pickles `window=None`. Its opcodes are only listed, so nothing is run."""
    names = [code.name for code, _, _ in pickletools.genops(pickled)]
    steps = [name for name in names if name not in ("BINPUT", "MEMOIZE")]
    return steps[-len(_ONLY_NONE) :] == _ONLY_NONE
