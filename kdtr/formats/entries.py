"""What every format's reader gives: entries that are listed first and loaded later."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

from kdtr.container import Value
from kdtr.errors import FormatError

MAX_BYTES = 2 << 30  # of what is taken from one file, once unpacked; KDTR has no limit
PAD_ROWS = "pad the rows to one length, with -1 for tokens, links and paths"


class Entry(NamedTuple):
    name: str
    load: Callable[[], Value | None]  # None for JSON's null and Python's None
    # In formats that declare them: the bytes after loading, and the shape without loading.
    size: int = 0
    shape: Callable[[], Sequence[int]] | None = None
    load_ragged: Callable[[], Value | list[Value]] | None = None  # where rows may differ in length


def check_size(subject: str, size: int) -> None:
    if size > MAX_BYTES:
        limit = f"{MAX_BYTES / 2**30:g} GiB, which only .kdtr files may exceed"
        raise FormatError(f"{subject} {size:,} bytes, over the limit of {limit}")


def load_rows(load: Callable[[Any], Value], data: Any) -> Value | list[Value]:
    """`load(data)`, or if that is a list of rows that differ in length, each row by itself."""
    try:
        is_ragged = isinstance(data, list) and len(set(map(len, data))) > 1
    except TypeError:  # a list of numbers
        is_ragged = False
    if not is_ragged:
        return load(data)
    rows = []
    for index, row in enumerate(data):
        with format_errors(f"row {index}"):
            rows.append(load(row))
    return rows


def ready(name: str, value: Value | None) -> Entry:
    return Entry(name, lambda: value)


def defective(name: str, cause: str) -> Entry:
    """An entry that raises `FormatError` only if it is loaded."""
    return Entry(name, partial(_refuse, cause))


def _refuse(cause: str) -> NoReturn:
    raise FormatError(cause)


@contextmanager
def format_errors(subject: str) -> Iterator[None]:
    """Turn any failure into a `FormatError` that starts with `subject`.

    On damaged input the libraries raise anything from `KeyError` to `MemoryError`.
    """
    try:
        yield
    except Exception as error:
        raise FormatError(f"{subject}: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """In one line."""
    kind = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
    return " ".join(str(error).splitlines()) or kind
