"""The compile tests, which need no GPU, use the options that CuPy really passes."""

import nvrtc
import pytest

from kdtr.gpu.runtime.device import device_properties
from kdtr.gpu.runtime.kernel import Kernel, loaded

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]


def test_cupy_adds_the_options_that_we_expect(cupy, monkeypatch):
    passed, compile_program = [], cupy.cuda.compiler._NVRTCProgram.compile

    def watched(program, options=(), *more):
        passed[:] = options
        return compile_program(program, options, *more)

    monkeypatch.setattr(cupy.cuda.compiler._NVRTCProgram, "compile", watched)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    kernel = Kernel("sample/reset", (("NOT_COMPILED_YET", 1),))
    loaded(kernel, 0)
    # The kernels include no header of CuPy's, so neither its include paths nor --pch matter.
    options = {each for each in passed if not each.startswith(("-I", "--pch"))}
    assert options == set(nvrtc.real_options(kernel, device_properties(0).capability))
