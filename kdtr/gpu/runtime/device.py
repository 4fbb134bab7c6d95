"""CuPy, the CUDA driver, and the current device."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kdtr.errors import GpuUnavailableError


@functools.cache
def load_cupy() -> Any:
    """The `cupy` module, once it is known to have a GPU to run on."""
    try:
        import cupy

        driver()
    except ImportError as error:
        raise GpuUnavailableError(
            "the GPU kernels need CuPy and cuda-bindings: "
            f"install kdtr with the extra cuda12 or cuda13 ({error})"
        ) from error
    try:
        capability = int(cupy.cuda.Device().compute_capability)
    except RuntimeError as error:
        raise GpuUnavailableError(f"CuPy finds no usable GPU: {error}") from error
    if capability < 80:
        raise GpuUnavailableError(f"the kernels need sm_80 or later; this GPU is sm_{capability}")
    return cupy


@functools.cache
def driver() -> Any:
    """For what CuPy does not wrap: launch attributes, TMA descriptors and capture modes."""
    from cuda.bindings import driver

    return driver


def checked(answer: tuple[Any, ...]) -> Any:
    """The first value that a `cuda.bindings` call returned after its status, which must be 0."""
    if answer[0]:
        raise RuntimeError(f"a CUDA call failed with {answer[0].name}")
    return answer[1] if len(answer) > 1 else None


def is_torch_type(given: type, kind: str) -> bool:
    """Whether `given` is `torch.<kind>` or a subclass, found out without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(given, getattr(torch, kind))


def is_torch(value: object, kind: str) -> bool:
    return is_torch_type(type(value), kind)


@functools.cache
def _primary_context(device: int) -> Any:
    checked(driver().cuInit(0))
    return checked(driver().cuDevicePrimaryCtxRetain(checked(driver().cuDeviceGet(device))))


def push_device(device: int) -> None:
    """Make `device` current until `pop_device`.

    The runtime's `setDevice` won't do. It cannot go back to a thread's having no device, and going
    back to device 0 instead would make a context there.
    """
    checked(driver().cuCtxPushCurrent(_primary_context(device)))


def pop_device() -> None:
    checked(driver().cuCtxPopCurrent())


@contextmanager
def using(device: int, stream: Any = None) -> Iterator[None]:
    """Make `device` and `stream` current, and afterwards restore those that were.

    CuPy's own `with` blocks go back to the enclosing block's, which would cancel a caller's
    `stream.use()` or `torch.cuda.set_device()`.
    """
    previous = load_cupy().cuda.get_current_stream(device)
    push_device(device)
    try:
        (stream or previous).use()
        yield
    finally:
        previous.use()
        pop_device()


def is_capturing(stream: Any, device: int) -> bool:
    push_device(device)  # or the runtime would give a new thread a context on device 0
    try:
        return bool(stream.is_capturing())
    finally:
        pop_device()


class DeviceProperties(NamedTuple):
    capability: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int  # of one SM
    compiler: tuple[int, int] = (13, 0)  # NVRTC's version

    @property
    def has_float8_mma(self) -> bool:
        return self.capability >= 89 and self.compiler >= (12, 4)

    @property
    def has_tma(self) -> bool:
        """Those cards also have PDL, and `setmaxnreg` under their own target, such as sm_90a."""
        return self.capability >= 90


@functools.cache
def device_properties(device: int) -> DeviceProperties:
    from cuda.bindings import nvrtc

    handle = load_cupy().cuda.Device(device)
    attributes = handle.attributes
    capability = int(handle.compute_capability)
    if capability not in checked(nvrtc.nvrtcGetSupportedArchs()):
        capability = min(capability, 89)  # CuPy compiles for an older card; the driver translates
    return DeviceProperties(
        capability,
        attributes["MultiProcessorCount"],
        attributes["MaxSharedMemoryPerMultiprocessor"],
        nvrtc.nvrtcVersion()[1:],
    )
