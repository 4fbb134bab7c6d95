"""Arrays and goldens as exact, readable text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.fixtures.op import Arrays, Golden

__all__ = ["describe_golden", "number", "type_and_shape"]

_MOST_ELEMENTS = 128  # a larger array shows only its corners
_LINE_WIDTH = 96
_INDENT = "    "


def describe_golden(golden: Golden) -> str:
    """A case's inputs and expected outputs. Every number that is shown reads back exactly."""
    return "\n".join(
        ["inputs:", *_described(golden.inputs), "expected:", *_described(golden.outputs)]
    )


def number(value: Any) -> str:
    """A numpy scalar in the fewest digits that tell it from its neighbours."""
    if value.dtype.kind in "biu" or value.dtype == np.float64:
        return str(value)
    # Narrower reals print too few digits to be read back as anything but their own type.
    with np.errstate(invalid="ignore"):
        return str(np.float32(value))


def type_and_shape(array: NDArray[Any]) -> str:
    return f"{array.dtype.name} {list(array.shape)}" if array.ndim else array.dtype.name


def _described(arrays: Arrays) -> Iterator[str]:
    for name, array in arrays.items():
        head = f"  {name}: {type_and_shape(array)} ="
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
