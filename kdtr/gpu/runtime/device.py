"""CuPy itself, streams and memory."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kdtr.errors import GpuUnavailableError, InputError

_CAPTURE_MODE_RELAXED = 2

# A graph keeps raw pointers, and nothing tells us when it is destroyed.
_allocated_under_capture: list[Any] = []
_captured_scratch: dict[tuple[int, int], Any] = {}  # by capture and stream


@functools.cache
def load_cupy() -> Any:
    """The `cupy` module, once it is known to have a GPU to run on."""
    try:
        import cupy
    except ImportError as error:
        raise GpuUnavailableError(
            f"the GPU kernels need CuPy: install kdtr with the extra cuda12 or cuda13 ({error})"
        ) from error
    try:
        capability = int(cupy.cuda.Device().compute_capability)
    except RuntimeError as error:
        raise GpuUnavailableError(f"CuPy finds no usable GPU: {error}") from error
    if capability < 80:
        raise GpuUnavailableError(f"the kernels need sm_80 or later; this GPU is sm_{capability}")
    return cupy


def is_torch(value: object, kind: str) -> bool:
    """Whether `value` is a `torch.<kind>`, found out without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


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
    """The CuPy stream that a `stream=` argument stands for on `device`."""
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


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor


@functools.cache
def card(device: int) -> Card:
    handle = load_cupy().cuda.Device(device)
    attributes = handle.attributes
    return Card(
        int(handle.compute_capability),
        attributes["MultiProcessorCount"],
        attributes["MaxSharedMemoryPerMultiprocessor"],
    )


@functools.cache
def driver() -> ctypes.CDLL:
    """For the few calls that CuPy does not wrap, or wraps too slowly."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@contextmanager
def _relaxed_capture() -> Iterator[None]:
    """Let this thread call cudaMalloc, which torch's default capture mode forbids."""
    exchange = driver().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def allocate(shape: tuple[int, ...], dtype: str, device: int, stream: Any) -> Any:
    """An uninitialised array from `stream`'s own pool. Made under capture, it is never freed."""
    cupy = load_cupy()
    with cupy.cuda.Device(device), stream:
        if not stream.is_capturing():
            return cupy.empty(shape, dtype)
        with _relaxed_capture():
            _allocated_under_capture.append(array := cupy.empty(shape, dtype))
        return array


def scratch(size: int, device: int, stream: Any) -> Any:
    """`size` bytes for one call's launches on `stream`.

    A graph's memory is never freed, so the calls that one capture puts on one stream, which run one
    after another, share theirs.
    """
    with load_cupy().cuda.Device(device):
        if not stream.is_capturing():
            return allocate((size,), "uint8", device, stream)
        status, capture = ctypes.c_int(), ctypes.c_uint64()
        error = driver().cuStreamGetCaptureInfo_v2(
            ctypes.c_void_p(stream.ptr), ctypes.byref(status), ctypes.byref(capture), *[None] * 3
        )
    key = capture.value, stream.ptr
    if error or key not in _captured_scratch or _captured_scratch[key].size < size:
        _captured_scratch[key] = allocate((size,), "uint8", device, stream)
    return _captured_scratch[key]
