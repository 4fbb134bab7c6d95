"""Real ports, each in a real child process."""

import os
import sys

import numpy as np
import pytest
from checking import run_case
from small_suite import build_golden, write_port

from kdtr.check.targets.base import TargetError
from kdtr.check.targets.process import python_target

# Each budget brings out another way to misbehave.
MISBEHAVIOUR = {
    10: ("os.kill(os.getpid(), 11)", "error", "crashed with signal 11"),
    11: ("sys.exit(0)", "error", "exited with status 0"),
    12: ("raise NotImplementedError('later')", "error", "NotImplementedError: later (at "),
    13: ("top_token_ids[1, 1, 1] = 0", "wrong", "changed its input top_token_ids"),
    14: ("return tuple(out.values())", "error", "returned tuple, but should return a mapping"),
    15: ("input()", "error", "EOFError"),
    16: ("raise Fault('wrote past tokens')", "wrong", "wrote past tokens"),
    17: ("out['tokens'] = [[1], [1, [2]]]", "error", "tokens[1] is not an array"),
}


def grades(impl, *goldens, timeout=60):
    with python_target(impl, timeout) as target:
        return [run_case(target, golden) for golden in goldens]


@pytest.mark.slow
def test_each_failure_costs_one_case_and_a_ruined_process_is_replaced(tmp_path):
    body = "global ruined\nassert not ruined\nruined = budget in (10, 11, 13, 16)\n"
    body += "print('budget', budget)\n"
    body += "\n".join(f"if budget == {key}: {each[0]}" for key, each in MISBEHAVIOUR.items())
    port = write_port(tmp_path, body, "from kdtr.check.targets.base import Fault\nruined = False")
    *results, last = grades(port, *(build_golden(budget=each) for each in (*MISBEHAVIOUR, 3)))
    for result, (budget, (_, grade, detail)) in zip(results, MISBEHAVIOUR.items(), strict=True):
        assert result.grade == grade
        assert detail in result.detail
        assert f"budget {budget}" in result.log
    assert last.grade == "exact"


DRIVER = """
import mmap
file = open(os.path.join(os.path.dirname(__file__), "libcuda.so.1"), "rb")
driver = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
"""
DEVICE = """
from kdtr.check.targets import memory
memory._KINDS["numpy"] = lambda: memory.Memory(np.copy, np.asarray, on_device=True)
"""
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.parametrize(
    ("top", "processes"), [("", 1), (DEVICE, 2), pytest.param(DRIVER, 2, marks=ON_LINUX)]
)
def test_an_exception_restarts_only_a_port_that_may_use_a_gpu(tmp_path, top, processes):
    (tmp_path / "libcuda.so.1").write_text("a stand-in")
    port = write_port(tmp_path, "print(os.getpid()); raise ValueError", top)
    results = grades(port, build_golden(), build_golden())
    assert [result.grade for result in results] == ["error"] * 2
    assert len({int(result.log) for result in results}) == processes


def test_an_edit_of_the_same_size_and_time_is_judged(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for shift, grade in (0, "exact"), (1, "wrong"):
        os.utime(port := write_port(tmp_path, f"out['tokens'][0, 0] += {shift}"), (1, 1))
        assert grades(port, build_golden())[0].grade == grade


def test_a_hang_costs_one_case(tmp_path):
    port = write_port(tmp_path, "if budget == 1: time.sleep(1000)")
    hung, next_one = grades(port, build_golden(budget=1), build_golden(), timeout=1.5)
    assert (hung.grade, hung.detail) == ("error", "timed out: no answer within 1.5 s")
    assert next_one.grade == "exact"


def test_prints_are_harmless_and_only_their_end_is_kept(tmp_path):
    body = """
        os.write(1, b"from C\\n")
        print("line\\n" * 100_000, file=sys.stderr)
        print("the end")
        out["tokens"][0, 0] += budget == 1
    """
    right, wrong = grades(
        write_port(tmp_path, body, "print('importing')"), build_golden(), build_golden(budget=1)
    )
    assert (right.grade, wrong.grade) == ("exact", "wrong")
    assert wrong.log.endswith("the end")
    assert len(wrong.log) < 1000


def test_results_come_in_many_forms(tmp_path):
    body = """
        assert type(budget) is int and top_log_probs.flags.writeable
        if budget == 1: return tree
        if budget == 2: return collections.namedtuple("Out", out)(**out)
        if budget == 3: return {name: value.tolist() for name, value in out.items()}
        out.update(visibility=tree.visibility.view(np.int32), scores=None, extra=object())
    """
    port = write_port(tmp_path, body, "import collections")
    results = grades(port, *(build_golden(budget=each) for each in (1, 2, 3, 40)))
    assert [result.grade for result in results] == ["exact"] * 4
    assert [result.unchecked for result in results] == [(), (), (), ("scores",)]


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("lambda **kwargs: reference.tree_build(**kwargs)", ["exact", "exact", "exact"]),
        (
            "lambda budget, root_token, top_token_ids, top_log_probs, pad_token: reference."
            "tree_build(top_log_probs, top_token_ids, root_token, budget, pad_token=pad_token)",
            ["exact", "exact", "skipped"],
        ),
    ],
)
def test_a_function_gets_the_keywords_that_it_names(tmp_path, definition, expected):
    results = grades(
        write_port(tmp_path, top=f"tree_build = {definition}"),
        build_golden(),
        build_golden(pad_token=np.int32(0)),
        build_golden(min_score=np.float32(-0.5)),
    )
    assert [result.grade for result in results] == expected


