"""The sizes, types and argument checks that the host and the device versions share."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.arguments import INT32_MAX, integer
from kdtr.errors import InputError

_MASK_TYPES = ("bfloat16", "float16", "float32")


class Ragged(NamedTuple):
    """A flat mask: an [N, prefix + N] block a request, each starting on a byte."""

    bits: int  # mask entries in a byte
    dtype: str
    index_dtype: str
    filler: int

    def capacity(self, batch: int, slots: int, max_prefix: int) -> int:
        """The bytes that hold any prefixes up to `max_prefix`."""
        size = batch * -(-slots * (max_prefix + slots) // self.bits)
        if size > np.iinfo(self.index_dtype).max:
            raise InputError(
                f"max_prefix {max_prefix} makes a mask of {size} bytes, "
                f"which is too many for its {self.index_dtype} offsets"
            )
        return size


SGLANG = Ragged(1, "bool", "int64", 1)
FLASHINFER = Ragged(8, "uint8", "int32", 0)

# An entry's value when it is hidden, and when it is visible.
BOOLEANS = np.array([False, True])
VLLM_BIAS = np.array([-np.inf, 0], np.float32)


def transformers_bias(dtype: object) -> NDArray[Any]:
    """`dtype` is a name, or a numpy or torch type."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _MASK_TYPES:
        raise InputError(f"dtype is {name}, but should be {' or '.join(_MASK_TYPES)}")
    lowest = ml_dtypes.finfo(name).min  # type: ignore[no-untyped-call]
    return np.array([lowest, 0], name)


def fields(name: str, result: object, *wanted: str) -> dict[str, Any]:
    """The `wanted` arrays of the argument `name`, which is an op's result."""
    for field in wanted:
        if not hasattr(result, field):
            kind = type(result).__name__
            raise InputError(f"{name} must be a result with the field {field}, not {kind}")
    return {field: getattr(result, field) for field in wanted}


def accept_width(width: object, batch: int, slots: int) -> int:
    integer("the batch's node count B * N", batch * slots, 0, INT32_MAX)
    return slots if width is None else integer("width", width, 1)
