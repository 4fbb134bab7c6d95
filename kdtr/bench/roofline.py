"""The least time that a workload can take, from this GPU's measured peak rates."""

from contextlib import suppress
from functools import cache

from kdtr.bench.timing import replay_microseconds
from kdtr.bench.workload import Workload
from kdtr.gpu.runtime.device import load_cupy


@cache
def peak_bytes() -> float:
    """In a microsecond of a large copy."""
    cupy = load_cupy()
    source, target = cupy.arange(1 << 29, dtype="int32").reshape(2, -1)
    return float(2 * source.nbytes / replay_microseconds(lambda: cupy.copyto(target, source)))


@cache
def peak_operations() -> float | None:
    """In a microsecond of a large bfloat16 GEMM, which takes a CUDA build of torch."""
    with suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            size = 8192
            left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
            return 2 * size**3 / replay_microseconds(lambda: left @ right)
    return None


def roofline_microseconds(workload: Workload) -> float | None:
    """None for a workload that latency bounds, or whose arithmetic cannot be rated."""
    if not workload.bytes_moved:
        return None
    moving = workload.bytes_moved / peak_bytes()
    if not workload.operations:
        return moving
    rate = peak_operations()
    return rate and max(moving, workload.operations / rate)
