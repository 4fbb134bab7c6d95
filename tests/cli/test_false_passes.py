"""A pass means that everything selected was judged."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from small_suite import build_golden, step_golden, write_port
from standard_goldens import goldens

import kdtr
from kdtr.fixtures.bundles import to_bundle, write_goldens
from kdtr.porting import pytest_cases

TOP = "from kdtr.porting import Unsupported\nseen = set()"
AGAIN = "again = budget in seen; seen.add(budget)"
FAULTS = {
    "sound": "pass",
    "wrong": "out['tokens'][0, 0] += 1",
    "raises": "raise ValueError('no')",
    "crashes": "os._exit(3)",
    "hangs": "time.sleep(60)",
    "declines": "raise Unsupported('no')",
    "changes its input": "root_token += 1",
    "leaves an output out": "del out['scores']",
    "has scores that no float32 holds": "out['scores'] = out['scores'].astype(float) * (1 + 1e-12)",
    "wrong the second time": "out['tokens'][0, 0] += again",
    "raises the second time": "assert not again",
    "short the second time": "out = {n: out[n] for n in ('tokens', 'parents')} | "
    "{'num_nodes': out['num_nodes'] - again}",
}


def answers(*cases):
    for golden in cases:
        Path("o", golden.op.name).mkdir(parents=True, exist_ok=True)
        np.savez(f"o/{golden.id}.npz", **golden.outputs)


@pytest.mark.parametrize("seed", range(6))
def test_saved_outputs_give_the_verdict_of_the_live_run(check, tmp_path, seed):
    """Each port has two of the faults, and saves over right answers to every case."""
    rng = random.Random(seed)
    cases = [replace(build_golden(f"b{budget}", budget), suite=2) for budget in range(1, 5)]
    write_goldens(Path("g"), cases := [*cases, build_golden("cut", min_score=-0.5), step_golden()])
    for golden, path in zip(cases, write_goldens(Path("o"), cases), strict=True):
        kdtr.save(path, {f"out/{name}": array for name, array in golden.outputs.items()})
    faults = zip(rng.sample(range(1, 5), 2), list(FAULTS.values())[seed::6], strict=True)
    body = [AGAIN, *(f"if budget == {budget}: {fault}" for budget, fault in faults)]
    port = write_port(tmp_path, "\n".join(body), TOP)
    flags = [["--strict"], ["--require", "valid"], ["--profile", "realistic"], []][seed % 4]
    flags += ["--timeout", "0.5" if "sleep" in "".join(body) else "60"]
    live = check("g", "--impl", port, "--save-outputs", "o", *flags, status=None)
    saved = check("g", "--outputs", "o", *flags, status=live.status)
    assert (saved.verdicts, saved.report["gaps"]) == (live.verdicts, live.report["gaps"])


def test_a_second_call_that_passes_keeps_its_grade(check, suite, tmp_path):
    port = write_port(tmp_path, f"{AGAIN}\n{FAULTS['short the second time']}", TOP)
    assert check("golden", "--case=three", "--impl", port, "--require=valid").grades == ["valid"]


def test_a_run_that_did_not_finish_leaves_no_answers_that_pass(cli, suite):
    cli("check", "golden", "--impl", "kdtr.reference", "--save-outputs", "o")
    cli("check", "golden", "--impl", "absent.py", "--save-outputs", "o", status=2)
    assert "is unfinished" in cli("check", "golden", "--outputs", "o", status=2).stderr
    answers(step_golden())
    assert "in the way" in cli("check", "golden", "--save-outputs", "o", status=2).stderr


def test_every_case_needs_an_answer_or_a_refusal(cli):
    old, new = build_golden("old"), replace(build_golden("new"), suite=2)
    write_goldens(Path("g"), [old, new, step_golden()])
    answers(old)
    assert "there is no file" in cli("check", "g", "--outputs", "o", status=1).output
    np.savez("o/tree_build/new.npz", unsupported="too wide")
    assert "unsupported: too wide" in cli("check", "g", "--outputs", "o").output
    Path("o/greedy_step").symlink_to("unmounted")
    assert "broken link" in cli("check", "g", "--outputs", "o", status=2).stderr
    Path("o/unmounted").mkdir()
    Path("o/unmounted/small.bin").touch()
    cli("check", "g", "--outputs", "o", status=1)


@pytest.mark.parametrize("suffix", ["kdtr", "npz", "h5", "safetensors", "json"])
def test_a_golden_is_no_answer(cli, suite, suffix):
    answers(build_golden("one", budget=1))
    cli("convert", "golden/tree_build/three.kdtr", f"o/tree_build/three.{suffix}")
    for folder in "o", "golden":
        assert "is a golden" in cli("check", "golden", "--outputs", folder, status=2).stderr


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kept", [("out/", "tol/"), ("out/", "in/", "meta/about")])
def test_a_golden_from_another_machine_is_no_answer(check, dtype, kept):
    golden = goldens("verify_attn_gqa")[f"tiny-{dtype}"]
    bundle = {name: value for name, value in to_bundle(golden).items() if name.startswith(kept)}
    (path,) = write_goldens(Path("o"), [golden])
    output = golden.outputs["output"].copy()
    output.view(f"u{output.itemsize}")[0, 0] ^= 1
    kdtr.save(path, bundle | {"out/output": output})
    assert "is a golden" in check("--outputs", "o", "--case", golden.id, status=2).output
    kdtr.save(path, bundle | {"out/output": output + golden.tolerances["output"] / 2})
    check("--outputs", "o", "--case", golden.id)


def test_the_realistic_profile_drops_no_answer_to_a_full_golden(check):
    write_goldens(Path("g"), cases := [goldens("tree_build")[n] for n in ("real-16", "unsorted")])
    answers(*cases)
    arguments = "g", "--outputs", "o", "--profile", "realistic"
    assert check(*arguments).grades == ["exact"] * 2
    outputs = cases[1].outputs
    answers(replace(cases[1], outputs=outputs | {"tokens": outputs["tokens"] + 1}))
    assert "gen --profile realistic" in check(*arguments, status=2).output


@pytest.mark.parametrize("flags", ["--limit budget=2", "--expected-failures known"])
def test_the_last_line_names_an_op_that_a_flag_leaves_unjudged(check, flags):
    write_goldens(Path("g"), [build_golden(budget=1), step_golden()])
    answers(build_golden(budget=1), replace(step_golden(), name="default"))
    Path("known").write_text("greedy_step/*")
    arguments = "g", "--outputs", "o", *flags.split()
    assert "but no verdict on greedy_step" in check(*arguments).last_line
    check(*arguments, "--strict", status=1)
    check(*arguments, "--case", "greedy_step/*", status=2)


@pytest.mark.parametrize(
    "stray", ["greedy-step/small.npz", "run2/greedy_step/small.json", "small.h5", "x/tokens.npy"]
)
def test_an_answer_to_no_case_is_refused(cli, suite, stray):
    answers(build_golden("one", budget=1), build_golden("three"), build_golden("default"))
    Path("o/notes.txt").touch()
    for folder in "golden", "golden/tree_build/one.kdtr":
        cli("check", folder, "--outputs", "o", "--case", "one", "--json", "o/report.json")
    Path("o", stray).parent.mkdir(parents=True, exist_ok=True)
    Path("o", stray).write_text('{"tokens": [1]}')
    assert f"{stray} answers no case" in cli("check", "golden", "--outputs", "o", status=2).stderr


@pytest.mark.parametrize("second", ["one.pt", "one/tokens.npy"])
def test_two_answers_to_a_case_are_an_error(cli, suite, second):
    answers(build_golden("one", budget=1))
    Path("o/tree_build/one").mkdir()
    Path("o/tree_build", second).touch()
    assert "ambiguous" in cli("check", "golden", "--outputs", "o", "--case=one", status=1).output


@pytest.mark.parametrize("suffix", ["KDTR", "npz", "json"])
def test_a_golden_in_any_format_is_a_case(check, cli, suite, suffix):
    for source, copy in ("one", "tree_build/one"), ("three", "four"):
        cli("convert", f"golden/tree_build/{source}.kdtr", f"golden/{copy}.{suffix}")
    np.savez("golden/mine.npz", **build_golden().inputs)
    assert check("golden", "--op", "tree_build", "--impl", "kdtr.reference").grades == ["exact"] * 3
    Path(f"golden/four.{suffix}").replace(f"golden/tree_build/one.{suffix}")
    assert "are both tree_build/one" in cli("check", "golden", status=2).stderr


def test_an_op_that_fails_a_trivial_case_has_a_verdict(check, suite, port):
    write_goldens(suite, [build_golden("root", budget=0)])
    flags = *port("tree_build", "assert False"), "--limit", "N=1", "--limit", f"B={10**30}"
    assert "no verdict" not in check("golden", *flags, status=1).last_line


def test_an_answer_may_repeat_its_inputs(cli, suite):
    answers(build_golden("one", budget=1))
    bundle = to_bundle(build_golden("three"))
    kdtr.save("o/tree_build/three.kdtr", {n.removeprefix("out/"): a for n, a in bundle.items()})
    cli("check", "golden", "--outputs", "o", "--strict")


def test_links_among_goldens_are_followed(cli, suite):
    Path(shutil.move("golden/tree_build", "far"), "loop").symlink_to(suite)
    (suite / "tree_build").symlink_to("../far")
    (suite / "up").symlink_to("..")
    Path("far/one.kdtr").rename("one.kdtr")
    Path("far/one.kdtr").symlink_to("../one.kdtr")
    (suite / "manifest.json").unlink()
    write_goldens(suite, [])
    assert len(json.loads((suite / "manifest.json").read_text())["sha256"]) == 3
    assert len(cli("check", "golden", "--list").output.split()) == 3
    for target in "nowhere", "broken":
        (suite / "broken").unlink(missing_ok=True)
        (suite / "broken").symlink_to(target)
        assert "broken link" in cli("check", "golden", "--list", status=2).stderr


@pytest.mark.parametrize("folder", ["golden", "golden/tree_build", "."])
def test_a_lost_case_is_refused_if_it_is_selected(cli, suite, folder):
    (suite / "tree_build/one.kdtr").unlink()
    write_goldens(suite, [step_golden()])
    assert "tree_build/one.kdtr, which is missing" in cli("check", folder, status=2).stderr
    with pytest.raises(kdtr.InputError, match="which is missing"):
        pytest_cases(folder=folder)
    cli("check", folder, "--list", "--case", "three")
    for damage in "", '{"sha256": {"tree', '{"sha256": 1}', "\0\0", "{}":
        (suite / "manifest.json").write_text(damage)
        assert "is damaged" in cli("check", folder, "--list", status=2).stderr
    (suite / "manifest.json").write_text('{"name": "another tool"}')
    cli("check", folder, "--list")


@pytest.mark.parametrize(("taken", "status"), [((), 2), ((0,), 2), ((0, 2), 0)])
def test_a_port_must_take_more_than_trivial_cases_of_each_op(cli, tmp_path, taken, status):
    write_goldens(Path("g"), [step_golden(), *(build_golden(f"b{n}", n) for n in range(4))])
    top = f"{TOP}\ngreedy_step = reference.greedy_step"
    port = write_port(tmp_path, f"if budget not in {taken}: raise Unsupported('no')", top)
    for target in ("--impl", port, "--save-outputs", "o"), ("--outputs", "o"):
        output = cli("check", "g", *target, status=status).output
        assert ("tree_build was not judged" in output) == bool(status)
