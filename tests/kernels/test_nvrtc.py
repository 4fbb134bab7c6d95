"""Every kernel compiles, as CuPy would compile it, for every architecture that we name."""

from pathlib import Path

import pytest
from cuda.bindings import nvrtc
from kernel_catalogue import kernels

from kdtr import gpu
from kdtr.gpu.runtime.device import DeviceProperties

CARDS = [
    DeviceProperties(80, 108, 164 << 10),
    DeviceProperties(89, 128, 100 << 10),
    DeviceProperties(90, 132, 228 << 10),
    DeviceProperties(120, 188, 100 << 10),
]
BUILDS = [
    pytest.param(kernel, card, id=f"sm_{card.capability}-{kernel.name}-{i}")
    for card in CARDS
    for i, kernel in enumerate(kernels(card))
]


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


@pytest.mark.parametrize(("kernel", "card"), BUILDS)
def test_compiles_without_warnings_and_fits(kernel, card):
    assert f".text.{kernel.name}".encode() in compile_kernel(kernel, f"sm_{card.capability}")
    assert kernel.shared_bytes <= card.shared_bytes - 1024


def test_no_source_is_left_out():
    folder = Path(gpu.__file__).parent
    sources = {path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.cu")}
    assert sources == {kernel.path for card in CARDS for kernel in kernels(card)}
