"""examples/cpp is exact on every suite 1 golden of its ops, under the sanitizers."""

import pytest
from standard_goldens import ATTENTION_OPS, TREE_OPS

from kdtr.fixtures.registry import OPS


@pytest.mark.slow
def test_every_golden(tools):
    sources = sorted(tools.root.glob("examples/cpp/*.cpp"))
    port = tools.compile("g++", "-std=c++17", "-O1", *tools.strict, *tools.sanitized, *sources)
    cases = [case for case in tools.check(port, "--suite", "1") if case["grade"] != "skipped"]
    assert {case["id"]: (case["grade"], case["unchecked"]) for case in cases} == {
        f"{op}/{case.name}": ("exact", [])
        for op in TREE_OPS + ATTENTION_OPS
        for case in OPS[op].cases()
        if case.suite == 1
    }
