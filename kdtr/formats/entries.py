"""What every format's reader gives: entries that are listed first and loaded later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn

from kdtr.container import Value
from kdtr.errors import FormatError


class Entry(NamedTuple):
    name: str
    load: Callable[[], Value | None]  # None for JSON's null and Python's None
    size: int = 0  # bytes after loading, in formats where the file's own size is no bound
    load_ragged: Callable[[], Value | list[Value]] | None = None  # where rows may differ in length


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
