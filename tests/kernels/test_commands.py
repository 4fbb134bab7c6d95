"""The commands run every op's kernel, on the host shim and on a GPU."""

import json
import random
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from host_shim import ROOT, shim_environment

from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng

GPU = pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.hardware])
# The other ops draw many variants of their kernels, each of which takes a second to build.
QUICK_TO_STRESS = dict.fromkeys(("tree_build", "tree_accept"), ())
STRESSED = [pytest.param(op, marks=QUICK_TO_STRESS.get(op, pytest.mark.slow)) for op in OPS]


@pytest.fixture(params=["shim", GPU])
def kdtr(request, tmp_path):
    environment = shim_environment() if request.param == "shim" else None

    def report(*arguments):
        command = [sys.executable, "-m", "kdtr", *arguments, "--json", tmp_path / "report.json"]
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads((tmp_path / "report.json").read_text())

    return report


def pairwise_sample(op, count, most_bytes):
    """The ids of a seeded sample of the op's pairwise cases whose inputs are small enough."""

    def is_small(case):
        inputs = OPS[op].typed(case.make(Rng(0, f"{op}/{case.name}")))
        rows = max(np.prod(each.shape[:2]) for each in inputs.values())  # the shim's CTAs are slow
        return sum(each.nbytes for each in inputs.values()) <= most_bytes and rows < 60_000

    cases = [case for case in OPS[op].standard_cases() if case.name.split("-")[0] == "x"]
    random.Random(count).shuffle(cases)
    ids = [f"{op}/{case.name}" for case in islice(filter(is_small, cases), count)]
    assert ids, f"every pairwise case of {op} is too large"
    return ids


def assert_check_passes(kdtr, ids):
    cases = kdtr("check", "--timeout=600", *(f"--case={each}" for each in ids))["cases"]
    assert sorted(case["id"] for case in cases) == sorted(ids)
    assert all(case["grade"] in ("exact", OPS[case["op"]].pass_line) for case in cases)


def test_check_judges_the_kernels_by_default(kdtr):
    pairwise = [each for op in OPS for each in pairwise_sample(op, 1, 32 << 10)]
    assert_check_passes(kdtr, [*(f"{op}/default" for op in OPS), *pairwise])


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_more_pairwise_cases(kdtr, op):
    assert_check_passes(kdtr, pairwise_sample(op, 20, 1 << 20))


@pytest.mark.parametrize("op", STRESSED)
def test_stress_judges_the_kernels(kdtr, op, tmp_path):
    options = ["--examples=10", "--limit=N=70", "--timeout=600", f"--save={tmp_path}"]
    assert sum(case["examples"] for case in kdtr("stress", "--op", op, *options)["cases"]) == 10


@pytest.mark.parametrize("kdtr", [GPU], indirect=True)
def test_bench_reports_every_shape(kdtr):
    report = kdtr("bench", "--op", "tree_accept")
    timings = report["timings"]
    assert report.keys() >= {"version", "device"}
    assert {timing["op"] for timing in timings} == {"tree_accept"}
    assert [timing["shape"]["batch"] for timing in timings] == [1, 64]
    assert all(timing["microseconds"] > 0 for timing in timings)
