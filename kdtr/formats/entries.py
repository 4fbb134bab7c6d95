"""What every format's reader gives: entries that are listed first and loaded later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn

from kdtr.container import Value
from kdtr.errors import FormatError


class Entry(NamedTuple):
    name: str
    load: Callable[[], Value]
    size: int = 0  # bytes after loading, in formats where the file's own size is no bound
    load_ragged: Callable[[], Value | list[Value]] | None = None  # where rows may differ in length


def ready(name: str, value: Value) -> Entry:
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
        raise FormatError(f"{subject}: {str(error) or type(error).__name__}") from error
