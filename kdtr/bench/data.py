"""Large random inputs, made quickly."""

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.bench.workload import Arguments, upload
from kdtr.fixtures.op import Arrays

ROTATION_BYTES = 200_000_000  # several times an L2 cache
POOL = 4_000_037  # a prime, so that no two rows of a workload are alike


@functools.cache
def _pool(seed: int) -> NDArray[Any]:
    return np.random.default_rng(seed).standard_normal(POOL, np.float32).astype(ml_dtypes.bfloat16)


def normal(shape: Sequence[int], seed: int) -> NDArray[Any]:
    """Standard normal bfloat16 values, which repeat after a few million."""
    return np.resize(_pool(seed), shape)


def cold_copies(inputs: Arrays) -> list[Arguments]:
    """Enough copies on the device that no call finds its inputs in the L2 cache."""
    size = sum(value.nbytes for value in inputs.values())
    first = upload(inputs)
    copies = (
        {name: value.copy() if inputs[name].ndim else value for name, value in first.items()}
        for _ in range((ROTATION_BYTES - 1) // size)
    )
    return [first, *copies]
