import json
import subprocess
import sys

import pytest

from kdtr.fixtures.registry import OPS

pytestmark = pytest.mark.gpu


def kdtr(tmp_path, *arguments):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "kdtr", *arguments, "--json", report]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(report.read_text())


def test_check_judges_the_kernels_by_default(tmp_path):
    cases = kdtr(tmp_path, "check", "--case", "*/default")["cases"]
    assert [case["id"] for case in cases] == [f"{op}/default" for op in OPS]
    assert all(case["grade"] in ("exact", OPS[case["op"]].pass_line) for case in cases)


@pytest.mark.hardware
def test_bench_reports_every_shape(tmp_path):
    timings = kdtr(tmp_path, "bench", "--op", "tree_accept")["timings"]
    assert [timing["shape"]["batch"] for timing in timings] == [1, 64]
    assert all(timing["microseconds"] > 0 for timing in timings)
