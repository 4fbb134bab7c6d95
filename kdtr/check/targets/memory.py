"""The kinds of array that a Python port may ask for."""

import mmap
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.check.targets.base import TargetError
from kdtr.check.targets.views import FAR_BYTES
from kdtr.spec.op import FP8_TYPES

# Linux's MAP_NORESERVE, which lets a mapping be larger than the machine's memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def _host_zeros(size: int) -> NDArray[np.uint8]:
    """They cost memory only where touched, while one touch fills a huge page of numpy's own."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)


def _reusing(zeros: Callable[[int], Any]) -> Callable[[int], Any]:
    """Keeps the far block. A GPU's memory pool would split a freed one, and then take another."""
    far = cache(partial(zeros, FAR_BYTES))
    return lambda size: far() if size == FAR_BYTES else zeros(size)


@dataclass(frozen=True)
class Memory:
    """How a block of bytes gets to a port and back."""

    upload: Callable[[NDArray[np.uint8]], Any]  # on the host, it shares the block's memory
    download: Callable[[Any], NDArray[np.uint8]]
    dtype: Callable[[np.dtype[Any]], Any] = lambda dtype: dtype
    wait: Callable[[], object] = lambda: None  # for every stream, since a port may use its own
    on_device: bool = False
    movable: Callable[[np.dtype[Any]], Any] | None = None  # `dtype`, where only the bytes count
    zeros: Callable[[int], Any] = _host_zeros
    adopt: Callable[[Any], Any] = lambda array: array  # from a CuPy array, in the same memory


NUMPY = Memory(np.asarray, np.asarray)


def memory_for(kind: object) -> Memory:
    if not isinstance(kind, str) or kind not in _KINDS:
        raise TargetError(f"KDTR_ARRAYS is {kind!r}, but should be one of {', '.join(_KINDS)}")
    try:
        return _KINDS[kind]()
    except (ImportError, RuntimeError) as error:
        raise TargetError(f"KDTR_ARRAYS asks for {kind} arrays: {error}") from None


def _cupy() -> Memory:
    import cupy

    cupy.cuda.runtime.getDeviceCount()  # raises if there is no GPU
    return Memory(
        cupy.asarray,
        lambda block: block.get(),
        # CuPy can hold and view fp8, but not index or assign it.
        movable=lambda dtype: np.dtype(np.uint8) if dtype in FP8_TYPES else dtype,
        wait=lambda: cupy.cuda.Device().synchronize(),
        on_device=True,
        zeros=_reusing(lambda size: cupy.zeros(size, np.uint8)),
    )


def _torch(device: str) -> Memory:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU; for tensors on the host, ask for torch-cpu")
    return Memory(
        lambda block: torch.from_numpy(block).to(device),
        lambda block: block.cpu().numpy(),
        # torch can hardly compute with uint32, so packed masks come as the same bits in int32.
        lambda dtype: getattr(torch, "int32" if dtype == np.uint32 else dtype.name),
        torch.cuda.synchronize if device == "cuda" else lambda: None,
        on_device=device == "cuda",
        zeros=_reusing(partial(torch.zeros, dtype=torch.uint8, device=device))
        if device == "cuda"
        else lambda size: torch.from_numpy(_host_zeros(size)),
        adopt=torch.from_dlpack,
    )


_KINDS: dict[str, Callable[[], Memory]] = {
    "numpy": lambda: NUMPY,
    "cupy": _cupy,
    "torch": partial(_torch, "cuda"),
    "torch-cpu": partial(_torch, "cpu"),
}
