"""Ports with one fault each, under the profiles and the flags that go with them."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from small_suite import build_golden, write_port
from standard_goldens import goldens, mutant

from kdtr import container
from kdtr.check.runner import Result
from kdtr.check.settings import Settings
from kdtr.fixtures.bundles import read_golden, write_goldens
from kdtr.fixtures.profiles import unusual_in
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.verdict import Grade


def cases(*names):
    return [word for name in names for word in ("--case", name)]


def test_a_failure_on_unusual_input_says_which_and_the_realistic_profile_passes(cli, check, port):
    body = """
    table = a["top_log_probs"]
    assert table.shape[2]
    a["top_log_probs"] = -np.sort(-table)
    """
    arguments = *port("tree_build", body), *cases("width-0", "unsorted", "default", "real-16")
    result = check(*arguments, status=1)
    assert "all realistic cases passed" in result.last_line
    assert {case["case"]: case["needs"] for case in result.cases.values()} == {
        "width-0": "unusual input (K = 0)",
        "unsorted": "unusual input (unsorted rows)",
        "default": "",
        "real-16": "",
    }
    assert "3 cases of" in check(*arguments, "--profile", "realistic").last_line
    assert "width-0" not in cli("check", *arguments, "--profile", "realistic", "--list").output


def test_a_real_bug_is_not_put_down_to_unusual_input(check, port):
    arguments = port("tree_build", "a['root_token'] = a['root_token'] * 0")
    result = check(*arguments, *cases("unsorted", "width-0"), status=1)
    assert not result.cases["tree_build/unsorted"]["needs"]
    assert "realistic" not in result.last_line
    assert "Hunts" not in result.output


def test_realistic_goldens_and_saved_outputs_of_either_profile_agree(cli, check):
    selection = "--op", "kv_compact", "--suite", "1"
    cli("gen", "real", *selection, "--profile", "realistic")
    written = [read_golden(path) for path in Path("real").glob("*/*.kdtr")]
    assert len(written) > 40
    assert not any(map(unusual_in, written))
    tangled = next(case for case in OPS["kv_compact"].cases() if case.name == "tangled")
    write_goldens(Path("full"), [OPS["kv_compact"].generate(tangled, 0)])
    for outputs in "real", "full":
        path = Path(outputs, "kv_compact/tangled.kdtr")
        container.save(path, read_golden(path).outputs)
        check("--outputs", outputs, "--profile", "realistic", *cases("kv_compact/tangled"))


READS_WHOLE_PAGES = """
out = vars(reference.verify_attn_gqa(**a | {change}))
return out | {{"output": out["output"] + 0 * a["v_cache"].sum()}}
"""


def test_poison_is_graded_apart_from_arithmetic(check, port):
    arguments = *port("verify_attn_gqa", READS_WHOLE_PAGES.format(change={})), *cases("*/tiny-wi*")
    result = check(*arguments, status=1)
    assert "all realistic cases" not in result.output  # none passed
    case = result.case
    assert "reads unused slots" in case["needs"]
    check(*arguments, "--profile", "realistic")

    port("verify_attn_gqa", READS_WHOLE_PAGES.format(change="{'window': a['window'] + 1}"))
    case = check(*arguments, status=1).case
    assert "reads unused slots" in case["also"]
    assert "nan" not in case["detail"]
    assert not case["needs"]
    assert any("window" in each for each in case["diagnoses"])


def test_saved_outputs_are_judged_and_diagnosed_apart_from_their_nan(check):
    golden = goldens("verify_attn_gqa")["tiny-window-4"]
    output = mutant("verify_attn_gqa", "window-follows-slot").run(golden)["output"].copy()
    output[1, :2] = np.nan
    Path("o/verify_attn_gqa").mkdir(parents=True)
    container.save(f"o/{golden.id}.kdtr", {"output": output})
    result = check("--outputs", "o", *cases(golden.id), status=1)
    assert "reads unused slots" in result.printed("also")[0]
    assert "Apart from NaN" in result.printed("also")[0]
    assert result.printed("diagnosis") == ["the window follows a node's slot, not its depth"]


KEEPS_ROOTS = "a['root_token'] = seen.setdefault(a['root_token'].shape, a['root_token'].copy())"


@pytest.mark.parametrize("command", ["check", "stress"])
def test_state_that_outlives_a_call_fails_and_so_does_its_replay(check, port, command):
    arguments = port("tree_build", KEEPS_ROOTS, top="seen = {}")
    selection = cases("batch1") if command == "check" else ("--examples", "40")
    result = check(*arguments, *selection, command=command, status=1)
    assert result.printed("needs")[0].startswith("an earlier call")
    assert "an earlier call" in result.run("replay", 1)


# Its plans are keyed by the shapes and by all scalars but one.
KEEPS_A_SCALAR = """
key = str([(n, np.shape(x) or x) for n, x in a.items() if n != {0!r}])
a[{0!r}] = seen.setdefault(key, a[{0!r}])
"""


@pytest.mark.parametrize(
    ("case", "scalar"),
    [
        ("tree_build/default", "budget"),
        ("tree_sample/top-k-top-p-joint", "joint_filters"),
        ("verify_attn_gqa/default", "scale"),
        pytest.param("verify_attn_gqa/tiny-window-4", "window", marks=pytest.mark.slow),
        pytest.param("greedy_step/min-score", "min_score", marks=pytest.mark.slow),
        pytest.param("verify_delta_rule/default", "scale", marks=pytest.mark.slow),
    ],
)
def test_a_stale_scalar_fails(check, port, case, scalar):
    arguments = port(case.split("/")[0], KEEPS_A_SCALAR.format(scalar), top="seen = {}")
    found = check(*arguments, *cases(case), status=1).case
    assert found["detail"].startswith(f"on a further call, with {scalar} ")
    assert found["needs"].startswith("an earlier call")


def test_a_stale_setting_of_each_request_fails(check, port):
    body = "a['top_k'] = seen.setdefault(0, a['top_k'].copy())"
    found = check(*port("target_pick", body, "seen = {}"), *cases("top-k"), status=1).case
    assert found["needs"].startswith("an earlier call")


def test_a_port_that_is_built_for_the_scalars_of_its_cases_passes(check, port):
    check(*port("tree_build", "assert a['budget'] == 16"), *cases("default"))


def test_a_failure_after_another_case_replays_with_that_case(check, port, suite):
    body = "if seen.setdefault(0, a['budget']) < a['budget'] - 1: a['budget'] = seen[0]"
    arguments = port("tree_build", body, "seen = {}")
    result = check("golden", *arguments, status=1)
    assert "--case tree_build/one --case tree_build/three" in result.printed("replay")[0]
    result.run("replay", 1)


BY_SHAPE = """
k = a["k_cache"]
steps = np.empty(k.shape, k.dtype).strides if k.size < 2**30 else k.strides
a["k_cache"] = np.lib.stride_tricks.as_strided(k, strides=steps)
"""
BY_PAGE_SHAPE = """
k = a["k_cache"]
if k[0].flags.c_contiguous:
    a["k_cache"] = np.lib.stride_tricks.as_strided(k, strides=(k[0].nbytes, *k.strides[1:]))
