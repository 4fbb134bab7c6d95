import subprocess
import sys

import pytest
from host_shim import ROOT

HIDE_CUPY = "import sys; sys.modules['cupy'] = None\n"


def python(program):
    command = [sys.executable, "-c", HIDE_CUPY + program]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_kernel_names_the_extra_to_install():
    done = python("from kdtr import gpu; gpu.tree_build(None, None, None, 4)")
    assert "GpuUnavailableError: the GPU kernels need CuPy" in done.stderr
    assert "cuda12 or cuda13" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "need CuPy"), (["--op", "nope"], "'nope' is not one of")]
)
def test_bench_exits_with_a_message(arguments, message):
    done = python(f"from kdtr.cli import main; main({['bench', *arguments]})")
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
