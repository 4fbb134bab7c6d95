"""Kernel sources, their compilation and their launches."""

import ctypes
import functools
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from kdtr.gpu import runtime
from kdtr.gpu.early_launch import launch_early
from kdtr.gpu.runtime import load_cupy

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


def _addresses(values: list[Any]) -> Any:
    return (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))


def _sizes(launch: Launch) -> tuple[int, ...]:
    return (*(*launch.grid, 1, 1)[:3], launch.threads, 1, 1, launch.kernel.shared_bytes)


def launch_all(launches: Iterable[Launch], device: int, stream: Any) -> None:
    with load_cupy().cuda.Device(device), stream:
        for launch in launches:
            kernel, grid, threads, arguments = launch
            if 0 in grid:
                continue
            function = _compiled(kernel, device)
            if kernel.starts_early:
                values = list(map(np.asarray, arguments))
                if launch_early(function.kernel.ptr, _sizes(launch), stream, _addresses(values)):
                    continue
            function(grid, (threads,), arguments, shared_mem=kernel.shared_bytes)


class BoundLaunches:
    """Launches to repeat. RawKernel converts every argument on every call, which takes longer than
    the launch itself, so these are converted once and handed straight to the driver.

    An argument that is a numpy array is not copied: the next run sees a change to it.
    """

    def __init__(self, launches: Iterable[Launch], device: int) -> None:
        self._device = device
        self._launches = [launch for launch in launches if 0 not in launch.grid]
        self._values = [list(map(np.asarray, launch.arguments)) for launch in self._launches]
        with load_cupy().cuda.Device(device):
            self._calls = list(map(self._call, self._launches, self._values))

    def _call(self, launch: Launch, values: list[Any]) -> tuple[tuple[Any, ...], Any]:
        function = ctypes.c_void_p(_compiled(launch.kernel, self._device).kernel.ptr)
        return (function, *_sizes(launch)), _addresses(values)

    def run(self, stream: Any) -> None:
        launch, handle = runtime.driver().cuLaunchKernel, ctypes.c_void_p(stream.ptr)
        for i, (configuration, addresses) in enumerate(self._calls):
            if launch(*configuration, handle, addresses, None):
                # This thread has no context yet, or another device's. CuPy sees to both, or else
                # names the error.
                launch_all(self._launches[i:], self._device, stream)
                return
