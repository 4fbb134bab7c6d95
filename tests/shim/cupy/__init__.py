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

from kdtr.gpu.runtime import device as runtime

HEADER = Path(__file__).parent.parent / "cuda_host.h"
PTX, HOPPER_PTX = map(HEADER.with_name, ("ptx_host.h", "hopper_ptx_host.h"))
HOPPER = os.environ.get("KDTR_SHIM_HOPPER") == "1"
SHARED_BYTES = (228 if HOPPER else 100) << 10
FLAGS = [
    *("-O1", "-g", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    *(
        "-ffp-contract=off",
        "-fcf-protection=none",
        "-DFLUSH_SUBNORMALS",
    ),
    *(f'-DHOST_PTX="{PTX}"', f'-DHOST_HOPPER_PTX="{HOPPER_PTX}"'),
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
    """A card with few multiprocessors, which is enough to split work. It is a Hopper if asked,
    and otherwise has as little shared memory as sm_120."""

    id = 0
    compute_capability = "90" if HOPPER else "80"

    def synchronize(self):
        """Every launch has finished by the time that it returns."""

    @property
    def attributes(self):
        return {"MultiProcessorCount": 7, "MaxSharedMemoryPerMultiprocessor": SHARED_BYTES}


class Stream(contextlib.nullcontext):
    ptr = 0

    def is_capturing(self):
        return False


cuda = SimpleNamespace(
    runtime=SimpleNamespace(getDeviceCount=lambda: 1, driverGetVersion=lambda: 13000),
    Device=Device,
    get_current_stream=Stream,
    using_allocator=contextlib.nullcontext,
)


class RawKernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, code, name, options):
        options = [option for option in options if not option.startswith("-arch")]
        code = HEADER.read_text().replace("#pragma once", "") + code + ENTRY.format(name=name)
        digest = hashlib.sha256(
            repr((code, options, PTX.read_text(), HOPPER_PTX.read_text())).encode()
        ).hexdigest()
        library = Path(os.environ["KDTR_SHIM_BUILD"]) / f"{name}-{digest[:16]}.so"
        if not library.exists():
            partial = library.with_suffix(f".{os.getpid()}")
            command = ["g++", *FLAGS, *options, "-x", "c++", "-", "-o", partial]
            environment = {**os.environ, "LD_PRELOAD": ""}
            subprocess.run(command, input=code, text=True, check=True, env=environment)
            partial.rename(library)
        self._launch = ctypes.CDLL(str(library)).launch
        self._launch.restype = ctypes.c_bool
        self.kernel = SimpleNamespace(ptr=ctypes.cast(self._launch, ctypes.c_void_p).value)

    def __call__(self, grid, block, arguments, shared_mem=0):
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= SHARED_BYTES - 1024
        shape = (ctypes.c_uint * 5)(*(*grid, 1, 1)[:3], *block, shared_mem)
        values = [np.array(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        sizes = (ctypes.c_size_t * 64)(*(value.nbytes for value in values))
        assert self._launch(shape, pointers, sizes), "the arguments don't fit the kernel"


def _launch_kernel(configuration, function, addresses, _extra):
    x, y, z, threads, _, _, shared = configuration.contents.sizes
    launch = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 3)(function.value)
    return not launch((ctypes.c_uint * 5)(x, y, z, threads, shared), addresses, None)


def _encode_map(to, _type, _rank, pointer, sizes, strides, box, *_options):
    assert all(sizes), "the driver refuses an empty axis"
    assert not any(each % 16 for each in (pointer.value, *strides)), "and misaligned rows"
    (ctypes.c_uint64 * 5).from_address(to.value)[:] = pointer.value, *strides, box[2]
    return 0


runtime.driver = lambda: SimpleNamespace(
    cuLaunchKernelEx=_launch_kernel, cuTensorMapEncodeTiled=_encode_map
)
