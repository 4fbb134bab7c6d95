"""Kernel sources, and their compilation."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from kdtr.files import atomic_write
from kdtr.gpu.runtime.device import checked, driver, load_cupy, using

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)

CUPY_OPTIONS = "-ftz=true", "--device-as-default-execution-space"

_raw_kernels: list[Any] = []  # CuPy unloads a kernel along with its RawKernel


def _with_includes(filename: str, seen: set[str]) -> str:
    if filename in seen:
        return ""
    seen.add(filename)
    text = resources.files("kdtr.gpu").joinpath(filename).read_text(encoding="utf-8")
    text = text.replace("#pragma once\n", "")
    return _INCLUDE.sub(lambda match: _with_includes(match[1], seen), text)


@functools.cache
def _source(path: str) -> str:
    return _with_includes(f"{path}.cu", set())


@functools.cache
def _parameters(path: str) -> dict[str, str]:
    declared = _source(path).partition(f" {path.replace('/', '_')}(")[2].partition(") {")[0]
    declared = re.sub(r"INTS\((\w+)\)", r"Ints* \1", declared).replace("__restrict__", "")
    words = (each.split() for each in declared.split(","))
    return {name: c_type for *_, c_type, name in words}


class Kernel(NamedTuple):
    """The function in `<path>.cu`, compiled with these preprocessor definitions."""

    path: str
    defines: tuple[tuple[str, int | str], ...] = ()
    shared_bytes: int = 0  # dynamic shared memory
    architecture: str = ""  # such as sm_90a, for instructions that the GPU's plain target lacks
    pdl: bool = False  # it calls `pdl_wait`, so it may use programmatic dependent launch

    @property
    def name(self) -> str:
        return self.path.replace("/", "_")

    @property
    def parameters(self) -> dict[str, str]:
        """Each one's name and C type, in order, as the source declares them."""
        return _parameters(self.path)

    def with_int64(self, arguments: Iterable[str]) -> "Kernel":
        """The variant that reads these arguments as int64."""
        flags = ((f"INT64_{n}", 1) for n in sorted(arguments) if f"INTS({n})" in self.source())
        return self._replace(defines=(*self.defines, *flags))

    def source(self) -> str:
        """One self-contained text, since CuPy's disk cache does not notice a changed header."""
        return _source(self.path)

    def options(self) -> tuple[str, ...]:
        """Where CuPy is the one to compile, it adds its own `-arch` and `CUPY_OPTIONS`."""
        own = (f"-arch={self.architecture}", *CUPY_OPTIONS) if self.architecture else ()
        return ("-std=c++17", *own, *(f"-D{name}={value}" for name, value in self.defines))


def _nvrtc_cubin(kernel: Kernel) -> bytes:
    """CuPy always passes an `-arch` of its own, and NVRTC before 12.9 refuses a second one."""
    from cuda.bindings import nvrtc

    program = checked(nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel.cu", 0, [], []))
    try:
        options = [option.encode() for option in kernel.options()]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC cannot compile {kernel.path}.cu: {log.decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin)


def _compile_with_nvrtc(kernel: Kernel) -> Any:
    """The cubin is kept beside those of CuPy."""
    from cuda.bindings import nvrtc

    key = repr((nvrtc.nvrtcVersion(), kernel.options(), kernel.source())).encode()
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    path = folder / f"kdtr-{hashlib.sha256(key).hexdigest()}.cubin"
    try:
        cubin = path.read_bytes()
    except OSError:
        cubin = _nvrtc_cubin(kernel)
        with suppress(OSError):  # without a writable cache, each process compiles for itself
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(cubin)
    module = checked(driver().cuModuleLoadData(cubin))
    return checked(driver().cuModuleGetFunction(module, kernel.name.encode()))


def _compile_with_cupy(kernel: Kernel) -> Any:
    _raw_kernels.append(
        raw := load_cupy().RawKernel(kernel.source(), kernel.name, kernel.options())
    )
    return driver().CUfunction(raw.kernel.ptr)


def _load(kernel: Kernel, device: int) -> Any:
    with using(device):
        function = (_compile_with_nvrtc if kernel.architecture else _compile_with_cupy)(kernel)
        if kernel.shared_bytes:  # more than 48 KB must be asked for
            limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver().cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return function


@functools.cache
def loaded(kernel: Kernel, device: int) -> Any:
    """The kernel's `CUfunction` on `device`, compiled on first use.

    A thread of its own compiles it, since NVRTC 12.0 to 12.4 set their thread's locale to ASCII.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_load, kernel, device).result()
