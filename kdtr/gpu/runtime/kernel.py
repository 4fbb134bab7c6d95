"""Kernel sources, their compilation and their launches."""

import functools
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any, NamedTuple

from kdtr.gpu.runtime.device import load_cupy
from kdtr.gpu.runtime.driver_call import DriverCall, can_start_early

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def _with_includes(filename: str, seen: set[str]) -> str:
    if filename in seen:
        return ""
    seen.add(filename)
    text = resources.files("kdtr.gpu").joinpath(filename).read_text(encoding="utf-8")
    text = text.replace("#pragma once\n", "")
    return _INCLUDE.sub(lambda match: _with_includes(match[1], seen), text)


class Kernel(NamedTuple):
    """The function in `<path>.cu`, compiled with these preprocessor definitions."""

    path: str
    defines: tuple[tuple[str, int | str], ...] = ()
    shared_bytes: int = 0  # dynamic shared memory
    architecture: str = ""  # if it needs more than CuPy asks for by itself
    starts_early: bool = False  # see `wait_for_earlier_kernels` in ptx.cuh

    @property
    def name(self) -> str:
        return self.path.replace("/", "_")

    def source(self) -> str:
        """One self-contained text, since CuPy's disk cache does not notice a changed header."""
        return _with_includes(f"{self.path}.cu", set())

    def options(self) -> tuple[str, ...]:
        architecture = [f"-arch={self.architecture}"] if self.architecture else []
        return ("-std=c++17", *architecture, *(f"-D{name}={value}" for name, value in self.defines))


@functools.cache
def _compiled(kernel: Kernel, device: int) -> Any:
    function = load_cupy().RawKernel(kernel.source(), kernel.name, options=kernel.options())
    if kernel.shared_bytes:  # more than 48 KB must be asked for, on each device
        function.max_dynamic_shared_size_bytes = kernel.shared_bytes
    return function


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[Any, ...]  # numpy scalars, because RawKernel widens Python's to 64 bits


def _driver_call(launch: Launch, device: int) -> DriverCall:
    kernel, grid, threads, arguments = launch
    sizes = (*(*grid, 1, 1)[:3], threads, 1, 1, kernel.shared_bytes)
    early = kernel.starts_early and can_start_early(device)
    return DriverCall(_compiled(kernel, device).kernel.ptr, sizes, arguments, early)


def launch_all(launches: Iterable[Launch], device: int, stream: Any) -> None:
    with load_cupy().cuda.Device(device), stream:
        for launch in launches:
            kernel, grid, threads, arguments = launch
            early = kernel.starts_early and can_start_early(device)
            if 0 in grid or (early and _driver_call(launch, device).run(stream)):
                continue
            _compiled(kernel, device)(grid, (threads,), arguments, shared_mem=kernel.shared_bytes)


class BoundLaunches:
    """Launches to repeat. RawKernel converts every argument on every call, which takes longer than
    the launch itself, so these are converted once."""

    def __init__(self, launches: Iterable[Launch], device: int) -> None:
        self._device = device
        self._launches = [launch for launch in launches if 0 not in launch.grid]
        with load_cupy().cuda.Device(device):
            self._calls = [_driver_call(launch, device) for launch in self._launches]

    def run(self, stream: Any) -> None:
        for i, call in enumerate(self._calls):
            if not call.run(stream):
                launch_all(self._launches[i:], self._device, stream)
                return
