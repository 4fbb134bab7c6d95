"""numpy's .npy files, one an array, in a zip archive (.npz) or in a folder."""

import math
import os
import pickletools
import zipfile
from collections.abc import Callable, Iterator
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


def entries(archive: zipfile.ZipFile) -> Iterator[Entry]:
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        # zipfile lets a damaged comment length swallow the members after it, unnoticed.
        if _DIRECTORY_RECORD in member.comment:
            raise FormatError("the archive's directory is damaged")
        # zipfile unpacks the other methods without regard to the member's stated size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            yield defective(name, "it is not compressed with deflate: use numpy.savez_compressed")
        elif not member.is_dir():
            yield _entry(name, partial(archive.open, member), member.file_size, member.comment)


def folder_entries(folder: Path) -> list[Entry]:
    """Every .npy file at any depth, under its path less `.npy`."""
    found = []
    for path, _, files in os.walk(folder, followlinks=True):
        inner, real = Path(path).relative_to(folder), Path(path).resolve()
        if any((folder / outer).resolve().is_relative_to(real) for outer in inner.parents):
            raise FormatError(f"{path} leads back to a folder that holds it: remove the link")
        found += [(inner / name).as_posix() for name in files if name.lower().endswith(".npy")]
    return [_file_entry(name[: -len(".npy")], folder / name) for name in sorted(found)]


def _file_entry(name: str, path: Path) -> Entry:
    if not path.is_file():
        return defective(name, "it is a broken link, or not a regular file")
    return _entry(name, lambda: path.open("rb"), path.stat().st_size, b"")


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


def _entry(name: str, opened: Callable[[], IO[bytes]], size: int, comment: bytes) -> Entry:
    def load() -> Value | None:
        with opened() as stream:
            value = _read_npy(stream, size)
        true_type = comment.removeprefix(_TRUE_TYPE) if comment.startswith(_TRUE_TYPE) else b""
        return None if value is None else from_stand_in(value, true_type.decode())

    def shape() -> tuple[int, ...]:
        with opened() as stream:
            return _header(stream)[0]

    return Entry(name, load, size, shape)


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
