"""What every format's reader gives: entries that are listed first and loaded later."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from kdtr.container import Value
from kdtr.errors import FormatError

MAX_BYTES = 2 << 30  # of what is taken from one file, once unpacked; KDTR has no limit
PAD_ROWS = "pad the rows to one length, with -1 for tokens, links and paths"

Loaded = Value | list[Value] | None  # a list if the rows differ in length; None for null or None


class Entry(NamedTuple):
    name: str
    load: Callable[[], Loaded]
    # In formats that declare them: the bytes after loading, and the shape without loading.
    size: int = 0
    shape: Callable[[], Sequence[int]] | None = None
    path: str = ""  # of its file, which `formats.listed` fills in

    @property
    def label(self) -> str:
        return f"{self.path}: entry {self.name!r}"


def check_size(subject: str, size: int) -> None:
    if size > MAX_BYTES:
        limit = f"{MAX_BYTES / 2**30:g} GiB, which only .kdtr files may exceed"
        raise FormatError(f"{subject} {size:,} bytes, over the limit of {limit}")


def load_rows(load: Callable[[Any], Value], data: Any) -> Loaded:
    """`load(data)`, or if that is a list of rows that differ in length, each row by itself."""
    rows = data if isinstance(data, list) else []
    are_rows = all(isinstance(row, list | tuple) or getattr(row, "shape", None) for row in rows)
    if not are_rows or len(set(map(len, rows))) < 2:
        return load(data)
    loaded = []
    for index, row in enumerate(rows):
        with format_errors(f"row {index}"):
            loaded.append(load(row))
    return loaded


def ready(name: str, value: Value | None) -> Entry:
    return Entry(name, lambda: value)


def defective(name: str, cause: str) -> Entry:
    """An entry that raises `FormatError` only if it is loaded."""

    def refuse() -> NoReturn:
        raise FormatError(cause)

    return Entry(name, refuse)


@contextmanager
def format_errors(subject: str) -> Iterator[None]:
    """Turn any failure into a `FormatError` that starts with `subject`.

    On damaged input the libraries raise anything from `KeyError` to `MemoryError`.
    """
    try:
        yield
    except Exception as error:
        kind = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
        raise FormatError(f"{subject}: {' '.join(str(error).splitlines()) or kind}") from error
