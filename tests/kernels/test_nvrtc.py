"""Every kernel compiles, as CuPy would compile it, for every architecture that we name."""

import importlib
from importlib import resources

import pytest
from cuda.bindings import nvrtc

ARCHITECTURES = ["sm_80", "sm_89", "sm_90", "sm_120"]
NAMES = sorted(
    path.name.removesuffix(".cu")
    for path in resources.files("kdtr.gpu").iterdir()
    if path.name.endswith(".cu")
)


def checked(answer):
    status, *values = answer
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    return values[0] if values else None


def compile_kernel(kernel, architecture):
    program = checked(nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel.cu", 0, [], []))
    options = [*kernel.options(), "-ftz=true", f"-arch={architecture}"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
    checked(nvrtc.nvrtcGetProgramLog(program, log))
    assert log.decode().strip("\0\n ") == ""
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    checked(nvrtc.nvrtcDestroyProgram(program))
    return cubin


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", NAMES)
def test_compiles_without_warnings(name, architecture):
    kernel = importlib.import_module(f"kdtr.gpu.{name}").KERNEL
    assert f".text.{name}".encode() in compile_kernel(kernel, architecture)
