"""Named arrays in the file formats that users already have, chosen by the file's extension."""

import errno
import mmap
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from kdtr import container
from kdtr.container import Bundle, Value
from kdtr.errors import FormatError, InputError
from kdtr.files import StrPath, atomic_write
from kdtr.formats import hdf5, json_text, npz, safetensors, torch_save
from kdtr.formats.entries import MAX_BYTES, Entry, cause_of, check_size, format_errors, ready
from kdtr.formats.values import data_size, widened_size

__all__ = ["EXTENSIONS", "MAX_BYTES", "read", "read_only", "write"]

_SMALL = 1 << 20  # bytes
_MAPPED = 1 << 28  # bytes; a larger KDTR file is not read before its header is checked

Loaded = TypeVar("Loaded")


class _Format(NamedTuple):
    title: str
    entries: Callable[[BinaryIO], AbstractContextManager[list[Entry]]]
    write: Callable[[BinaryIO, Bundle], None] | None = None
    size: Callable[[Bundle], int] = data_size  # about what `write` takes


@contextmanager
def _kdtr_entries(file: BinaryIO) -> Iterator[list[Entry]]:
    # A mapping needs no memory, but keeps the file open for as long as its arrays live.
    is_large = os.fstat(file.fileno()).st_size > _MAPPED
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
    yield [ready(name, value) for name, value in container.decode(memoryview(content)).items()]


def _write_kdtr(file: BinaryIO, bundle: Bundle) -> None:
    file.writelines(container.encode_parts(bundle))


_KDTR = _Format("KDTR", _kdtr_entries, _write_kdtr)
_HDF5 = _Format("HDF5", hdf5.entries, hdf5.write, widened_size)
_TORCH = _Format("a torch.save file", torch_save.entries)
_FORMATS = {
    ".kdtr": _KDTR,
    ".npz": _Format(".npz", npz.entries, npz.write, widened_size),
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".safetensors": _Format("safetensors", safetensors.entries, safetensors.write),
    ".json": _Format("JSON", json_text.entries, json_text.write, json_text.size),
    ".pt": _TORCH,
    ".pth": _TORCH,
}

EXTENSIONS = tuple(extension for extension, each in _FORMATS.items() if each.write)
"""The formats that are both read and written."""


def read(path: StrPath) -> Bundle:
    """Return the arrays and text of a file, or of a folder of .npy files, by name.

    Nothing in a file is run or leads to another file. An entry that is null or None is left out.
    A malformed file is a `FormatError`; one that cannot be opened is the usual `OSError`.
    """
    with listed(path) as entries:
        return {name: value for name, value in load(path, entries).items() if value is not None}


def read_only(
    path: StrPath, names: Collection[str], prefix: str, *, ragged: bool = False
) -> dict[str, object]:
    """Like `read`, for the entries called one of `names`, with or without `prefix`.

    The others are None, so that whatever else a user keeps in the file does no harm.
    With `ragged`, a list of rows that differ in length becomes a list of arrays.
    """
    with listed(path) as entries:
        wanted = [entry for entry in entries if entry.name.removeprefix(prefix) in names]
        loaded = _load(path, wanted, lambda entry: ((ragged and entry.load_ragged) or entry.load)())
        return {**dict.fromkeys(entry.name for entry in entries), **loaded}


def write(path: StrPath, mapping: Mapping[str, object]) -> None:
    """Write what `kdtr.save` takes so that `read` gives it back. A failure leaves the old file."""
    write_bundle = writer(path)
    try:
        bundle = container.laid_out(mapping)
        is_limited = _format(path) is not _KDTR
        check_size(f"{path}: the file would take about", _format(path).size(bundle) * is_limited)
        with atomic_write(path) as file:
            write_bundle(file, bundle)
            file.flush()
            check_size(f"{path}: the file would take", os.fstat(file.fileno()).st_size * is_limited)
    except (InputError, MemoryError) as error:
        raise InputError(f"{path}: {cause_of(error)}") from None


def writer(path: StrPath) -> Callable[[BinaryIO, Bundle], None]:
    """The function for the path's format. Raises for what is wrong with the path itself."""
    found = _format(path)
    if found.write is None:
        raise FormatError(f"{path}: kdtr only reads this format; write .safetensors for torch")
    if not Path(path).parent.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    return found.write


def files_by_stem(folder: Path) -> dict[str, list[Path]]:
    """What `read` takes in `folder`. A format that is only read gives way to any of the others."""
    full: dict[str, list[Path]] = {}
    others: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*")):
        if path.suffix.lower() in _FORMATS:
            kind = full if path.suffix.lower() in EXTENSIONS else others
            kind.setdefault(path.stem, []).append(path)
        elif path.is_dir() and npz.folder_entries(path):
            others.setdefault(path.name, []).append(path)
    return others | full


def _format(path: StrPath) -> _Format:
    found = _FORMATS.get(Path(path).suffix.lower())
    if found is None:
        hint = "; for .npy files, name their folder" * (Path(path).suffix.lower() == ".npy")
        known = ", ".join(_FORMATS)
        raise FormatError(f"{path}: unknown format; the name must end in {known}{hint}")
    return found


@contextmanager
def listed(path: StrPath) -> Iterator[list[Entry]]:
    """The entries of a file or folder, which `load` takes until the block ends."""
    if os.path.isdir(path):
        if not (found := npz.folder_entries(Path(path))):
            raise FormatError(f"{path}: a folder is read as its .npy files, but this one has none")
        yield found
        return
    title, entries, *_ = _format(path)
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise FormatError(f"{path}: not a regular file")
    with open(path, "rb") as file, ExitStack() as stack:
        with format_errors(f"{path}: unreadable as {title}"):
            found = stack.enter_context(entries(file))
        yield found


def load(path: StrPath, entries: list[Entry]) -> dict[str, Value | None]:
    return _load(path, entries, lambda entry: entry.load())


def stand_in(path: StrPath, entry: Entry) -> Value | None:
    """For a large entry whose shape is declared, an array of that shape that takes no memory."""
    if entry.shape is None or entry.size <= _SMALL:
        return None
    with format_errors(f"{path}: entry {entry.name!r}"):
        return np.broadcast_to(False, entry.shape())


def _load(
    path: StrPath, entries: list[Entry], load: Callable[[Entry], Loaded]
) -> dict[str, Loaded]:
    total = 0
    for entry in entries:
        total += entry.size
        check_size(f"{path}: entry {entry.name!r} brings the unpacked contents to", total)
    bundle: dict[str, Loaded] = {}
    for entry in entries:
        with format_errors(f"{path}: entry {entry.name!r}"):
            if entry.name in bundle:
                raise FormatError("the name is used twice")
            bundle[entry.name] = load(entry)
    return bundle