@pytest.mark.parametrize("impl", ["json.py", "engine.port"])
def test_a_port_is_found_beside_a_file_or_from_the_working_folder(tmp_path, monkeypatch, impl):
    (tmp_path / "engine").mkdir()
    write_port(tmp_path / "engine")
    write_port(tmp_path, name="sibling.py")
    (tmp_path / "json.py").write_text("import json; json.loads\nfrom sibling import tree_build")
    monkeypatch.chdir(tmp_path)
    assert grades(impl, build_golden())[0].grade == "exact"


def test_a_port_gets_to_exit_by_itself(tmp_path):
    mark = tmp_path / "mark"
    grades(write_port(tmp_path, top=f"import atexit; atexit.register(open, '{mark}', 'w')"))
    assert mark.exists()


@pytest.mark.parametrize(
    ("impl", "top", "message"),
    [
        ("absent.py", "", "there is no file absent.py"),
        ("absent.port", "", "there is no module absent.port"),
        ("port", "import absent", r"No module named 'absent' \(at .*port.py:"),
        ("port.py", "def (", "SyntaxError"),
        ("port.py", "del tree_build", "no function named after an op"),
        ("port.py", "print('last words'); os._exit(3)", "status 3 .* its hello\nlast words"),
    ],
)
def test_a_port_that_cannot_start_says_why(tmp_path, monkeypatch, impl, top, message):
    write_port(tmp_path, top=top)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TargetError, match=message):
        grades(impl)


GLUE = "from kdtr.porting import wrap_build, wrap_draft\n"
TABLES = "def tree_build(top_log_probs, top_token_ids, root_token, budget):\n    return "
RAISES = "def tree_build({}):\n    raise ValueError".format
BY_KEYWORD = (
    ": whole batches are passed by keyword, as top_log_probs, top_token_ids, root_token, budget "
    "(kdtr.porting wraps functions of one request)"
)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (RAISES("log_probs, ids, budget, scale=1"), "kdtr has no log_probs, ids" + BY_KEYWORD),
        (RAISES("top_log_probs, top_token_ids, budget"), "named root_token" + BY_KEYWORD),
        (RAISES("*more, **arguments"), "ValueError (at"),
        (GLUE + "tree_build = wrap_build(lambda logits, budget: 0)", "draft_tree = wrap_draft("),
        (GLUE + "tree_build = wrap_draft(lambda logits, budget: 0)", "name it draft_tree, not"),
        (TABLES + "top_log_probs.float()", 'set KDTR_ARRAYS = "torch-cpu"'),
        (TABLES + "top_token_ids", 'such as {"num_nodes": ..., "tokens": ...'),
    ],
)
def test_a_mistake_in_the_glue_gets_its_remedy(tmp_path, source, said):
    (port := tmp_path / "glue.py").write_text(source)
    (result,) = grades(str(port), build_golden())
    assert (result.grade, said in result.detail) == ("error", True), result.detail
    for words in "KDTR_ARRAYS", BY_KEYWORD:
        assert (words in result.detail) == (words in said)
