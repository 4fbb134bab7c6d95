"""A stand-in for the little of CuPy that kdtr uses, which runs kernels through `cuda_host.h`.

"Device" arrays are numpy arrays, so the process needs the address sanitizer preloaded.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver, nvrtc

from kdtr.gpu.runtime import kernel, launch

HEADER = Path(__file__).parent.parent / "cuda_host.h"
PTX, ASYNC_PTX = map(HEADER.with_name, ("ptx_host.h", "async_ptx_host.h"))
HOPPER = os.environ.get("KDTR_SHIM_HOPPER") == "1"
SHARED_BYTES = (228 if HOPPER else 100) << 10
FLAGS = [
    *("-O1", "-g1", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    *(
        "-ffp-contract=off",
        "-fcf-protection=none",
        "-DFLUSH_SUBNORMALS",
    ),
    *(f'-DHOST_PTX="{PTX}"', f'-DHOST_ASYNC_PTX="{ASYNC_PTX}"'),
]
ENTRY = """
extern "C" bool launch(const unsigned* shape, char** arguments, const size_t* sizes) {{
  return host::launch({name}, shape, arguments, sizes);
}}
"""


class ndarray(np.ndarray):
    device = SimpleNamespace(id=0)
    __cuda_array_interface__ = None

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data, device_id=0)

    def get(self):
        return np.array(self)


def asarray(array):
    return np.array(array, order="C").view(ndarray)


def empty(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0x7F
    return array.view(ndarray)


def zeros(shape, dtype):
    return np.zeros(shape, dtype).view(ndarray)


def from_dlpack(array):
    return np.from_dlpack(array).view(ndarray)


class Device:
    """A GPU with few SMs, which is enough to split work. It is a Hopper if asked,
    and otherwise has as little shared memory as sm_120."""

    id = 0
    compute_capability = "90" if HOPPER else "80"

    def __init__(self, device=None):
        pass

    def synchronize(self):
        """Every launch has finished by the time that it returns."""

    @property
    def attributes(self):
        return {"MultiProcessorCount": 7, "MaxSharedMemoryPerMultiprocessor": SHARED_BYTES}


class Stream:
    """As CuPy's does, a `with` block goes back to the enclosing block's stream, not to `use`'s."""

    ptr = device_id = 0

    def is_capturing(self):
        return False

    def use(self):
        Stream.current = self

    def __enter__(self):
        _entered.append(self)
        self.use()
        return self

    def __exit__(self, *_):
        _entered.pop()
        _entered[-1].use()


Stream.null = Stream.current = Stream()
_entered = [Stream.null]

cuda = SimpleNamespace(
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        driverGetVersion=lambda: 13000,
    ),
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda device=None: Stream.current,
    using_allocator=contextlib.nullcontext,
)


class RawKernel:
    def __init__(self, code, name, options):
        options = [option for option in options if option.startswith(("-std", "-D"))]
        code = HEADER.read_text().replace("#pragma once", "") + code + ENTRY.format(name=name)
        digest = hashlib.sha256(
            repr((code, options, PTX.read_text(), ASYNC_PTX.read_text())).encode()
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

    def __call__(self, grid, block, arguments):
        values = [np.array(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        _run(self.kernel.ptr, (*(*grid, 1, 1)[:3], *block, 0), pointers, values)


def _run(function, shape, pointers, values):
    sizes = (ctypes.c_size_t * 64)(*(value.nbytes for value in values))
    entry = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 3)(function)
    assert entry((ctypes.c_uint * 5)(*shape), pointers, sizes), "the arguments don't fit the kernel"


# The driver's structs are real. Only the calls that need a GPU are replaced.
SUCCESS = (driver.CUresult.CUDA_SUCCESS,)
_shared_limits = {}
_bound = weakref.WeakValueDictionary()  # by the address of their parameters


class _KnownLaunch(launch.BoundLaunch):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        _bound[self.parameters] = self


def _set_shared_limit(function, _attribute, size):
    assert size <= SHARED_BYTES - 1024
    _shared_limits[int(function)] = size
    return SUCCESS


def _launch_kernel(config, function, parameters, _extra):
    assert config.sharedMemBytes <= _shared_limits.get(int(function), 48 << 10)
    grid = config.gridDimX, config.gridDimY, config.gridDimZ
    shape = *grid, config.blockDimX, config.sharedMemBytes
    _run(int(function), shape, parameters, _bound[parameters]._values)
    return SUCCESS


def _encode_map(_type, _rank, pointer, sizes, strides, box, *_options):
    sizes, strides, box = ([int(each) for each in values] for values in (sizes, strides, box))
    assert all(sizes), "the driver refuses an empty axis"
    assert not any(each % 16 for each in (pointer, *strides)), "and misaligned rows"
    encoded = driver.CUtensorMap()
    (ctypes.c_uint64 * 6).from_address(encoded.getPtr())[:] = pointer, *strides, box[2], sizes[0]
    return *SUCCESS, encoded


driver.cuInit = driver.cuCtxPushCurrent = driver.cuCtxPopCurrent = lambda *_: SUCCESS
driver.cuDeviceGet = driver.cuDevicePrimaryCtxRetain = lambda device: (*SUCCESS, device)
driver.cuLaunchKernelEx = _launch_kernel
driver.cuFuncSetAttribute = _set_shared_limit
driver.cuTensorMapEncodeTiled = _encode_map
nvrtc.nvrtcVersion = lambda: (0, 13, 0)
nvrtc.nvrtcGetSupportedArchs = lambda: (0, [80, 90])
launch.BoundLaunch = _KnownLaunch
kernel._compile_with_nvrtc = kernel._compile_with_cupy
