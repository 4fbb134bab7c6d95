"""Pads a result whose requests are only as long as they need to be."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.check.targets.base import TargetError
from kdtr.fixtures.coerce import refuse_bits
from kdtr.formats.values import Bare
from kdtr.spec import Field, OpSpec, Role
from kdtr.spec.masks import pack_mask
from kdtr.spec.values import to_numpy


def to_batch(spec: OpSpec, field: Field, value: object, shape: tuple[int, ...]) -> NDArray[Any]:
    """`value` as a host array. What it leaves out is NaN, which passes only as padding.

    Only an output whose first two axes are the requests and their slots can be ragged.
    """
    if field.axes.split()[:2] != [spec.batch, spec.slot_axis(field)]:
        return to_numpy(field.name, value)
    if not isinstance(value, list | tuple) or len(value) != shape[0]:
        array = to_numpy(field.name, value)
        if not _is_narrow(array.shape, shape):
            return array
        value = list(array)
    # float64 holds every 32-bit integer, and rounds no larger one into that range.
    batch = np.full(shape, np.nan)
    for request, entry in enumerate(value):
        name = f"{field.name}[{request}]"
        if isinstance(entry, list | tuple):
            entry = [np.nan if item is None else item for item in entry]
        rows = to_numpy(name, entry)
        if rows.ndim and not len(rows):
            continue
        if not isinstance(entry, list | Bare):
            refuse_bits(field, rows)
        found = list(rows.shape)
        if field.role is Role.MASK and rows.ndim == 2:
            rows = _whole_words(rows, shape[-1])
        if rows.dtype == np.bool_ and "bool" not in field.type_names:
            raise TargetError(f"{name} holds bool, but should hold numbers")
        if not rows.ndim or len(rows) > shape[1] or rows.shape[1:] != shape[2:]:
            wanted = ", ".join(map(str, shape[1:]))
            raise TargetError(f"{name} has shape {found}, but should be [at most {wanted}]")
        batch[request, : len(rows)] = rows
    return batch


def _is_narrow(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(found) == len(shape) > 1 and found[0] == shape[0] and found[1] < shape[1]


def _whole_words(rows: NDArray[Any], words: int) -> NDArray[Any]:
    """A mask's rows packed, and with nothing visible in the columns that they leave out."""
    is_dense = rows.shape[0] == rows.shape[1] and ((rows == 0) | (rows == 1)).all()
    if rows.dtype == np.bool_ or is_dense:
        rows = pack_mask(rows == 1)
    elif rows.dtype == np.int32:
        rows = rows.astype(np.uint32)
    return np.pad(rows, ((0, 0), (0, max(words - rows.shape[1], 0))))
