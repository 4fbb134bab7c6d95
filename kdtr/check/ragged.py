"""Pads a result that is a list with one entry a request, each only as long as it needs to be."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.check.targets.base import TargetError
from kdtr.fixtures.coerce import to_numpy
from kdtr.fixtures.op import Field
from kdtr.reference.masks import pack_mask

__all__ = ["to_batch"]


def to_batch(field: Field, value: object, shape: tuple[int, ...]) -> NDArray[Any]:
    """`value` as a host array. What a list leaves out is NaN, which passes only as padding."""
    by_request = field.axes.startswith("B ")
    if not (by_request and isinstance(value, list | tuple)) or len(value) != shape[0]:
        return to_numpy(field.name, value)
    # float64 holds every 32-bit integer, and rounds no larger one into that range.
    batch = np.full(shape, np.nan)
    for request, entry in enumerate(value):
        name = f"{field.name}[{request}]"
        if isinstance(entry, list | tuple):
            entry = [np.nan if item is None else item for item in entry]
        rows = to_numpy(name, entry)
        if rows.ndim and not len(rows):
            continue
        found = list(rows.shape)
        if field.axes.endswith("N W") and rows.ndim == 2:
            rows = _whole_words(rows, shape[-1])
        if rows.dtype == np.bool_:
            raise TargetError(f"{name} holds bool, but should hold numbers")
        if not rows.ndim or len(rows) > shape[1] or rows.shape[1:] != shape[2:]:
            wanted = ", ".join(map(str, shape[1:]))
            raise TargetError(f"{name} has shape {found}, but should be [at most {wanted}]")
        batch[request, : len(rows)] = rows
    return batch


def _whole_words(rows: NDArray[Any], words: int) -> NDArray[Any]:
    """A mask's rows packed, and with nothing visible in the columns that they leave out."""
    if rows.dtype == np.bool_:
        rows = pack_mask(rows)
    elif rows.dtype == np.int32:
        rows = rows.astype(np.uint32)
    return np.pad(rows, ((0, 0), (0, max(words - rows.shape[1], 0))))
