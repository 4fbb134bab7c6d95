"""The KDTR container, version 1: bytes <-> named arrays and text. See docs/files.md.

Any content has exactly one encoding, so the reader refuses every byte that the writer would not
have written.
"""

import math
import mmap
import os
import re
import struct
import sys
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.errors import FormatError, InputError
from kdtr.files import StrPath, atomic_write

__all__ = ["HEADER_SIZE", "Bundle", "Value", "decode", "encode", "framed_size", "load", "save"]

Value = NDArray[Any] | str
Bundle = dict[str, Value]
Bytes = bytes | bytearray | memoryview

MAGIC = b"\x89KDTR\r\n\x1a"
VERSION = 1
MAX_ENTRIES = 4096
MAX_RANK = 6
ALIGNMENT = 64

_HEADER = struct.Struct("<8sIIQI36s")  # magic, version, CRC, total size, entry count, zeros
_ENTRY = struct.Struct("<56sII6QQQ")  # name, type, rank, shape, offset, size
HEADER_SIZE = _HEADER.size
_CRC_START = 16
_PIECE = 1 << 20
_WORTH_RELEASING = 1 << 26  # bytes; a released page takes time to read again

_NAME = re.compile(r"[ -~]{1,55}")
_NAME_RULE = "a name is 1 to 55 printable ASCII characters"

_BOOL = 1
_TEXT = 16
TYPES: dict[int, np.dtype[Any]] = {
    _BOOL: np.dtype("?"),
    2: np.dtype("u1"),
    3: np.dtype("i1"),
    4: np.dtype("<u2"),
    5: np.dtype("<i2"),
    6: np.dtype("<u4"),
    7: np.dtype("<i4"),
    8: np.dtype("<u8"),
    9: np.dtype("<i8"),
    10: np.dtype("<f2"),
    11: np.dtype(ml_dtypes.bfloat16),
    12: np.dtype("<f4"),
    13: np.dtype("<f8"),
    14: np.dtype(ml_dtypes.float8_e4m3fn),
    15: np.dtype(ml_dtypes.float8_e5m2),
}
_CODES = {dtype: code for code, dtype in TYPES.items()}


def save(path: StrPath, mapping: Mapping[str, object]) -> None:
    """Write named arrays and text to `path`. If the write fails, the old file stays."""
    parts = encode_parts(mapping)
    with atomic_write(path) as file:
        file.writelines(parts)


def load(path: StrPath) -> Bundle:
    """Check the whole bundle at `path` and return read-only arrays that are mapped from it."""
    try:
        with open(path, "rb") as file:
            # Pipes and empty files report size 0, and neither can be mapped.
            if os.fstat(file.fileno()).st_size == 0:
                bundle = receive(file)
                if file.read(1):
                    raise FormatError("bytes after the end")
                return bundle
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        bundle = decode(content)
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None
    release_pages(content)
    return bundle


def receive(stream: BinaryIO) -> Bundle:
    """The stream's next bundle. Memory grows with the bytes that arrive, not with their claim."""
    content = bytearray(stream.read(HEADER_SIZE))
    total = framed_size(content)
    while piece := stream.read(min(total - len(content), _PIECE)):
        content += piece
    return decode(content)


def release_pages(view: Any) -> None:
    """If `view` lies in a large loaded file, its pages stop being resident until they are read.

    A golden holds a cache twice, before and after, and no step needs both at once.
    """
    while isinstance(view, np.ndarray | memoryview):
        view = view.obj if isinstance(view, memoryview) else view.base
    is_large = isinstance(view, mmap.mmap) and len(view) > _WORTH_RELEASING
    if is_large and memoryview(view).readonly and sys.platform != "win32":
        view.madvise(mmap.MADV_DONTNEED)


def encode(mapping: Mapping[str, object]) -> bytes:
    """Return the bytes that `save` would write."""
    return b"".join(encode_parts(mapping))


def decode(buffer: Bytes) -> Bundle:
    """Check one whole bundle and return read-only arrays that share the buffer's memory."""
    content = memoryview(buffer).toreadonly()
    total = framed_size(content)
    if len(content) != total:
        defect = "truncated" if len(content) < total else "bytes after the end"
        raise FormatError(f"{defect}: the header gives {total} bytes, but there are {len(content)}")
    _, _, stored_crc, _, count, _ = _HEADER.unpack_from(content)
    crc = zlib.crc32(content[_CRC_START:])
    if crc != stored_crc:
        raise FormatError(f"damaged: the CRC is {crc:08x}, but the header gives {stored_crc:08x}")
    bundle: Bundle = {}
    end, previous = _data_start(count), ""
    for index, (padded, *fields) in enumerate(_ENTRY.iter_unpack(content[HEADER_SIZE:end])):
        name = padded.rstrip(b"\0").decode("latin-1")
        if not _NAME.fullmatch(name):
            raise FormatError(f"entry {index} has the name {name!a}, but {_NAME_RULE}")
        if name <= previous:
            raise FormatError(f"entry {name!r}: names must be ascending, after {previous!r}")
        try:
            bundle[name], end = _decode_entry(content, end, fields)
        except FormatError as error:
            raise FormatError(f"entry {name!r}: {error}") from None
        previous = name
    if end != total:
        raise FormatError(f"{total - end} bytes at the end belong to no entry")
    return bundle


