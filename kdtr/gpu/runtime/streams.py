"""The CuPy stream that a `stream=` argument stands for."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdtr.errors import InputError
from kdtr.gpu.runtime.device import load_cupy


@dataclass(frozen=True)
class _Handle:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.lru_cache(maxsize=256)
def _from_handle(handle: int) -> Any:
    streams = load_cupy().cuda.Stream
    return streams.from_external(_Handle(handle)) if handle else streams.null


def _torch_stream(device: int) -> int:
    torch = sys.modules["torch"]
    # torch's own compiler uses this, since making a Stream object takes as long as a launch.
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return int(raw(device))
    return int(torch.cuda.current_stream(device).cuda_stream)


def resolve_stream(stream: object, device: int, prefer_torch: bool) -> Any:
    """None stands for the current stream of `device`: torch's with `prefer_torch`, else CuPy's."""
    cupy = load_cupy()
    if stream is None:
        if not prefer_torch:
            return cupy.cuda.get_current_stream(device)
        return _from_handle(_torch_stream(device))
    if isinstance(stream, int | np.integer) and not isinstance(stream, bool) and stream >= 0:
        return _from_handle(int(stream))
    if hasattr(stream, "cuda_stream") and hasattr(stream, "device_index"):
        handle, owner = stream.cuda_stream, stream.device_index
    elif hasattr(stream, "ptr") and hasattr(stream, "device_id"):
        handle, owner = stream.ptr, stream.device_id
    else:
        raise InputError(f"stream must be a CuPy or torch stream or a raw handle, not {stream!r}")
    if owner not in (device, -1):  # CuPy gives -1 for a stream that any device can use
        raise InputError(f"stream is on device {owner}, but the arrays are on device {device}")
    return _from_handle(handle)
