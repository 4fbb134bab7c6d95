"""Outputs and workspaces, also while a CUDA graph is being captured."""

from typing import Any

from kdtr.gpu.runtime.device import checked, driver, load_cupy, using

# A graph keeps raw pointers, and nothing tells us when it is destroyed.
_allocated_under_capture: list[Any] = []
_captured_scratch: dict[tuple[int, int], Any] = {}  # by capture and stream


def allocate(shape: tuple[int, ...], dtype: str, device: int, stream: Any) -> Any:
    """An uninitialised array from `stream`'s own pool. Made under capture, it is never freed."""
    cupy = load_cupy()
    with using(device, stream):
        if not stream.is_capturing():
            return cupy.empty(shape, dtype)
        # torch's default capture mode forbids cudaMalloc, so this thread leaves it for a moment.
        exchange = driver().cuThreadExchangeStreamCaptureMode
        mode = checked(exchange(driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            _allocated_under_capture.append(array := cupy.empty(shape, dtype))
        finally:
            exchange(mode)
        return array


def scratch(size: int, device: int, stream: Any) -> Any:
    """`size` bytes for one call's launches on `stream`.

    A graph's memory is never freed, so the calls that one capture puts on one stream, which run one
    after another, share theirs.
    """
    with using(device):
        if not stream.is_capturing():
            return allocate((size,), "uint8", device, stream)
        status, _, capture, *_ = driver().cuStreamGetCaptureInfo(stream.ptr)
    checked((status,))
    key = int(capture), stream.ptr
    if key not in _captured_scratch or _captured_scratch[key].size < size:
        _captured_scratch[key] = allocate((size,), "uint8", device, stream)
    return _captured_scratch[key]
