"""Describes the caches to Hopper's tensor copy engine."""

import contextlib
import ctypes
import functools
import math
from typing import Any

import numpy as np

from kdtr.gpu.runtime import device as runtime
from kdtr.gpu.runtime.arrays import DeviceArray
from kdtr.gpu.runtime.plan import VECTOR_BYTES

MAP_BYTES, MAP_ALIGNMENT = 128, 64
TENSOR_MAPS = np.dtype(
    {
        "names": ["maps", "box_rows"],
        "formats": [(np.uint8, (2, MAP_BYTES)), np.int32],
        "itemsize": 2 * MAP_BYTES + MAP_ALIGNMENT,
    }
)

MOST_SIZE, STRIDE_LIMIT = 2**32, 2**40
PANEL_CHANNELS = 64
LEAST_BOX_ROWS = 8  # one round of the swizzle
UINT16, NOT_INTERLEAVED, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_WITH_ZEROS = 1, 0, 3, 2, 0


class _RefusedError(Exception):
    """Raised rather than returned, so that it is not cached: a thread may only lack a context."""


@functools.lru_cache(maxsize=1024)
def _encoded(pointer: int, shape: tuple[int, ...], steps: tuple[int, ...], box_rows: int) -> Any:
    """The map of an array [page, slot, head, channel], whose head axis may be left out."""
    axes = list(zip(shape, steps, strict=True))[::-1]
    if len(axes) == 3:
        axes.insert(1, (1, 0))
    strides = [stride if size > 1 else VECTOR_BYTES for size, stride in axes[1:]]
    # The driver would refuse these too, but compute-sanitizer counts that as an error.
    if not all(0 < size <= MOST_SIZE for size in shape):
        raise _RefusedError
    if not all(0 < stride < STRIDE_LIMIT for stride in strides):
        raise _RefusedError
    room = np.zeros(MAP_BYTES + MAP_ALIGNMENT, np.uint8)
    aligned = room[-room.ctypes.data % MAP_ALIGNMENT :][:MAP_BYTES]
    if runtime.driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(aligned.ctypes.data),
        *(UINT16, len(axes), ctypes.c_void_p(pointer)),
        (ctypes.c_uint64 * 4)(*(size for size, _ in axes)),
        (ctypes.c_uint64 * 3)(*strides),
        (ctypes.c_uint32 * 4)(PANEL_CHANNELS, 1, box_rows, 1),
        (ctypes.c_uint32 * 4)(1, 1, 1, 1),  # every element
        *(NOT_INTERLEAVED, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_WITH_ZEROS),
    ):
        raise _RefusedError
    return aligned


def tensor_maps(keys: DeviceArray, values: DeviceArray, warp_copies: int) -> Any:
    """The kernels' `TensorMaps`, whose `box_rows` is 0 if rows must be copied one by one."""
    box_rows = math.gcd(keys.shape[1], warp_copies)
    if box_rows >= LEAST_BOX_ROWS:
        with contextlib.suppress(_RefusedError):
            maps = [_encoded(c.pointer, c.shape, c.strides, box_rows) for c in (keys, values)]
            return np.array([(maps, box_rows)], TENSOR_MAPS)
    return np.zeros(1, TENSOR_MAPS)
