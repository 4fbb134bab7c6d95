"""Large random inputs, made quickly."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.bench.workload import Arguments, upload
from kdtr.fixtures.op import Arrays
from kdtr.gpu.runtime.device import load_cupy

ROTATION_BYTES = 200_000_000  # several times an L2 cache
POOL = 4_000_037  # a prime, so that no two rows of a workload are alike


@functools.cache
def _pool(seed: int) -> NDArray[Any]:
    return np.random.default_rng(seed).standard_normal(POOL, np.float32).astype(ml_dtypes.bfloat16)


def normal(shape: Sequence[int], seed: int) -> NDArray[Any]:
    """Standard normal bfloat16 values, which repeat after a few million."""
    return np.resize(_pool(seed), shape)


def _bits(values: NDArray[Any], dtype: str) -> Any:
    """On the device, as unsigned integers, since CuPy has no kernels for fp8."""
    return load_cupy().asarray(values.astype(dtype).view(f"u{np.dtype(dtype).itemsize}"))


@functools.cache
def _device_pool(seed: int, dtype: str, divisor: int) -> Any:
    return _bits(_pool(seed) / np.float32(divisor), dtype)


def device_normal(
    shape: Sequence[int],
    seed: int,
    dtype: str,
    divisor: int,
    rows: tuple[NDArray[Any], ...],
    gain: ArrayLike,
) -> Any:
    """Normal values over `divisor`, made on the device. Those in `rows` are also times `gain`."""
    cupy = load_cupy()
    bits = cupy.resize(_device_pool(seed, dtype, divisor), shape)
    index = tuple(map(cupy.asarray, rows))
    bits[index] = _bits(bits[index].get().view(dtype) * np.asarray(gain, np.float32), dtype)
    return bits.view(dtype)


def cold_copies(inputs: Arrays) -> Iterator[Arguments]:
    """Enough copies on the device that no call finds its inputs in the L2 cache."""
    size = sum(value.nbytes for value in inputs.values())
    first = upload(inputs)
    arrays = {name: value for name, value in first.items() if inputs[name].ndim}
    del inputs  # the other copies may be asked for much later
    yield first
    for _ in range((ROTATION_BYTES - 1) // size):
        yield first | {name: a.view("uint8").copy().view(a.dtype) for name, a in arrays.items()}
