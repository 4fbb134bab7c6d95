"""Checks of single scalars and arrays, and the one conversion of any array to numpy."""

import math
import numbers
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.errors import InputError
from kdtr.spec.limits import INT32_MAX, INT32_MIN

HostArray = NDArray[Any]
"""A numpy array whose element type the op's spec gives."""


def _unwrapped(value: object) -> object:
    """Bundles hold scalars as rank-0 arrays, and those are accepted as they are."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        return value.item()
    return value


def integer(name: str, value: object, low: int = INT32_MIN, high: int = INT32_MAX) -> int:
    """Return `value` as an int from `low` to `high` inclusive."""
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise InputError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def real(name: str, value: object) -> float:
    """Return `value` as a float. Infinities pass; NaN does not."""
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a real number, not {type(value).__name__}")
    if math.isnan(value):
        raise InputError(f"{name} must not be NaN")
    return float(value)


def boolean(name: str, value: object) -> bool:
    value = _unwrapped(value)
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {type(value).__name__}")
    return value


def is_real(array: HostArray) -> bool:
    return array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16


def refuse(name: str, array: HostArray, bad: NDArray[np.bool_], rule: str) -> None:
    """Raise for the first element of `array` that `bad` marks."""
    if bad.any():
        index = tuple(np.argwhere(bad)[0].tolist())
        raise InputError(f"{name}{list(index)} is {array[index]}: {rule}")


def bind_axes(sizes: dict[str, int], name: str, shape: tuple[int, ...], axes: str) -> None:
    """Hold `shape` to `axes`, such as "B D K", and add the sizes of new axes to `sizes`.

    A last "..." stands for any further axes.
    """
    names = axes.removesuffix("...").split()
    rank_fits = len(shape) >= len(names) if axes.endswith("...") else len(shape) == len(names)
    if not rank_fits or any(
        sizes.setdefault(a, n) != n for a, n in zip(names, shape, strict=False)
    ):
        wanted = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in axes.split())
        raise InputError(f"{name} has shape {list(shape)}, but should be [{wanted}]")


def to_numpy(name: str, value: object) -> HostArray:
    """A host array of numbers, from numpy, torch, CuPy or nested lists of any of them.

    It shares the memory of an array that is on the host already.
    """
    try:
        array = np.asarray(_on_host(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {error}") from error
    if not np.can_cast(array.dtype, np.longdouble):
        if any(isinstance(each, int) and not -(2**63) <= each < 2**64 for each in array.flat):
            raise InputError(f"{name} has an integer that does not fit in 64 bits")
        found = "text" if array.dtype.kind in "SU" else array.dtype
        raise InputError(f"{name} must hold numbers, not {found}")
    return array


def _on_host(value: Any) -> Any:
    """Recognises torch and CuPy by their methods, because importing either takes seconds."""
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        dtype = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
        if dtype is None:
            return tensor.numpy()
        # torch hands numpy no bfloat16 or fp8, and widening them would change a NaN's bits.
        as_integers = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
        return as_integers.numpy().view(dtype)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        return value.get()
    return value
