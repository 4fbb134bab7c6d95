"""The protocol alone, with shell scripts for targets."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from checking import run_case
from click.testing import CliRunner
from small_suite import build_golden, eventually, is_gone

import kdtr
from kdtr.check.targets.base import TargetError
from kdtr.check.targets.process import ProcessTarget
from kdtr.cli import main
from kdtr.container import encode
from kdtr.fixtures.bundles import write_goldens

GOLDEN = build_golden()
REQUEST = encode({"meta/op": "tree_build", **{f"in/{k}": v for k, v in GOLDEN.inputs.items()}})
READ = f"head -c {len(REQUEST)} > request"


@pytest.fixture(autouse=True)
def messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kdtr.save("hello", {"protocol": np.int32(1), "ops/tree_build": "min_score pad_token"})
    kdtr.save("reply", {f"out/{name}": value for name, value in GOLDEN.outputs.items()})
    (tmp_path / "huge").write_bytes(REQUEST[:16] + (1 << 40).to_bytes(8, "little") + REQUEST[24:64])


def shell(script, timeout=60):
    return ProcessTarget(["sh", "-c", script], timeout)


def test_a_request_holds_the_op_and_its_inputs_and_nothing_else(tmp_path):
    with shell(f"cat hello; {READ}; cat reply") as target:
        assert target.ops == {"tree_build": ["min_score", "pad_token"]}
        assert run_case(target, GOLDEN).grade == "exact"
    assert (tmp_path / "request").read_bytes() == REQUEST


@pytest.mark.parametrize(
    ("answer", "detail"),
    [
        ("echo debugging; cat reply", r"printed 'debugging\n' on stdout"),
        ("printf x; sleep 1000", "printed 'x' on stdout"),
        ("(cat reply; echo done) > both; cat both", r"printed 'done\n' on stdout"),
        ("head -c 99 reply; echo; tail -c +100 reply", "did it print on stdout"),
        ("sh -c 'kill -s SEGV $$'; exit $?", "crashed with signal 11"),
        ("head -c 100 reply", "exited with status 0 before it answered"),
        ("cat reply reply > twice; cat twice", "answered unreadably: bytes after the end"),
        ("cat huge /dev/zero", "its header claims 1,099,511,627,776 bytes"),
        ("sleep 1000 & exit 7", "exited with status 7"),
    ],
)
def test_a_broken_answer_is_an_error(answer, detail):
    with shell(f"cat hello; {READ}; {answer}") as target:
        result = run_case(target, GOLDEN)
    assert result.grade == "error"
    assert detail in result.detail


def test_the_timeout_covers_writing_and_kills_the_whole_group(tmp_path):
    with shell("sleep 1000 & echo $! > pid; cat hello; wait", timeout=0.2) as target:
        with pytest.raises(TargetError, match="timed out"):
            target.call(replace(GOLDEN, inputs={"large": np.zeros(1 << 20)}))
        eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_failed_restart_is_an_error_of_that_case():
    with shell("cat hello && rm hello") as target:
        run_case(target, GOLDEN)
        result = run_case(target, GOLDEN)
    assert result.grade == "error"
    assert "could not start" in result.detail


@pytest.mark.parametrize(
    ("hello", "message"),
    [
        ({"protocol": np.int32(2)}, "protocol 2, but should give 1"),
        ({}, "protocol none"),
        ({"protocol": np.int32(1), "ops/tree_build": np.int32(1)}, "is not text"),
        ({"protocol": np.int32(1), "ops/build": ""}, "offers build, but the ops are tree_build"),
        ({"error": "no device"}, "could not start: no device"),
    ],
)
def test_a_bad_hello_stops_the_run(hello, message):
    kdtr.save("hello", hello)
    with pytest.raises(TargetError, match=message), shell("cat hello"):
        pass


@pytest.mark.parametrize(
    ("entries", "starts"), [("error", 2), ("error intact", 1), ("error fault intact", 2)]
)
def test_only_an_intact_error_keeps_the_process(tmp_path, entries, starts):
    kdtr.save("reply", dict.fromkeys(entries.split(), "no"))
    with shell(f"echo >> starts; cat hello; {READ}; cat reply; {READ}; cat reply") as target:
        assert [run_case(target, GOLDEN).detail for _ in range(2)] == ["no", "no"]
    assert (tmp_path / "starts").read_text() == "\n" * starts


def test_unknown_names_in_a_hello_are_listed_and_stop_nothing():
    ops = {"ops/tree_build": "min_score,pad_token", "ops/greedy-step": ""}
    kdtr.save("hello", {"protocol": np.int32(1), **ops})
    write_goldens(Path("g"), [build_golden(pad_token=np.int32(0))])
    output = CliRunner().invoke(main, ["check", "g", "--exec", "cat hello"]).output
    assert "the port does not take pad_token" in output
    assert "unknown parameter min_score,pad_token (separate names with spaces)" in output
    assert "unknown op greedy-step (nearest: greedy_step)" in output


def test_a_print_between_replies_costs_one_case(tmp_path):
    late = "until [ -e go -o -e printed ]; do sleep 0.02; done; rm go && echo late && touch printed"
    with shell(f"cat hello; {READ}; cat reply; {late}; cat > rest") as target:
        assert run_case(target, GOLDEN).grade == "exact"
        (tmp_path / "go").touch()
        eventually((tmp_path / "printed").exists)
        assert r"printed 'late\n' on stdout" in run_case(target, GOLDEN).detail
        assert run_case(target, GOLDEN).grade == "exact"


def test_silence_gets_a_hint():
    silent = ProcessTarget(["sleep", "1000"], 0.1, startup_extra=0)
    with pytest.raises(TargetError, match="must write its hello and flush"), silent:
        pass
    with shell("cat hello; head -c 1 > first; head -c 100 reply; sleep 1000", 1.5) as target:
        assert "only 100 bytes of one: does it flush" in run_case(target, GOLDEN).detail
