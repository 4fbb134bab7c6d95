"""Argument checks, kept apart so that the algorithms read as a specification."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import INT32_MAX, INT32_MIN, SWAPPED_TABLE, bind_axes, check_table_size
from kdtr.errors import InputError


def as_array(name: str, value: object) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        # torch's words for bfloat16 and fp8, which it cannot hand to numpy.
        hint = "; pass `.float()` of the tensor" * ("unsupported ScalarType" in str(error))
        raise InputError(f"{name} is not a host array: {error}{hint}") from error


def is_real(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16


def refuse(name: str, array: NDArray[Any], bad: NDArray[np.bool_], rule: str) -> None:
    """Raise for the first element of `array` that `bad` marks."""
    if bad.any():
        index = tuple(np.argwhere(bad)[0].tolist())
        raise InputError(f"{name}{list(index)} is {array[index]}: {rule}")


class Arguments:
    """Converts one call's arrays, holding axes of the same name to the same size."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def shaped(self, name: str, value: object, axes: str) -> NDArray[Any]:
        array = as_array(name, value)
        bind_axes(self.sizes, name, array.shape, axes)
        return array

    def integers(self, name: str, value: ArrayLike, axes: str) -> NDArray[np.int32]:
        array = self.shaped(name, value, axes)
        if array.size:  # an empty list arrives as float64
            if array.dtype.kind not in "iu":
                raise InputError(f"{name} must hold integers, not {array.dtype}")
            refuse(name, array, (array < INT32_MIN) | (array > INT32_MAX), "it must fit int32")
        return array.astype(np.int32, copy=False)

    def reals(self, name: str, value: ArrayLike, axes: str) -> NDArray[Any]:
        array = self.shaped(name, value, axes)
        if array.dtype.kind not in "iu" and not is_real(array):
            raise InputError(f"{name} must hold real numbers, not {array.dtype}")
        return array

    def counts(
        self, name: str, value: ArrayLike, axes: str, most: int = INT32_MAX
    ) -> NDArray[np.int32]:
        array = self.integers(name, value, axes)
        refuse(name, array, (array < 0) | (array > most), f"it must be from 0 to {most}")
        return array

    def table(
        self, log_probs: ArrayLike, token_ids: ArrayLike, axes: str
    ) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """A draft table, with its log-probs rounded to float32."""
        scores = self.reals("top_log_probs", log_probs, axes)
        ids = self.shaped("top_token_ids", token_ids, axes)
        if scores.dtype.kind in "iu" and is_real(ids) and ids.size:
            raise InputError(SWAPPED_TABLE)
        check_table_size(*scores.shape[-2:])
        with np.errstate(over="ignore", invalid="ignore"):
            scores = scores.astype(np.float32, copy=False)
        refuse("top_log_probs", scores, ~(scores < np.inf), "log-probs are finite or -inf")
        return scores, self.integers("top_token_ids", ids, axes)