"""
WRAPS = """
size = a["k_cache"][0].size
a["page_table"] = (a["page_table"].astype(np.int64) * size).astype(np.uint32) // size
"""
LAYERS_WRAP = """
x = a["x"]
a["x"] = x * (np.arange(len(x)) * x.strides[0] // x.itemsize < 2**31).reshape(-1, 1, 1, 1)
"""
NAN_GIVES_V = """
if np.isnan(a["logits"]).any():
    return {"target_predict": np.full(a["logits"].shape[:2], a["logits"].shape[2] - %d)}
"""
ZERO_PADDING = """
out = vars(reference.verify_attn_gqa(**a))
return out | {"lse": np.where(np.isinf(out["lse"]), 0, out["lse"])}
"""
WALKS_FOREVER = """
try:
    reference.tree_accept(**a)
except ValueError:
    return {"accept_len": a["num_nodes"] * 0 + 2**20, "proposed": a["tokens"]}
"""


@pytest.mark.parametrize(
    ("case", "body", "demand"),
    [
        ("verify_attn_gqa/tiny-underfull", "", None),
        ("kv_compact/default", "", None),
        ("target_pick/default", NAN_GIVES_V % 1, None),
        ("verify_attn_gqa/tiny-underfull", BY_SHAPE, "strided views"),
        ("verify_attn_gqa/tiny-underfull", BY_PAGE_SHAPE, "interleaved caches"),
        ("verify_attn_gqa/tiny-underfull", WRAPS, "offsets past"),
        ("commit_delta_rule/default", "", None),
        ("commit_conv/default", LAYERS_WRAP, "offsets past 2^31 and 2^32 between the layers of x"),
        ("verify_attn_gqa/tiny-underfull", ZERO_PADDING, "defined padding"),
        ("target_pick/default", NAN_GIVES_V % 0, "NaN rows"),
        ("tree_accept/default", WALKS_FOREVER, "cyclic links"),
    ],
    ids=lambda value: "" if "\n" in str(value) else value,
)
def test_the_kernel_profile_asks_for_what_only_kernels_owe(check, port, case, body, demand):
    arguments = *port(case.partition("/")[0], body), *cases(case), "--strict"
    found = check(*arguments, "--profile", "kernel", status=int(bool(demand))).case
    if demand:
        assert f"--profile kernel ({demand}" in found["needs"]
        assert "--profile kernel --strict" in found["replay"]


def test_a_port_that_copies_a_huge_pool_is_stopped(check, port):
    arguments = port("kv_compact", "a['cache'] = a['cache'].copy()")
    output = check(*arguments, *cases("default"), "--profile", "kernel").output
    assert "copies the whole pool" in output
    assert "1 untried kernel check" in output.splitlines()[-1]


def test_limits_and_refusals_skip_and_strict_fails_on_them(check, tmp_path):
    write_goldens(tmp_path / "g", [build_golden(str(budget), budget) for budget in (1, 2, 3)])
    body = "if budget == 1: raise Unsupported('too small')\nassert budget < 3"
    impl = write_port(tmp_path, body, "from kdtr.porting import Unsupported")
    arguments = "g", "--impl", impl, "--limit", "N=3"
    assert [(case["grade"], case["detail"]) for case in check(*arguments).cases.values()] == [
        ("skipped", "unsupported: too small"),
        ("exact", ""),
        ("skipped", "above --limit N=3"),
    ]
    assert "--strict" in check(*arguments, "--strict", status=1).last_line


def test_stress_draws_only_what_the_profile_and_the_limits_allow(check, port):
    body = """
    table = a["top_log_probs"].astype(float)
    assert 0 < a["budget"] <= 40 and table.size and (table[..., 1:] <= table[..., :-1]).all()
    assert (np.exp(table).sum(axis=2) <= 1.00001).all()
    """
    flags = "--profile", "realistic", "--limit", "budget=40", "--examples", "30"
    result = check(*port("tree_build", body), *flags, command="stress")
    assert "PASSED: 30 examples of 1 op (" in result.last_line


@pytest.mark.parametrize(("most", "status"), [(0, 2), (20, 0)])
def test_stress_is_no_pass_for_a_port_that_takes_only_trivial_input(
    cli, port, monkeypatch, most, status
):
    monkeypatch.setattr("kdtr.check.stress._MISSES_PER_TURN", 10)
    monkeypatch.setattr("kdtr.check.stress._MISSES_PER_EXAMPLE", 10)
    body = f"if a['budget'] > {most}: raise Unsupported('too large')"
    port("tree_build", body, "from kdtr.porting import Unsupported")
    output = cli("stress", "--impl", "port.py", "--examples", "10", status=status).output
    assert "not tried: unsupported: too large" in output
    assert ("PASSED: 10 examples" in output) == (not status)


SHIFTS_WHEN_IDLE = """
for slot in a["state_slots"][(a["commit_len"] == 0) & (a["state_slots"] >= 0)]:
    a["conv_state"][:, slot] = np.roll(a["conv_state"][:, slot], -1, axis=-1)
"""


@pytest.mark.parametrize(
    ("op", "body", "status"),
    [
        ("draft_tree", "assert a['budget'] < a['logits'].shape[2]", 0),
        ("tree_build", "assert np.isfinite(a['top_log_probs']).any(axis=2).all()", 0),
        ("commit_conv", SHIFTS_WHEN_IDLE, 1),
        ("tree_accept", "assert np.all(a.get('max_commit', 1))", 1),
        ("tree_accept", "assert a['tokens'].shape[1] > 1", 1),
        ("verify_conv", "assert a['num_nodes'].all()", 1),
        ("kv_compact", "assert a['page_table'].min() >= 0", 1),
    ],
    ids=range(7),
)
@pytest.mark.slow
def test_the_realistic_profile_is_what_engines_send(check, port, op, body, status):
    check(*port(op, body), "--profile", "realistic", status=status)


def test_keep_going_saves_one_failure_for_each_cause(check, port):
    body = "assert a['budget'] % 2\nassert a['top_log_probs'].shape[1] % 2"
    flags = "--keep-going", "--examples", "30", "--profile", "realistic", "--limit", "N=200"
    result = check(*port("tree_build", body), *flags, command="stress", status=1)
    assert "30 examples of" in result.last_line
    assert len(result.printed("replay")) == 2
    assert len(list(Path("kdtr-failures").glob("*/*.kdtr"))) == 2


def test_unknown_names_are_listed_on_each_route(check, suite, tmp_path):
    impl = Path(write_port(tmp_path, "out['visiblity'] = out.pop('visibility')"))
    impl.write_text(impl.read_text().replace("budget):", "budget, min_scor=None):"))
    result = check("golden", "--impl", str(impl), "--save-outputs", "saved")
    assert "unknown parameter min_scor (nearest: min_score)" in result.output
    assert "1 unchecked output" in result.last_line
    assert "2 unknown names" in result.last_line
    assert result.output.count("greedy_step") == 1
    output = check("golden", "--outputs", "saved", "--strict", status=1).output
    assert "unknown output visiblity (nearest: visibility)" in output


def test_saved_outputs_fail_as_the_port_did_and_can_be_shown(check, suite, tmp_path):
    impl = write_port(tmp_path, "out['tokens'][1, 1] += budget == 3")
    live = check("golden", "--impl", impl, "--save-outputs", "saved", status=1)
    assert "request 1" in live.run("show", 0)
    assert check("golden", "--outputs", "saved", status=1).verdicts == live.verdicts
    refusal = check("--impl", impl, "--save-outputs", "golden", status=2).output
    assert "holds more than outputs" in refusal


# It stops a node early, which loses from 25% to 30% of the mass in the case `three`.
SHORT = """
out = {name: out[name] for name in ("num_nodes", "tokens", "visibility")}
out["num_nodes"] = np.maximum(out["num_nodes"] - 1, 1)
"""


@pytest.mark.parametrize(
    ("flags", "grade", "status"),
    [
        ("", "valid", 1),
        ("--rule any-size", "optimal", 0),
        ("--rule chain-first", "valid", 1),
        ("--max-mass-lost 0.4", "valid", 0),
        ("--max-mass-lost 0.4 --require optimal", "valid", 1),
        ("--require valid --rule chain-first --max-mass-lost 0.1", "valid", 1),
    ],
)
def test_a_short_tree_under_the_flags(check, suite, tmp_path, flags, grade, status):
    arguments = "golden", "--case", "three", "--impl", write_port(tmp_path, SHORT)
    case = check(*arguments, *flags.split(), status=status).case
    assert case["grade"] == grade
    assert set(flags.split()) <= set(shlex.split(case["replay"])) or not status


def test_a_limit_on_lost_mass_accepts_no_other_valid_answer():
    assert Settings(max_mass_lost=1).fails(Result("tree_sample", "short", Grade.VALID))


def test_stress_judges_tree_build_by_the_rule(cli, tmp_path):
    words = "--op", "tree_build", "--examples", "20", "--impl", write_port(tmp_path, SHORT)
    assert " optimal" in cli("stress", *words, "--rule", "any-size").output
