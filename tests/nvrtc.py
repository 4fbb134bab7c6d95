"""Compiles a kernel without a GPU, with the options that it gets on one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from build_cache import cached, installed_apart
from cuda.pathfinder import load_nvidia_dynamic_lib

from kdtr.gpu.runtime.kernel import CUPY_OPTIONS

OLDEST = "12.0.76"  # that the extra cuda12 allows


@cache
def installed():
    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


@cache
def oldest():
    installed()  # once another NVRTC is loaded, the search would find that one
    folder = installed_apart("--no-deps", f"nvidia-cuda-nvrtc-cu12=={OLDEST}")
    builtins, library = sorted(folder.rglob("libnvrtc*.so.*"))
    ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(library))


def version(library):
    major, minor = ctypes.c_int(), ctypes.c_int()
    assert not library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def real_options(kernel, capability):
    """Ours, and for a kernel that CuPy compiles, those that it adds. A GPU test compares them."""
    cupys = f"-arch=sm_{capability}", *CUPY_OPTIONS
    return (*kernel.options(), *(() if kernel.architecture else cupys))


def compile_source(library, source, options):
    """The cubin. Any warning fails."""

    def fetch(program, what):
        size = ctypes.c_size_t()
        assert not getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        assert not getattr(library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    def make(path):
        program = ctypes.c_void_p()
        arguments = ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
        assert not library.nvrtcCreateProgram(*arguments)
        encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        with ThreadPoolExecutor(1) as thread:  # NVRTC 12.0 changes its thread's locale
            status = thread.submit(
                library.nvrtcCompileProgram, program, len(options), encoded
            ).result()
        log = fetch(program, "ProgramLog").decode().strip("\0\n ")
        assert (status, log) == (0, ""), log
        path.write_bytes(fetch(program, "CUBIN"))
        library.nvrtcDestroyProgram(ctypes.byref(program))

    key = version(library), Path(library._name).stat().st_size, source, options
    return cached("cubin", key, make).read_bytes()
