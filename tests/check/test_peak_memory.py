"""How many copies of a user's cache are held at once, beside its mapped golden."""

import gc
import io
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from small_suite import ROOT

from kdtr.check import serve
from kdtr.check.matching import Answer
from kdtr.cli import main
from kdtr.container import encode, receive
from kdtr.fixtures.bundles import write_goldens
from kdtr.fixtures.op import USERS_OWN
from kdtr.fixtures.registry import OPS
from kdtr.porting import pytest_cases

PORT = str(ROOT / "examples/python/port.py")


@pytest.fixture(scope="module")
def golden():
    inputs = {
        "cache": np.arange(1 << 23, dtype=np.uint32).reshape(2, -1, 16, 64),
        "page_table": [[0], [1]],
        "prefix_len": [3, 5],
        "accepted_path": [[0, 2, -1]] * 2,
        "commit_len": [2, 2],
    }
    return OPS["kv_compact"].golden("large", USERS_OWN, inputs)


def copies(golden, run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1] / golden.inputs["cache"].nbytes
    finally:
        tracemalloc.stop()


def test_the_checker_holds_one_answer_at_a_time(golden, tmp_path):
    def check():
        assert CliRunner().invoke(main, ["check", str(tmp_path), "--impl", PORT]).exit_code == 0

    write_goldens(tmp_path, [golden])
    assert copies(golden, check) < 1.5


def test_a_port_holds_the_request_and_its_own_copy(golden, tmp_path, monkeypatch):
    request = encode({"meta/op": "kv_compact"} | {f"in/{k}": v for k, v in golden.inputs.items()})
    with open(tmp_path / "replies", "w+b") as replies:
        pipes = io.BufferedReader(io.BytesIO(request * 2)), replies
        monkeypatch.setattr(serve, "_claim_pipes", lambda: pipes)
        assert copies(golden, lambda: serve.main("kdtr.reference", [])) < 2.5
        replies.seek(0)
        _, _, last = (receive(replies) for _ in range(3))
    assert np.array_equal(last["out/cache"], golden.outputs["cache"])


def test_pytest_cases_let_go_of_an_earlier_ops_answers():
    cases = pytest_cases(impl=PORT, ops=["tree_build", "tree_accept"], cases="default")
    sources = cases.test_case.pytestmark[0].args[1]
    gc.collect()
    before = {each for each in gc.get_objects() if type(each) is Answer}
    cases.setup_class()
    for source in sources:
        cases().test_case(source)
    cases.teardown_class()
    gc.collect()
    held = {each for each in gc.get_objects() if type(each) is Answer} - before
    assert [each.golden.id for each in held] == [sources[-1].id]
