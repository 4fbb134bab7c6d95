"""Named arrays in the file formats that users already have, chosen by the file's extension."""

import errno
import mmap
import os
import stat
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kdtr import container
from kdtr.container import Bundle
from kdtr.errors import FormatError, InputError
from kdtr.files import StrPath, atomic_write
from kdtr.formats import hdf5, json_text, npz, safetensors, torch_save
from kdtr.formats.entries import (
    MAX_BYTES,
    PAD_ROWS,
    Entry,
    check_size,
    defective,
    format_errors,
    ready,
)
from kdtr.formats.values import data_size, widened_size

__all__ = ["EXTENSIONS", "MAX_BYTES", "read", "read_only", "write"]

_MAPPED = 1 << 28  # bytes; a larger KDTR file is not read before its header is checked


class _Format(NamedTuple):
    title: str
    entries: Callable[[Any], Iterable[Entry]]  # of what `opened` gives
    write: Callable[[BinaryIO, Bundle], None] | None = None
    size: Callable[[Bundle], int] = data_size  # about what `write` takes
    opened: Callable[[BinaryIO], Any] = nullcontext


def _kdtr_entries(file: BinaryIO) -> list[Entry]:
    # A mapping needs no memory, but keeps the file open for as long as its arrays live.
    is_large = os.fstat(file.fileno()).st_size > _MAPPED
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
    return [ready(name, value) for name, value in container.decode(memoryview(content)).items()]


def _write_kdtr(file: BinaryIO, bundle: Bundle) -> None:
    file.writelines(container.encode_parts(bundle))


_KDTR = _Format("KDTR", _kdtr_entries, _write_kdtr)
_HDF5 = _Format("HDF5", hdf5.entries, hdf5.write, widened_size, hdf5.opened)
_TORCH = _Format("a torch.save file", torch_save.entries)
_FORMATS = {
    ".kdtr": _KDTR,
    ".npz": _Format(".npz", npz.entries, npz.write, widened_size, zipfile.ZipFile),
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".safetensors": _Format("safetensors", safetensors.entries, safetensors.write),
    ".json": _Format("JSON", json_text.entries, json_text.write, json_text.size),
    ".pt": _TORCH,
    ".pth": _TORCH,
}

READABLE = tuple(_FORMATS)
EXTENSIONS = tuple(extension for extension, each in _FORMATS.items() if each.write)
"""The formats that are both read and written."""


def read(path: StrPath) -> Bundle:
    """Return the arrays and text of a file, or of a folder of .npy files, by name.

    Nothing in a file is run or leads to another file. An entry that is null or None is left out.
    A malformed file is a `FormatError`; one that cannot be opened is the usual `OSError`.
    """
    with listed(path) as entries:
        return {name: value for name, value in load(entries).items() if value is not None}


def read_only(
    path: StrPath, names: Collection[str], prefix: str, *, ragged: bool = False
) -> dict[str, object]:
    """Like `read`, for the entries called one of `names`, with or without `prefix`.

    The others are None, so that whatever else a user keeps in the file does no harm.
    With `ragged`, a list of rows that differ in length becomes a list of arrays.
    """
    with listed(path) as entries:
        wanted = {name: entries[name] for name in entries if name.removeprefix(prefix) in names}
        return dict.fromkeys(entries) | load(wanted, ragged)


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
        cause = "out of memory" if isinstance(error, MemoryError) else error
        raise InputError(f"{path}: {cause}") from None


def writer(path: StrPath) -> Callable[[BinaryIO, Bundle], None]:
    """The function for the path's format. Raises for what is wrong with the path itself."""
    found = _format(path)
    if found.write is None:
        raise FormatError(f"{path}: kdtr only reads this format; write .safetensors for torch")
    if not Path(path).parent.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    return found.write


def files_by_stem(folder: Path) -> dict[str, list[Path]]:
    """What `read` takes in `folder`."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*")):
        if path.suffix.lower() in _FORMATS:
            found.setdefault(path.stem, []).append(path)
        elif path.is_dir() and npz.folder_entries(path):
            found.setdefault(path.name, []).append(path)
    return found


def _format(path: StrPath) -> _Format:
    found = _FORMATS.get(Path(path).suffix.lower())
    if found is None:
        hint = "; for .npy files, name their folder" * (Path(path).suffix.lower() == ".npy")
        known = ", ".join(_FORMATS)
        raise FormatError(f"{path}: unknown format; the name must end in {known}{hint}")
    return found


@contextmanager
def listed(path: StrPath) -> Iterator[dict[str, Entry]]:
    """The entries of a file or folder by name, which `load` takes until the block ends."""
    with ExitStack() as stack:
        if os.path.isdir(path):
            if not (found := npz.folder_entries(Path(path))):
                raise FormatError(f"{path}: a folder must hold .npy files, but this one has none")
        else:
            kind = _format(path)
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise FormatError(f"{path}: not a regular file")
            file = stack.enter_context(open(path, "rb"))
            with format_errors(f"{path}: unreadable as {kind.title}"):
                found = list(kind.entries(stack.enter_context(kind.opened(file))))
        entries: dict[str, Entry] = {}
        for entry in found:
            if entry.name in entries:
                entry = defective(entry.name, "the name is used twice")
            entries[entry.name] = entry._replace(path=os.fspath(path))
        yield entries


def load(entries: Mapping[str, Entry], ragged: bool = False) -> dict[str, Any]:
    """Each entry's value. None is loaded if those of any one file are over the size limit."""
    totals: Counter[str] = Counter()
    for entry in entries.values():
        totals[entry.path] += entry.size
        check_size(f"{entry.label} brings the unpacked contents to", totals[entry.path])
    values = {}
    for key, entry in entries.items():
        with format_errors(entry.label):
            values[key] = value = entry.load()
            if isinstance(value, list) and not ragged:
                lengths = sorted(set(map(len, value)))
                raise FormatError(f"its rows have {lengths[0]} to {lengths[-1]} items: {PAD_ROWS}")
    return values
