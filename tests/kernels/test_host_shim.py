"""Runs the GPU tests on the CPU: the real launchers and `.cu` sources, under the sanitizers."""

import re
import subprocess
import sys

import pytest
from families import FAMILIES, FAMILY_OF
from host_shim import ROOT, shim_environment

from kdtr.fixtures.registry import OPS

pytestmark = pytest.mark.slow

MARKED_FAMILIES = [pytest.param(each, marks=getattr(pytest.mark, each)) for each in FAMILIES]
FILES = sorted(
    path.name
    for path in (ROOT / "tests" / "gpu").glob("test_*.py")
    if "pytestmark = pytest.mark.gpu" in path.read_text()
)


@pytest.fixture(scope="session")
def environment():
    return shim_environment()


def python(environment, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def assert_pass(environment, name, *more, family="gpu"):
    options = ["-qs", "-p", "no:cacheprovider", "-m", f"{family} and not hardware", *more]
    done = python(environment, "-m", "pytest", *options, f"tests/gpu/{name}")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert re.search(r"\d+ passed", done.stdout)
    assert "skipped" not in done.stdout


@pytest.mark.parametrize("name", [name for name in FILES if name != "test_goldens.py"])
def test_gpu_tests_pass_on_the_shim(environment, name):
    assert_pass(environment, name)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=getattr(pytest.mark, f)) for f in FAMILIES]
)
def test_the_goldens_pass_on_the_shim(environment, family):
    """A process for each family, so that workers can share them."""
    assert_pass(environment, "test_goldens.py", family=family)


@pytest.mark.parametrize("op", ["verify_attn_mla", "verify_attn_gqa"])
def test_the_hopper_path_passes_on_the_shim(environment, op):
    """Its emulation is slow, so only the cases that cross tiles, splits and requests."""
    cases = "default or ragged or splits or padded or window-129 or size-64-group-3"
    hopper = environment | {"KDTR_SHIM_HOPPER": "1"}
    assert_pass(hopper, "test_goldens.py", "-k", f"{op} and ({cases})")


@pytest.mark.attention
def test_hoppers_tensor_maps_pass_on_the_shim(environment):
    hopper = environment | {"KDTR_SHIM_HOPPER": "1"}
    assert_pass(hopper, "test_attention.py", "-k", "parts_of_a_tile or misaligned or without_pages")


@pytest.mark.attention
def test_hoppers_narrow_consumer_passes_on_the_shim(environment):
    hopper = environment | {"KDTR_SHIM_HOPPER": "1"}
    assert_pass(hopper, "test_attention_tiles.py", "-k", "just_past_a_tile")


def test_the_goldens_are_among_them():
    assert "test_goldens.py" in FILES
    assert set(OPS) <= set(FAMILY_OF)


def test_the_shim_catches_an_overrun(environment):
    program = """
import cupy, numpy
code = 'extern "C" __global__ void poke(int* at) { at[threadIdx.x] = 1; }'
array = cupy.empty(4, "int32")
cupy.RawKernel(code, "poke", ("-std=c++17",))((1,), (5,), (numpy.uint64(array.data.ptr),))
"""
    assert "heap-buffer-overflow" in python(environment, "-c", program).stderr
