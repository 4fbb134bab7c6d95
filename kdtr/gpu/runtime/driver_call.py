"""A launch that goes straight to the driver.

Unlike RawKernel's, it converts its arguments once, and can start while the previous kernel ends.
"""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from kdtr.gpu.runtime import device as runtime

PROGRAMMATIC_STREAM_SERIALIZATION = 6
LEAST_DRIVER = 12030  # older ones cannot capture an early start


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
def can_start_early(device: int) -> bool:
    """Later cards have the feature too, but it has only been tried on Hopper."""
    version = runtime.load_cupy().cuda.runtime.driverGetVersion()
    return runtime.card(device).capability == 90 and version >= LEAST_DRIVER


class DriverCall:
    """`sizes` holds the grid's three, the block's three and the shared bytes.

    An argument that is a numpy array is not copied: the next run sees a change to it.
    """

    def __init__(
        self, function: int, sizes: tuple[int, ...], arguments: Iterable[Any], early: bool
    ) -> None:
        self._function = ctypes.c_void_p(function)
        self._configuration = _Configuration(sizes, None, _EARLY, early)
        self._pointer = ctypes.pointer(self._configuration)
        self._values = list(map(np.asarray, arguments))
        addresses = [value.ctypes.data for value in self._values]
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)

    def run(self, stream: Any) -> bool:
        """False if the driver refused, as when this thread has no context yet or another device's.

        RawKernel sees to both, or else names the error.
        """
        self._configuration.stream = stream.ptr
        launch = runtime.driver().cuLaunchKernelEx
        return not launch(self._pointer, self._function, self._addresses, None)
