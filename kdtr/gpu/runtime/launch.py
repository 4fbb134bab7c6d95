"""Launches go straight to the driver.

RawKernel's own call converts every argument each time, which takes longer than the launch, and it
cannot ask for programmatic dependent launch (PDL).
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kdtr.gpu.runtime.device import (
    checked,
    device_properties,
    driver,
    load_cupy,
    pop_device,
    push_device,
)
from kdtr.gpu.runtime.kernel import Kernel, loaded

Struct = NDArray[np.void]

LEAST_PDL_DRIVER = 12030  # older ones cannot capture PDL in a graph


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    # From `Plan.launch`. A struct is not copied, so the next launch sees a change to it.
    arguments: tuple[Any, ...]


def c_struct(name: str, members: Mapping[str, DTypeLike], size: int = 0) -> np.dtype[np.void]:
    """The layout of the kernels' `struct name`. A test compares every offset with the compiler's.

    Members of one type share a key, as in "rows spans". `size` is for a struct that `alignas` pads.
    """
    types = {member: dtype for names, dtype in members.items() for member in names.split()}
    layout: Any = {"names": list(types), "formats": list(types.values())}
    layout |= {"itemsize": size} if size else {}
    dtype: np.dtype[np.void] = np.dtype(layout, align=True, metadata={"struct": name})
    return dtype


def filled(struct: np.dtype[np.void], **members: Any) -> Struct:
    """One `c_struct`, from a value for each of its members."""
    array = np.zeros(1, struct)
    for name in struct.names or ():
        array[name] = members[name]
    return array


@functools.cache
def _supports_pdl(device: int) -> bool:
    version = load_cupy().cuda.runtime.driverGetVersion()
    return device_properties(device).has_tma and version >= LEAST_PDL_DRIVER


@functools.lru_cache(maxsize=4096)
def _config(grid: tuple[int, ...], threads: int, shared_bytes: int, pdl: bool, stream: int) -> Any:
    config = driver().CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    if pdl:
        attribute, ids = driver().CUlaunchAttribute(), driver().CUlaunchAttributeID
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class BoundLaunch:
    """A launch whose kernel is loaded and whose arguments are laid out, so that it can repeat."""

    def __init__(self, launch: Launch, device: int) -> None:
        kernel = launch.kernel
        self.function = loaded(kernel, device)
        pdl = kernel.pdl and _supports_pdl(device)
        self.shape = launch.grid, launch.threads, kernel.shared_bytes, pdl
        self._values = [np.asarray(argument) for argument in launch.arguments]
        self._addresses = np.array([value.ctypes.data for value in self._values], np.uint64)
        self.parameters = self._addresses.ctypes.data


def bind(launches: Iterable[Launch], device: int) -> list[BoundLaunch]:
    return [BoundLaunch(launch, device) for launch in launches if 0 not in launch.grid]


def launch_all(launches: Iterable[BoundLaunch], device: int, stream: Any) -> None:
    launch, handle = driver().cuLaunchKernelEx, stream.ptr
    push_device(device)  # `using` takes as long as a launch
    try:
        for each in launches:
            checked(launch(_config(*each.shape, handle), each.function, each.parameters, 0))
    finally:
        pop_device()
