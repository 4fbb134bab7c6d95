"""Large random inputs, made quickly."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.bench.workload import Arguments, upload
from kdtr.fixtures.op import Arrays

ROTATION_BYTES = 200_000_000  # several times an L2 cache
POOL = 4_000_037  # a prime, so that no two rows of a workload are alike


def normal(shape: Sequence[int], seed: int) -> NDArray[Any]:
    """Standard normal bfloat16 values, which repeat after a few million."""
    size = min(POOL, math.prod(shape))
    pool = np.random.default_rng(seed).standard_normal(size, np.float32)
    return np.resize(pool.astype(ml_dtypes.bfloat16), shape)


def rotation(inputs: Arrays) -> list[Arguments]:
    """Enough copies on the device that no call finds its inputs in the L2 cache."""
    size = sum(value.nbytes for value in inputs.values())
    return [upload(inputs) for _ in range(-(-ROTATION_BYTES // size))]
