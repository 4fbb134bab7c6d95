"""Outputs and workspaces, also while a CUDA graph is being captured."""

import threading
from typing import Any
from weakref import WeakValueDictionary

from kdtr.gpu.runtime.device import checked, driver, load_cupy, using

# A graph keeps raw pointers, and nothing tells us when it is destroyed.
_allocated_under_capture: list[Any] = []
# By device, stream, and the capture or else the thread.
_scratch: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()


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

    The calls that one thread or one capture puts on a stream run one after another, so they share
    theirs. It lasts as long as a cached call holds it, or for good if a graph may.
    """
    owner: object = threading.current_thread()
    with using(device):
        if stream.is_capturing():
            status, _, capture, *_ = driver().cuStreamGetCaptureInfo(stream.ptr)
            checked((status,))
            owner = int(capture)
        elif size:  # cached calls hold on to outgrown arrays, so they must be few
            size = 1 << (size - 1).bit_length()
    array = _scratch.get(key := (device, stream.ptr, owner))
    if array is None or array.size < size:
        array = _scratch[key] = allocate((size,), "uint8", device, stream)
    return array
