"""Size limits and checks of scalars and shapes, shared by the references and the kernels."""

import math
import numbers

import numpy as np

from kdtr.errors import InputError

MAX_REFERENCE_BUDGET = 4096
MAX_GPU_BUDGET = 1024
MAX_DEPTH = 64
MAX_WIDTH = 1024
MAX_VOCABULARY = 2**20

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1

SWAPPED_TABLE = (
    "top_log_probs holds integers and top_token_ids holds reals: the first two arguments are "
    "swapped (log-probs come first)"
)
UNIFORM_NEEDED = "temperature needs uniform, the random numbers to draw by"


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


def bind_axes(sizes: dict[str, int], name: str, shape: tuple[int, ...], axes: str) -> None:
    """Hold `shape` to `axes`, such as "B D K", and add the sizes of new axes to `sizes`."""
    names = axes.split()
    if len(shape) != len(names) or any(
        sizes.get(axis, size) != size for axis, size in zip(names, shape, strict=True)
    ):
        wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in names)
        raise InputError(f"{name} has shape {list(shape)}, but should be [{wanted}]")
    sizes.update(zip(names, shape, strict=True))


def check_table_size(depth: int, width: int) -> None:
    """Refuse a draft table past the limits on D and K."""
    integer("the table's depth D", depth, 0, MAX_DEPTH)
    integer("the table's width K", width, 0, MAX_WIDTH)


def mask_words(nodes: int) -> int:
    """W: the 32-bit words in one row of a packed mask over `nodes` nodes."""
    return -(-nodes // 32)
