"""A fault is located without a mutant. Each port is the example with a line changed."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from edited_ports import SOURCE, port
from standard_goldens import goldens

from kdtr import container
from kdtr.check.locate.conditions import only_when
from kdtr.check.locate.declared import derived
from kdtr.check.locate.facts import Facts, facts_of
from kdtr.check.locate.places import Errors, copied_row, errors_of, how, where
from kdtr.check.matching import Answer
from kdtr.cli import main
from kdtr.fixtures.attention import params as attention
from kdtr.fixtures.attention.inputs import fills
from kdtr.fixtures.bundles import write_goldens
from kdtr.fixtures.cache.params import Request, listed
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.verdict import Grade

SINKS = (
    "sinks.reshape(kv_heads, -1, 1)",
    "sinks[: len(sinks) // kv_heads].reshape(1, -1, 1) + np.zeros((kv_heads, 1, 1))",
)
ROOT_BIAS = "total + bias\n", "total + bias * (node > 0)\n"
LOST_CARRY = "page_table[b, old // page_size]", "page_table[b, new // page_size]"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, edit=None, command="check", status=1):
        if edit:
            assert edit[0] in SOURCE
            Path("port.py").write_text(SOURCE.replace(*edit))
        target = [] if "--outputs" in arguments else ["--impl", "port.py"]
        words = [command, *arguments, *target, "--json", "report.json"]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output, json.loads(Path("report.json").read_text())

    return invoke


# The op, its cases, the edit, the conditions, and words of the place.
BUGS = {
    "bias": ("verify_conv", "*", ROOT_BIAS, ["bias is given"], "only at depth 0"),
    "sinks": ("verify_attn_gqa", "*sinks*", SINKS, ["H_kv >= 2"], "heads from 1 on"),
    "long rows": (
        "draft_topk",
        "vocabulary-*",
        ("np.exp(shifted).sum", "np.exp(shifted[..., :512]).sum"),
        ["V > 512"],
        "only in top_log_probs",
    ),
    "slot 0": (
        "commit_conv",
        "*",
        (
            ":length]:\n            history",
            ": length * (state_slots[b] > 0)]:\n            history",
        ),
        ["state_slots holds 0"],
        "only at slot 0",
    ),
    "a count, and not its limit": (
        "commit_conv",
        "*",
        (":length]:\n            history", ": min(length, 16)]:\n            history"),
        ["commit_len > 16"],
        "",
    ),
    "lost carry": ("kv_compact", "default", LOST_CARRY, [], "should get cache["),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "lost carry")) for name in BUGS]
)
def test_a_fault_is_located_and_its_plain_case_fails_only_that_port(run, name):
    op, cases, edit, conditions, place = BUGS[name]
    output, report = run("--op", op, "--case", cases, edit=edit)
    assert report["groups"][0]["only_when"] == conditions
    assert place in (report["groups"][0]["where"] or "")
    assert "plain case: with " in output
    assert "copied: " not in output.partition("plain case: ")[0]
    (saved,) = Path("kdtr-failures").glob("*/*.kdtr")
    assert max(np.size(each) for each in container.load(saved).values()) <= 513
    run("kdtr-failures")
    run("kdtr-failures", edit=("import math", "import math"), status=0)


def test_a_bound_that_new_draws_break_is_weakened(run, monkeypatch):
    # Without shrinking, these cases alone would put the bound at 4,096.
    monkeypatch.setattr("kdtr.check.locate.Shrinker.shrink", lambda _: None)
    monkeypatch.setattr("kdtr.check.locate.conditions.CHANCE", 0.5)
    monkeypatch.setattr("kdtr.check.locate.facts._note_values", lambda *_: None)
    edit = "total + bias\n", "total + bias * (np.arange(len(bias)) < 512)\n"
    names = "bias", "bias-8192", "root-only*", "padded-requests", "junk", "x-B1-*"
    _, report = run(*(f"--case=verify_conv/{name}" for name in names), edit=edit)
    assert "C > 512" in report["groups"][0]["only_when"]


def test_derived_quantities_count_only_what_is_read():
    arrays = {
        "page_table": np.array([[5, 1, 2, 0], [5, 1, 3, 0], [5, 1, 2, 0]]),
        "prefix_len": np.array([6, 6, 6]),
        "num_nodes": np.array([2, 1, 0]),
    }
    for window, keys, shared in (100, [8, 7, 0], [2, 2, 0]), (4, [5, 4, 0], [1, 1, 0]):
        found = derived(arrays | {"window": np.array(window)}, page_size=2)
        assert (found["keys read"].tolist(), found["shared pages"].tolist()) == (keys, shared)


def test_a_row_from_an_overwritten_source_is_not_called_unchanged():
    inputs = listed([Request(0, (1, 0))], 2, 1, (2,), 1).inputs(Rng(0))
    golden = OPS["kv_compact"].golden("swap", "", inputs)
    first, second = inputs["page_table"][0, :2]
    cache = inputs["cache"].copy()
    cache[:, first] = cache[:, second]
    text = copied_row([Answer(golden, {"cache": cache}, Grade.WRONG)])
    assert text.endswith("node 0), but holds what this call writes there")


def test_an_output_is_not_cleared_by_a_wrong_length():
    golden = goldens("tree_accept")["default"]
    outputs = {name: array.copy() for name, array in golden.outputs.items()}
    outputs["commit_len"] -= 1
    assert "only in commit_len" in where([errors_of(Answer(golden, outputs, Grade.WRONG))], [])
    outputs["proposed"][0, outputs["commit_len"][0]] = -1
    assert "only in" not in where([errors_of(Answer(golden, outputs, Grade.WRONG))], [])


def test_no_time_left_means_no_further_call(run, monkeypatch):
    monkeypatch.setattr("kdtr.check.diagnosis.SECONDS", 0)
    output, _ = run("--case", "kv_compact/default", edit=LOST_CARRY)
    assert "plain case" not in output
    assert "diagnosis" not in output


def test_a_plain_case_replaces_no_file(run):
    run("--case", "kv_compact/default", edit=LOST_CARRY)
    (saved,) = Path("kdtr-failures").glob("*/*.kdtr")
    saved.write_text("mine")
    assert "saved: no" in run("--case", "kv_compact/default")[0]
    assert saved.read_text() == "mine"


def test_a_passing_run_is_not_looked_into(run, monkeypatch):
    monkeypatch.setattr("kdtr.check.locate.facts_of", lambda *_: pytest.fail("it was"))
    run("--case", "kv_compact/default", edit=("import math", "import math"), status=0)
    assert not Path("kdtr-failures").exists()


def test_saved_outputs_are_located_without_a_call(run):
    Path("o/verify_conv").mkdir(parents=True)
    for golden in goldens("verify_conv").values():
        container.save(f"o/{golden.id}.kdtr", port(ROOT_BIAS)(golden))
    output, report = run(
        "--outputs", "o", *(f"--case=verify_conv/{n}" for n in goldens("verify_conv"))
    )
    assert (report["groups"][0]["only_when"], report["groups"][0]["where"]) == (
        ["bias is given"],
        "only at depth 0",
    )
    assert "seen only when: bias is given" in output


def test_stress_locates_its_failure(run):
    _, report = run("--op", "verify_conv", "--examples", "60", edit=ROOT_BIAS, command="stress")
    assert report["groups"][0]["only_when"] == ["bias is given"]


@pytest.mark.parametrize(
    ("failing", "probes", "conditions"),
    [
        (range(38, 40), [], ()),  # two failures may be the largest cases by chance
        (range(17, 40), [], ("N > 16",)),
        (range(38, 40), [(33, True), (32, False)], ("N > 32",)),
        (range(17, 40), [(1, True)], ()),
        (range(38, 40), [(4, False)], ()),  # too far below to test the bound
        (range(38, 40), [(32, False), (37, False)], ("N > 32",)),  # other values may fail at 33
    ],
)
def test_a_condition_needs_evidence(failing, probes, conditions):
    cases = [(Facts(ranges={"N": (n, n)}), n in failing) for n in range(1, 40)]
    probed = [(Facts(ranges={"N": (n, n)}), fails, "N") for n, fails in probes]
    assert tuple(each.text for each in only_when(cases, probed)[0]) == conditions


@pytest.mark.parametrize(
    ("edit", "grade"),
    [
        (("0) * scale", "0) * scale * 1.004"), "wrong"),
        (
            (
                "0) * scale",
                "0) * scale\n            scores = scores.astype(q.dtype).astype(np.float32)",
            ),
            "valid",
        ),
    ],
)
def test_only_rounding_is_valid_in_attention(run, edit, grade):
    _, report = run("--case", "verify_attn_mla/tiny-bfloat16", edit=edit)
    assert [case["grade"] for case in report["cases"]] == [grade]


def test_a_lost_key_is_not_valid_in_a_port_without_float32(run):
    # The scores are so large that their rounding could explain the loss of any one key.
    inputs = attention.listed((16,), 1, fills.shifted(120), **attention.gqa(1, 1, 128)).inputs(
        Rng(0)
    )
    write_goldens(Path("golden"), [OPS["verify_attn_gqa"].golden("large", "", inputs)])
    edit = "0) * scale", "0) * scale\n            scores[..., 15:16] = -np.inf"
    output, _ = run("golden", "--pin=q=bfloat16", "--require=valid", edit=edit)
    assert "it fails too with scores of 0" in output


def test_a_length_that_fills_its_pages_is_named():
    cases = []
    for prefix in range(1, 100):
        inputs = attention.listed((prefix,), 1 + prefix % 3, **attention.gqa(1, 1, 2)).inputs(
            Rng(0)
        )
        cases.append((facts_of(OPS["verify_attn_gqa"].golden("", "", inputs)), prefix % 16 == 0))
    assert [each.text for each in only_when(cases, [])[0]] == ["prefix_len is a multiple of 16"]


def test_small_errors_among_gross_ones_are_not_valid_in_saved_outputs(run):
    Path("o/verify_attn_mla").mkdir(parents=True)
    for name in "bfloat16", "float32", "huge-scores":
        golden = goldens("verify_attn_mla")[f"tiny-{name}"]
        container.save(f"o/{golden.id}.kdtr", port(("0) * scale", "0) * scale * 1.004"))(golden))
    cases = [f"--case=verify_attn_mla/{path.stem}" for path in Path("o").glob("*/*")]
    assert (
        run("--outputs", "o", "--case", "verify_attn_mla/tiny-bfloat16")[1]["counts"]["valid"] == 1
    )
    assert run("--outputs", "o", *cases)[1]["counts"]["wrong"] == 3


def test_wrong_values_are_described_only_if_every_failure_has_them():
    def errors(**traits):
        return Errors({}, {}, traits, 100, None)

    both = errors(tokens=["is 0"], num_nodes=["is 26"])
    assert how([both, errors(tokens=["is 0"])], []) == "each wrong entry of tokens is 0"
