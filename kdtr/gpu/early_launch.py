"""Programmatic dependent launch, which CuPy does not wrap.

On sm_90 and later, it lets a kernel's blocks start while the stream's previous kernel ends.
"""

import ctypes
import functools
from typing import Any

from kdtr.gpu import runtime

PROGRAMMATIC_STREAM_SERIALIZATION = 6
LEAST_DRIVER = 12030  # earlier ones cannot capture such a launch


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_int * 16))


class _Configuration(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_EARLY = ctypes.pointer(_Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


@functools.cache
def _driver_can() -> bool:
    return bool(runtime.load_cupy().cuda.runtime.driverGetVersion() >= LEAST_DRIVER)


def launch_early(function: int, sizes: tuple[int, ...], stream: Any, addresses: Any) -> bool:
    """Whether the driver took it. `sizes` holds the grid's, the block's and the shared bytes."""
    if not _driver_can():
        return False
    configuration = ctypes.pointer(_Configuration(sizes, stream.ptr, _EARLY, 1))
    launch = runtime.driver().cuLaunchKernelEx
    return not launch(configuration, ctypes.c_void_p(function), addresses, None)
