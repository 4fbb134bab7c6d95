"""Every kernel compiles, as it would on a GPU, for every architecture that we name."""

import contextlib
import ctypes
import locale
import re
import sys
from pathlib import Path

import numpy as np
import nvrtc
import pytest
from kernel_catalogue import kernels

from kdtr import gpu
from kdtr.gpu.runtime import kernel as runtime
from kdtr.gpu.runtime.device import DeviceProperties

HOPPER = DeviceProperties(90, 132, 228 << 10)
GPUS = [
    DeviceProperties(80, 108, 164 << 10),
    DeviceProperties(89, 128, 100 << 10),
    HOPPER,
    DeviceProperties(120, 188, 100 << 10),
]
BUILDS = [
    pytest.param(
        kernel, target, compiler, id=f"{compiler}-sm_{target.capability}-{kernel.name}-{i}"
    )
    for compiler, targets in (("installed", GPUS), ("oldest", [HOPPER._replace(compiler=(12, 0))]))
    for target in targets
    for i, kernel in enumerate(kernels(target))
]
STRUCTS = {
    value.metadata["struct"]: value
    for name, module in list(sys.modules.items())
    if name.startswith("kdtr.gpu")
    for value in vars(module).values()
    if isinstance(value, np.dtype) and value.names
}


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "target", "compiler"), BUILDS)
def test_compiles_without_warnings_and_fits(kernel, target, compiler):
    options = nvrtc.real_options(kernel, target.capability)
    cubin = nvrtc.compile_source(getattr(nvrtc, compiler)(), kernel.source(), options)
    assert f".text.{kernel.name}".encode() in cubin
    assert kernel.shared_bytes <= target.shared_bytes - 1024


@pytest.mark.slow
def test_loading_a_kernel_keeps_the_text_encoding(monkeypatch):
    def compile_with_the_oldest(_):
        program, library = ctypes.c_void_p(), nvrtc.oldest()
        library.nvrtcCreateProgram(ctypes.byref(program), b"", b"kernel.cu", 0, None, None)
        library.nvrtcCompileProgram(program, 0, None)
        return locale.getencoding()

    monkeypatch.setattr(runtime, "using", contextlib.nullcontext)
    monkeypatch.setattr(runtime, "_compile_with_cupy", compile_with_the_oldest)
    assert runtime.loaded(runtime.Kernel("none"), 0) == "ANSI_X3.4-1968" != locale.getencoding()


def test_no_load_can_move_above_the_wait_for_the_previous_kernel():
    for kernel in kernels(HOPPER):
        body = kernel.source().partition('extern "C"')[2]
        assert kernel.pdl == ("pdl_wait()" in body), kernel.name
        assert not (kernel.pdl and re.search(r"const \w+\* __restrict__", body)), kernel.name


def test_no_source_is_left_out():
    folder = Path(gpu.__file__).parent
    sources = {path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.cu")}
    assert sources == {kernel.path for target in GPUS for kernel in kernels(target)}


def compile_with_layout(name, dtype):
    """Compile a kernel that has the struct, with assertions that it is laid out as `dtype` is."""
    claims = [f"sizeof({name}) == {dtype.itemsize}"]
    for member, (member_type, offset) in dtype.fields.items():
        claims.append(f"__INTADDR__(&(({name}*)0)->{member}) == {offset}")
        claims.append(f"sizeof({name}::{member}) == {member_type.itemsize}")
    kernel = next(k for k in kernels(HOPPER) if re.search(rf"struct {name} {{", k.source()))
    # The kernel itself is left out, as it takes long to compile.
    declarations = kernel.source().partition('extern "C"')[0]
    source = declarations + "".join(f'static_assert({each}, "{each}");\n' for each in claims)
    nvrtc.compile_source(nvrtc.installed(), source, (*nvrtc.real_options(kernel, 90), "-w"))


@pytest.mark.parametrize("name", STRUCTS)
def test_python_fills_a_struct_as_the_compiler_lays_it_out(name):
    compile_with_layout(name, STRUCTS[name])


def test_swapped_members_are_noticed():
    right = STRUCTS["Logits"]
    swapped = [(name, right[name]) for name in (*right.names[:-2], *right.names[:-3:-1])]
    with pytest.raises(AssertionError, match="static assertion failed"):
        compile_with_layout("Logits", np.dtype(swapped, align=True))
