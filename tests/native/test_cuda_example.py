"""examples/cuda: its build, its CTest cases, and its kernels on the CPU and on a GPU."""

import os
import re
import shutil
from xml.etree import ElementTree

import pytest

from kdtr.fixtures.registry import OPS

pytestmark = pytest.mark.slow

GOLDENS = [
    f"{op}/{case.name}" for op in ("tree_build", "tree_accept") for case in OPS[op].standard_cases()
]
FIXTURE = "run-port"


def build(tools, folder, *options):
    tools.need("nvcc", "cmake", "ctest")
    kdtr = f"-DKDTR={';'.join(tools.kdtr)}"
    if shutil.which("ninja"):
        options += ("-GNinja",)
    tools.run("cmake", "-S", tools.root / "examples" / "cuda", "-B", folder, kdtr, *options)
    tools.run("cmake", "--build", folder)
    return folder


def ctest(tools, folder, *options, **variables):
    """The names of the tests that passed, and all that CTest printed."""
    report = folder / "ctest.xml"
    options += ("-j", str(min(os.cpu_count(), 16)), "--output-on-failure", "--output-junit", report)
    done = tools.run("ctest", "--test-dir", folder, *options, check=False, **variables)
    cases = list(ElementTree.parse(report).iter("testcase"))
    passed = {case.get("name") for case in cases if case.get("status") == "run"}
    assert (done.returncode == 0) == (len(passed) == len(cases))
    return passed, done.stdout + done.stderr


@pytest.fixture(scope="module")
def built(tools, tmp_path_factory):
    strict = "-DCMAKE_CUDA_FLAGS=-Werror all-warnings -Xcompiler=-Wall,-Wextra,-Werror"
    return build(tools, tmp_path_factory.mktemp("cuda") / "with space", strict)


@pytest.fixture(scope="module")
def host_port(tools, tmp_path_factory):
    """The same sources on the host shim. Only the launches are reworded, as they are not C++."""
    example, tests = tools.root / "examples" / "cuda", tools.root / "tests"
    source = tmp_path_factory.mktemp("host") / "port.cpp"
    text = (example / "port.cu").read_text()
    source.write_text(re.sub(r"(\w+)<<<(.*?)>>>\(", r"launch_on_host(\1, \2, ", text))
    folders = [f"-I{each}" for each in (example, tests / "shim", tests / "native" / "host_cuda")]
    flags = ["-std=c++17", "-O1", "-U_FORTIFY_SOURCE", *tools.sanitized]
    port = tools.compile("g++", *flags, *folders, source)
    # The shim switches stacks behind the sanitizer's back.
    return f"ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 '{port}'"


@pytest.fixture
def substitute(built):
    """Puts a shell command in the place of the built port."""
    port, kept = built / "port", built / "kept"
    port.rename(kept)

    def write(command):
        port.write_text(f"#!/bin/sh\n{command}\n")
        port.chmod(0o755)

    yield write
    kept.replace(port)


def test_ctest_lists_every_golden(tools, built):
    listing = tools.run("ctest", "--test-dir", built, "-N").stdout
    assert sorted(re.findall(r"Test +#\d+: (\S+)", listing)) == sorted([FIXTURE, *GOLDENS])


def test_nothing_passes_without_a_gpu(tools, built):
    passed, output = ctest(tools, built, CUDA_VISIBLE_DEVICES="")
    assert passed == set()
    assert "no usable GPU" in output


def test_every_case_passes_on_the_cpu(tools, built, substitute, host_port):
    substitute(host_port)
    passed, output = ctest(tools, built)
    assert passed == {FIXTURE, *GOLDENS}, output[-4000:]


def test_a_wrong_or_skipped_case_fails(tools, built, substitute, tmp_path):
    sources = shutil.copytree(tools.root / "examples" / "cpp", tmp_path / "cpp")
    for name, old, new in [
        ("tree.cpp", "ranks > other.ranks", "ranks < other.ranks"),
        ("main.cpp", '"stop_tokens max_commit"', '""'),
    ]:
        (sources / name).write_text((sources / name).read_text().replace(old, new))
    port = tools.compile("g++", "-std=c++17", "-O1", *sorted(sources.glob("*.cpp")))
    substitute(f"'{port}'")
    passed, output = ctest(tools, built, "-R", "^tree_build/(budget-1|uniform)$|/max-commit$")
    assert passed == {FIXTURE, "tree_build/budget-1"}
    assert "tree_build/uniform is optimal" in output
    assert "tree_accept/max-commit is skipped" in output


@pytest.mark.gpu
@pytest.mark.hardware
def test_every_case_passes_on_a_gpu(tools, tmp_path):
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    capabilities = re.findall(r"^(\d+)\.(\d)$", tools.run(*query, check=False).stdout, re.MULTILINE)
    architectures = ";".join(sorted({major + minor for major, minor in capabilities}))
    folder = build(tools, tmp_path, f"-DCMAKE_CUDA_ARCHITECTURES={architectures}")
    passed, output = ctest(tools, folder)
    assert passed == {FIXTURE, *GOLDENS}, output[:4000]
