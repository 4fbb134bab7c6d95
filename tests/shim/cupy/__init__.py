"""A stand-in for the little of CuPy that kdtr uses, which runs kernels through `cuda_host.h`.

"Device" arrays are numpy arrays, so the process needs the address sanitizer preloaded.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HEADER = Path(__file__).parent.parent / "cuda_host.h"
FLAGS = [
    *("-O1", "-g", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    *("-ffp-contract=off", "-fcf-protection=none"),
]
ENTRY = """
extern "C" bool launch(const unsigned* shape, char** arguments, const size_t* sizes) {{
  return host::launch({name}, shape, arguments, sizes);
}}
"""


class ndarray(np.ndarray):
    device = SimpleNamespace(id=0)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)


def asarray(array):
    return np.array(array, order="C").view(ndarray)


def empty(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0x7F
    return array.view(ndarray)


class Device(contextlib.nullcontext):
    compute_capability = "80"


class Stream(contextlib.nullcontext):
    def is_capturing(self):
        return False


cuda = SimpleNamespace(
    Device=Device, get_current_stream=Stream, using_allocator=contextlib.nullcontext
)


class RawKernel:
    def __init__(self, code, name, options):
        code = HEADER.read_text().replace("#pragma once", "") + code + ENTRY.format(name=name)
        digest = hashlib.sha256(repr((code, options)).encode()).hexdigest()
        library = Path(os.environ["KDTR_SHIM_BUILD"]) / f"{name}-{digest[:16]}.so"
        if not library.exists():
            partial = library.with_suffix(f".{os.getpid()}")
            command = ["g++", *FLAGS, *options, "-x", "c++", "-", "-o", partial]
            environment = {**os.environ, "LD_PRELOAD": ""}
            subprocess.run(command, input=code, text=True, check=True, env=environment)
            partial.rename(library)
        self._launch = ctypes.CDLL(str(library)).launch
        self._launch.restype = ctypes.c_bool

    def __call__(self, grid, block, arguments):
        shape = (ctypes.c_uint * 4)(*(*grid, 1, 1)[:3], *block)
        values = [np.array(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        sizes = (ctypes.c_size_t * 64)(*(value.nbytes for value in values))
        assert self._launch(shape, pointers, sizes), "the arguments don't fit the kernel"
