"""TMA descriptors (tensor maps) of the caches."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

from kdtr.gpu.runtime.arrays import ArrayView
from kdtr.gpu.runtime.device import checked, device_properties, driver, using
from kdtr.gpu.runtime.launch import c_struct, filled
from kdtr.gpu.runtime.plan import VECTOR_BYTES

MAP_BYTES, MAP_ALIGNMENT = 128, 64
TENSOR_MAPS = c_struct(
    "TensorMaps",
    {"keys values": (np.uint8, MAP_BYTES), "box_rows": np.int32},
    2 * MAP_BYTES + MAP_ALIGNMENT,
)

MOST_SIZE, STRIDE_LIMIT = 2**32, 2**40
PANEL_CHANNELS = 64
LEAST_BOX_ROWS = 8  # the period of the 128-byte swizzle


@functools.lru_cache(maxsize=1024)
def _encoded(
    pointer: int, shape: tuple[int, ...], steps: tuple[int, ...], box_rows: int, device: int
) -> Any:
    """The map of an array [page, slot, head, channel], whose head axis may be left out.

    None if TMA cannot describe it.
    """
    axes = list(zip(shape, steps, strict=True))[::-1]
    if len(axes) == 3:
        axes.insert(1, (1, 0))
    strides = [stride if size > 1 else VECTOR_BYTES for size, stride in axes[1:]]
    if not all(0 < n <= MOST_SIZE for n in shape) or not all(0 < n < STRIDE_LIMIT for n in strides):
        return None
    if any(each % VECTOR_BYTES for each in (pointer, *strides)):
        return None
    cu = driver()
    with using(device):
        answer = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(axes),
            pointer,
            [cu.cuuint64_t(size) for size, _ in axes],
            [cu.cuuint64_t(stride) for stride in strides],
            [cu.cuuint32_t(size) for size in (PANEL_CHANNELS, 1, box_rows, 1)],
            [cu.cuuint32_t(1)] * len(axes),  # every element
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return np.frombuffer(ctypes.string_at(checked(answer).getPtr(), MAP_BYTES), np.uint8)


def _shape(cache: ArrayView) -> tuple[int, ...]:
    """TMA moves 16-bit elements, which are pairs of a float8 cache's channels."""
    return *cache.shape[:-1], cache.shape[-1] * cache.itemsize // 2


def _wastes_bandwidth(cache: ArrayView) -> bool:
    """A box that ends past its row still fetches whole lines. If those hold another head, as with
    heads of 96, DRAM is read nearly twice over.
    """
    rows_adjoin = cache.strides[1] == cache.shape[-1] * cache.itemsize
    return _shape(cache)[-1] % PANEL_CHANNELS > 0 and not rows_adjoin


def tensor_maps(
    keys: ArrayView, values: ArrayView, tile_keys: int, device: int, memory_bound: bool
) -> Any:
    """The kernels' `TensorMaps`, whose `box_rows` is 0 if rows must be copied with cp.async."""
    box_rows = math.gcd(keys.shape[1], tile_keys)
    slower = memory_bound and any(map(_wastes_bandwidth, (keys, values)))
    if box_rows >= LEAST_BOX_ROWS and device_properties(device).has_tma and not slower:
        maps = [_encoded(c.pointer, _shape(c), c.strides, box_rows, device) for c in (keys, values)]
        if all(each is not None for each in maps):
            return filled(TENSOR_MAPS, keys=maps[0], values=maps[1], box_rows=box_rows)
    return np.zeros(1, TENSOR_MAPS)
