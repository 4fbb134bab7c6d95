"""How far a logged log-prob, or an engine's sum of them, can be from the true one."""

import math
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Half the gap between 1 and the next number. A float64 engine may still keep scores in float32.
ROUNDOFF = {"float64": 2.0**-24, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
COARSEST_PRINT = 0.05  # numbers that look rounder than one decimal are so by chance
# Significant bits of a model's pass. Long sums and RoPE's large angles lose up to nine of float32's
# 24. A replay is in float32, so it can tell no more of a float64 engine.
BITS = {"float64": 15, "float32": 15, "float16": 11, "bfloat16": 8}
BITS |= {"float8_e4m3fn": 4, "float8_e5m2": 3}


class Precision(NamedTuple):
    """The types in which an engine computes, caches keys and values, and multiplies by weights."""

    dtype: str
    kv_cache: str
    linear: str

    @property
    def bits(self) -> int:
        """Of an engine with one type and as much noise. Few of a pass's roundings are to fp8."""
        return min(BITS[self.dtype], BITS[self.kv_cache] + 2, BITS[self.linear] + 2)

    def __str__(self) -> str:
        parts = {"the KV cache": self.kv_cache, "linear layers": self.linear}
        others = [f"{part} in {dtype}" for part, dtype in parts.items() if dtype != self.dtype]
        return self.dtype + f" ({', '.join(others)})" * bool(others)


def print_error(values: NDArray[np.floating]) -> float:
    """The most that printing moved one of `values`, with a fixed count of decimals or of digits."""
    printed = [Decimal(repr(each)) for each in values[np.isfinite(values) & (values != 0)].tolist()]
    if not printed:
        return 0.0
    digits = max(len(each.as_tuple().digits) for each in printed)
    decimals = max(len(each.as_tuple().digits) - each.adjusted() - 1 for each in printed)
    last_place = max(-decimals, max(each.adjusted() for each in printed) + 1 - digits)
    return min(10.0**last_place / 2, COARSEST_PRINT)


def sum_error(score: float, ranks: tuple[int, ...], dtype: str) -> float:
    """A builder rounds once for each depth, and twice for each step from sibling to sibling."""
    if not math.isfinite(score):
        return 0.0
    half_gap = math.ldexp(ROUNDOFF[dtype], math.frexp(score)[1] - 1)
    return (len(ranks) + 2 * sum(ranks)) * half_gap + ROUNDOFF[dtype] * abs(score)
