"""Runs the GPU tests on the CPU: the real launchers and `.cu` sources, under the sanitizers."""

import pytest
from families import FAMILIES
from host_shim import ROOT, python

FILES = sorted(
    path.name
    for path in (ROOT / "tests" / "gpu").glob("test_*.py")
    if "pytest.mark.hardware]" not in path.read_text() and path.name != "test_goldens.py"
)
# The small cases of test_commands.py take `tree_sample` through other ops' kernels, not its own.
QUICK = "test_it_is_the_reference and along-paths and dict"
# Hopper's emulation is slow, so only the cases that cross tiles, splits and requests.
HOPPER_CASES = "default or ragged or splits or padded or window-129 or size-64-group-3"
ON_HOPPER = [
    ("test_goldens.py", f"verify_attn_mla and ({HOPPER_CASES})"),
    ("test_goldens.py", f"verify_attn_gqa and ({HOPPER_CASES})"),
    ("test_attention.py", "parts_of_a_tile or misaligned or without_pages"),
    ("test_attention_tiles.py", "just_past_a_tile"),
]


def assert_pass(name, *more, family="gpu", **variables):
    options = ["-qs", "-p", "no:cacheprovider", "-m", f"{family} and not hardware", *more]
    done = python("-m", "pytest", *options, f"tests/gpu/{name}", **variables)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "skipped" not in done.stdout
    assert "Deselected" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_gpu_tests_pass_on_the_shim(name):
    assert_pass(name, "-k", f"not ({QUICK})")


def test_tree_samples_own_kernel_passes_on_the_shim():
    assert_pass("test_sample.py", "-k", QUICK)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=getattr(pytest.mark, f)) for f in FAMILIES]
)
def test_the_goldens_pass_on_the_shim(family):
    """A process for each family, so that workers can share them."""
    assert_pass("test_goldens.py", family=family)


@pytest.mark.slow
@pytest.mark.attention
@pytest.mark.parametrize(("name", "tests"), ON_HOPPER)
def test_the_hopper_path_passes_on_the_shim(name, tests):
    assert_pass(name, "-k", tests, KDTR_SHIM_HOPPER="1")


def test_the_shim_catches_an_overrun():
    program = """
import cupy, numpy
code = 'extern "C" __global__ void poke(int* at) { at[threadIdx.x] = 1; }'
array = cupy.empty(4, "int32")
cupy.RawKernel(code, "poke", ("-std=c++17",))((1,), (5,), (numpy.uint64(array.data.ptr),))
"""
    assert "heap-buffer-overflow" in python("-c", program).stderr
