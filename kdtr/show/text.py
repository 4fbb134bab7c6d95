"""Bundles, arrays and goldens as exact, readable text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.container import Bundle, Value
from kdtr.fixtures.op import Arrays, Golden

_MOST_ELEMENTS = 128  # a larger array shows only its corners
_MOST_LISTED = 16
_MOST_PREVIEWED = 6
_MOST_CHARACTERS = 400
_LINE_WIDTH = 96
_INDENT = "    "


def describe_golden(golden: Golden, returned: Arrays | None = None) -> str:
    """A case, and any answer to it. Every number that is shown reads back exactly."""
    parts = {"inputs:": golden.inputs, "expected:": golden.outputs, "returned:": returned}
    return "\n".join(
        line for title, arrays in parts.items() if arrays for line in (title, *_described(arrays))
    )


def describe_entries(bundle: Bundle) -> list[str]:
    """A line for each entry: its name, type, shape and first values. Text is not yet escaped."""
    rows = [
        (name, "text" if isinstance(value, str) else _type_and_shape(value), _preview(value))
        for name, value in sorted(bundle.items())
    ]
    names, types = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return [f"{name:{names}}  {kind:{types}}  {start}".rstrip() for name, kind, start in rows]


def listed(values: NDArray[Any]) -> str:
    """A vector, cut short if it is long."""
    more = len(values) - _MOST_LISTED
    rest = f", and {more:,} more" if more > 0 else ""
    return f"[{', '.join(map(number, values[:_MOST_LISTED]))}{rest}]"


def ranges(indices: NDArray[Any]) -> str:
    """Rising indices as "0-3, 8", cut short if there are many runs."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    parts = [f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs[:_MOST_LISTED]]
    return ", ".join(parts) + ", ..." * (len(runs) > _MOST_LISTED)


def number(value: Any) -> str:
    """A numpy scalar in the fewest digits that tell it from its neighbours."""
    if value.dtype.kind in "biu" or value.dtype == np.float64:
        return str(value)
    # Narrower reals print too few digits to be read back as anything but their own type.
    with np.errstate(invalid="ignore"):
        return str(np.float32(value))


def _type_and_shape(array: NDArray[Any]) -> str:
    return f"{array.dtype.name} {list(array.shape)}" if array.ndim else array.dtype.name


def _preview(value: Value) -> str:
    if isinstance(value, str):
        return value[:_MOST_CHARACTERS] + " ..." * (len(value) > _MOST_CHARACTERS)
    start = " ".join(map(number, value.flat[:_MOST_PREVIEWED]))
    return start + " ..." * (value.size > _MOST_PREVIEWED)


def _described(arrays: Arrays) -> Iterator[str]:
    for name, array in arrays.items():
        head = f"  {name}: {_type_and_shape(array)} ="
        body = np.array2string(
            array,
            max_line_width=_LINE_WIDTH,
            separator=", ",
            prefix=_INDENT,
            formatter={"all": number},
            threshold=_MOST_ELEMENTS,
            edgeitems=3 if array.ndim < 3 else 2 if array.ndim == 3 else 1,
        )
        line = f"{head} {' '.join(body.split())}"
        if len(line) <= _LINE_WIDTH:
            yield line
        else:
            yield head
            yield from filter(str.strip, (_INDENT + body).splitlines())