def framed_size(header: Bytes) -> int:
    """Check a bundle's first `HEADER_SIZE` bytes and return its total size, header included.

    The size is only a claim until the CRC is checked: read that many bytes piece by piece.
    """
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise FormatError(f"not a KDTR bundle: bad magic {bytes(header[: len(MAGIC)])!r}")
    if len(header) < HEADER_SIZE:
        raise FormatError(f"truncated: {len(header)} bytes, but a header takes {HEADER_SIZE}")
    _, version, _, total, count, reserved = _HEADER.unpack_from(header)
    if version != VERSION:
        raise FormatError(f"container version {version}, but this kdtr reads version {VERSION}")
    if any(reserved):
        raise FormatError("the header's reserved bytes are not zero")
    if count > MAX_ENTRIES:
        raise FormatError(f"entry count {count} is over the limit of {MAX_ENTRIES}")
    if total < _data_start(count):
        raise FormatError(f"total size {total} is too small for a header and {count} entries")
    if total % ALIGNMENT:
        raise FormatError(f"total size {total} is not a multiple of {ALIGNMENT}")
    return int(total)


def _data_start(count: int) -> int:
    return HEADER_SIZE + count * _ENTRY.size


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


def encode_parts(mapping: Mapping[str, object]) -> list[Bytes]:
    """Return the bundle in pieces, so that saving copies no array that is already laid out."""
    bundle = laid_out(mapping)
    table: list[Bytes] = []
    data: list[Bytes] = []
    offset = _data_start(len(mapping))
    for name, value in bundle.items():
        array = np.frombuffer(value.encode(), np.uint8) if isinstance(value, str) else value
        code = _TEXT if isinstance(value, str) else _CODES[array.dtype]
        shape = array.shape + (0,) * (MAX_RANK - array.ndim)
        table.append(_ENTRY.pack(name.encode(), code, array.ndim, *shape, offset, array.nbytes))
        data += [array.reshape(-1).view(np.uint8).data, bytes(-array.nbytes % ALIGNMENT)]
        offset += _padded(array.nbytes)

    def header(crc: int) -> bytes:
        return _HEADER.pack(MAGIC, VERSION, crc, offset, len(mapping), b"")

    crc = zlib.crc32(header(0)[_CRC_START:])
    for part in table + data:
        crc = zlib.crc32(part, crc)
    return [header(crc), *table, *data]


def laid_out(mapping: Mapping[str, object]) -> Bundle:
    """What `decode(encode(mapping))` gives, with no copy of an array that is already laid out."""
    if not isinstance(mapping, Mapping):
        kind = type(mapping).__name__
        raise InputError(
            f"a bundle is a mapping, not {kind}; for an op's result, pass vars(result)"
        )
    if len(mapping) > MAX_ENTRIES:
        raise InputError(f"{len(mapping)} entries are over the limit of {MAX_ENTRIES}")
    for name in mapping:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(f"cannot store the name {name!r}: {_NAME_RULE}")
    return {name: _laid_out(name, mapping[name]) for name in sorted(mapping)}


def _laid_out(name: str, value: object) -> Value:
    """Return text that UTF-8 can hold, or an array that is little-endian and in C order."""
    try:
        if isinstance(value, str):
            return value.encode().decode()
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot store {name!r}: {error}") from error
    code = _CODES.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if code is None:
        raise InputError(f"cannot store {name!r}: the container has no type {array.dtype}")
    if array.ndim > MAX_RANK:
        raise InputError(f"cannot store {name!r}: rank {array.ndim} is over {MAX_RANK}")
    if code == _BOOL and array.view(np.uint8).max(initial=0) > 1:
        # A bool view of other memory may hold any non-zero byte for true.
        array = array.view(np.uint8) != 0
    return np.asarray(array, TYPES[code], order="C")


def _decode_entry(content: memoryview, start: int, fields: list[int]) -> tuple[Value, int]:
    """Return the value of an entry whose data must lie at `start`, and where its padding ends."""
    code, rank, *extents, offset, size = fields
    if code != _TEXT and code not in TYPES:
        raise FormatError(f"unknown type {code}")
    if rank > MAX_RANK:
        raise FormatError(f"rank {rank} is over {MAX_RANK}")
    if code == _TEXT and rank != 1:
        raise FormatError(f"text has rank {rank}, but should have rank 1")
    if any(extents[rank:]):
        raise FormatError(f"unused shape fields {extents[rank:]} are not zero")
    shape, item_size = extents[:rank], 1 if code == _TEXT else TYPES[code].itemsize
    if size != (needed := math.prod(shape) * item_size):
        raise FormatError(f"size {size}, but shape {shape} takes {needed} bytes")
    # An empty array's size says nothing of its other extents, and its strides must not overflow.
    if math.prod(filter(None, shape)) * item_size > sys.maxsize:
        raise FormatError(f"shape {shape} is too large to index")
    if offset != start:
        raise FormatError(f"offset {offset}, but should be {start}")
    data, end = content[start : start + size], start + _padded(size)
    if end > len(content):
        raise FormatError(f"its {size} bytes run past the end of the bundle")
    if any(content[start + size : end]):
        raise FormatError("the padding after its data is not zero")
    if code == _TEXT:
        try:
            return str(data, "utf-8"), end
        except UnicodeDecodeError as error:
            raise FormatError(f"invalid UTF-8 at byte {error.start}") from None
    if code == _BOOL and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise FormatError("a bool is neither 0 nor 1")
    return np.frombuffer(data, TYPES[code]).reshape(shape), end
