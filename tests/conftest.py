"""Marks tests by family and speed, and leaves out those that this machine cannot run."""

import gc
from collections import Counter
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pytest
from families import FAMILIES, families_of_test
from model_extra import ADVICE

from kdtr.errors import GpuUnavailableError
from kdtr.gpu.runtime.device import load_cupy

SLOW_FOLDERS = {"decode", "gpu", "operators", "serving"}
LEFT_OUT = Counter()


def pytest_configure(config):
    # At the default threshold, looking for garbage takes over a tenth of the tests' time.
    gc.set_threshold(100_000)
    for family in FAMILIES:
        config.addinivalue_line("markers", f"{family}: a test of an op of this family")


def pytest_itemcollected(item):
    for family in families_of_test(item.nodeid):
        item.add_marker(family)
    if item.path.parent.name in SLOW_FOLDERS:
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped and ADVICE in report.longrepr[2]:
        report.outcome, report.longrepr = "passed", None
        LEFT_OUT[f"files of tests that need models ({ADVICE})"] += 1
    return report


@cache
def lacks(with_torch):
    """What keeps a GPU test from running here, if anything."""
    try:
        load_cupy()
    except GpuUnavailableError:
        return "CuPy and an NVIDIA GPU"
    if with_torch and not (find_spec("torch") and import_module("torch").cuda.is_available()):
        return "a CUDA build of torch"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for item in [item for item in items if item.get_closest_marker("gpu")]:
        if what := lacks("torch" in (*item.fixturenames, *vars(item.module))):
            items.remove(item)
            config.hook.pytest_deselected(items=[item])
            LEFT_OUT[f"tests that need {what}"] += 1
    # Under xdist only the workers collect, and each finds the same.
    getattr(config, "workeroutput", {})["left_out"] = dict(LEFT_OUT)
    # Collection imports torch and transformers, whose objects need not be searched again.
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    dict.update(LEFT_OUT, getattr(node, "workeroutput", {}).get("left_out", {}))


def pytest_terminal_summary(terminalreporter):
    for what, count in LEFT_OUT.items():
        terminalreporter.write_line(f"Deselected {count:,} {what}.")
