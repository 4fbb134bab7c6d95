"""Named arrays in the file formats that users already have, chosen by the file's extension."""

import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from kdtr import container
from kdtr.container import Bundle
from kdtr.errors import FormatError, InputError
from kdtr.files import StrPath, atomic_write
from kdtr.formats import hdf5, json_text, npz, safetensors
from kdtr.formats.entries import Entry, format_errors, ready

__all__ = ["EXTENSIONS", "MAX_BYTES", "read", "read_only", "write"]

MAX_BYTES = 2 << 30  # of a file, and of its contents once unpacked

Loaded = TypeVar("Loaded")


class _Format(NamedTuple):
    title: str
    entries: Callable[[BinaryIO], AbstractContextManager[list[Entry]]]
    encode: Callable[[Bundle], bytes]


@contextmanager
def _kdtr_entries(file: BinaryIO) -> Iterator[list[Entry]]:
    yield [ready(name, value) for name, value in container.decode(file.read()).items()]


_HDF5 = _Format("HDF5", hdf5.entries, hdf5.encode)
_FORMATS = {
    ".kdtr": _Format("KDTR", _kdtr_entries, container.encode),
    ".npz": _Format(".npz", npz.entries, npz.encode),
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".safetensors": _Format("safetensors", safetensors.entries, safetensors.encode),
    ".json": _Format("JSON", json_text.entries, json_text.encode),
}

EXTENSIONS = tuple(_FORMATS)


def read(path: StrPath) -> Bundle:
    """Return the file's arrays and text by name. Nothing in it is run or leads to another file.

    A malformed file is a `FormatError`; one that cannot be opened is the usual `OSError`.
    """
    with _listed(path) as entries:
        return _load(path, entries, lambda entry: entry.load())


def read_only(
    path: StrPath, names: Collection[str], prefix: str, *, ragged: bool = False
) -> dict[str, object]:
    """Like `read`, for the entries called one of `names`, with or without `prefix`.

    The others are None, so that whatever else a user keeps in the file does no harm.
    With `ragged`, a JSON list of rows that differ in length becomes a list of arrays.
    """
    with _listed(path) as entries:
        wanted = [entry for entry in entries if entry.name.removeprefix(prefix) in names]
        loaded = _load(path, wanted, lambda entry: ((ragged and entry.load_ragged) or entry.load)())
        return {**dict.fromkeys(entry.name for entry in entries), **loaded}


def write(path: StrPath, mapping: Mapping[str, object]) -> None:
    """Write what `kdtr.save` takes so that `read` gives it back. A failure leaves the old file."""
    encode = _format(path).encode
    try:
        # By way of the container, which checks the names and types and lays the arrays out.
        content = encode(container.decode(container.encode(mapping)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    _check_size(f"{path}: the file would take", len(content))
    with atomic_write(path) as file:
        file.write(content)


def _format(path: StrPath) -> _Format:
    found = _FORMATS.get(Path(path).suffix.lower())
    if found is None:
        raise FormatError(f"{path}: unknown format; the name must end in {', '.join(EXTENSIONS)}")
    return found


@contextmanager
def _listed(path: StrPath) -> Iterator[list[Entry]]:
    title, entries, _ = _format(path)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{path}: not a regular file")
    _check_size(f"{path}: the file takes", status.st_size)
    with open(path, "rb") as file, ExitStack() as stack:
        with format_errors(f"{path}: unreadable as {title}"):
            listed = stack.enter_context(entries(file))
        yield listed


def _load(
    path: StrPath, entries: list[Entry], load: Callable[[Entry], Loaded]
) -> dict[str, Loaded]:
    total = 0
    for entry in entries:
        total += entry.size
        _check_size(f"{path}: entry {entry.name!r} brings the unpacked contents to", total)
    bundle: dict[str, Loaded] = {}
    for entry in entries:
        with format_errors(f"{path}: entry {entry.name!r}"):
            if entry.name in bundle:
                raise FormatError("the name is used twice")
            bundle[entry.name] = load(entry)
    return bundle


def _check_size(subject: str, size: int) -> None:
    if size > MAX_BYTES:
        raise FormatError(f"{subject} {size:,} bytes, over the limit of {MAX_BYTES / 2**30:g} GiB")
