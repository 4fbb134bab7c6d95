"""Marks tests by family and speed, and leaves out those that this machine cannot run."""

import gc
from collections import Counter

import pytest
from families import FAMILIES, families_of_test
from model_extra import ADVICE

from kdtr.errors import GpuUnavailableError
from kdtr.gpu.runtime.device import load_cupy

SLOW_FOLDERS = {"decode", "gpu", "operators"}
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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if on_a_gpu := [item for item in items if item.get_closest_marker("gpu")]:
        try:
            load_cupy()
        except GpuUnavailableError:
            items[:] = [item for item in items if not item.get_closest_marker("gpu")]
            config.hook.pytest_deselected(items=on_a_gpu)
            LEFT_OUT["tests that need CuPy and an NVIDIA GPU"] = len(on_a_gpu)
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
