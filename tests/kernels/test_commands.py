"""The commands run every op's kernel, on the host shim and on a GPU."""

import json
import subprocess
import sys

import pytest
from host_shim import ROOT, shim_environment

from kdtr.fixtures.registry import OPS

GPU = pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.hardware])


@pytest.fixture(params=["shim", GPU])
def kdtr(request, tmp_path):
    environment = shim_environment() if request.param == "shim" else None

    def report(*arguments):
        command = [sys.executable, "-m", "kdtr", *arguments, "--json", tmp_path / "report.json"]
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads((tmp_path / "report.json").read_text())

    return report


def test_check_judges_the_kernels_by_default(kdtr):
    cases = kdtr("check", "--case", "*/default")["cases"]
    assert [case["id"] for case in cases] == [f"{op}/default" for op in OPS]
    assert all(case["grade"] in ("exact", OPS[case["op"]].pass_line) for case in cases)


@pytest.mark.parametrize("kdtr", [GPU], indirect=True)
def test_bench_reports_every_shape(kdtr):
    report = kdtr("bench", "--op", "tree_accept")
    timings = report["timings"]
    assert report.keys() >= {"version", "device"}
    assert {timing["op"] for timing in timings} == {"tree_accept"}
    assert [timing["shape"]["batch"] for timing in timings] == [1, 64]
    assert all(timing["microseconds"] > 0 for timing in timings)
