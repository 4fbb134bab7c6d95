"""Ports that were written apart from the mutants get the right words, or none."""

from itertools import count

import numpy as np
import pytest
from edited_ports import FLOAT32, PUSH_ORDER, port
from standard_goldens import goldens

from kdtr.check import diagnosis, matching
from kdtr.check.diagnosis import diagnose
from kdtr.fixtures.cache.params import Request, listed
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng

ONE_WORD = (
    '    return {\n        "num_nodes',
    '    visibility[..., 1:] = 0\n    return {\n        "num_nodes',
)
FIRST_CHILD = ("child = next_sibling[child]", "child = -1")
SLOT = ("prefix + np.maximum(sees.sum(axis=1) - 1, 0)", "prefix + nodes")
CAUSAL = ("= sees[node] &", "= (nodes <= node) &")
OWN_SCALE = ("visibility, num_nodes, scale\n", "visibility, num_nodes, q.shape[3] ** -0.5\n")


def golden_of(id):
    op, case = id.split("/")
    return goldens(op)[case]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("id", "edits", "words"),
    [
        ("tree_build/real-64", [("[b].tolist()", "[b, :, :8].tolist()")], "first 8 columns"),
        ("tree_build/min-score-equal", [("score <= min", "score < min")], "< for <="),
        ("verify_attn_gqa/window-4", [SLOT], "follows a node's slot"),
        ("verify_attn_gqa/nodes-33", [CAUSAL], "uses a causal mask"),
        ("verify_attn_mla/default", [OWN_SCALE], "1 / sqrt(head size)"),
        (
            "draft_topk/default",
            [("np.exp(shifted)", "np.exp(np.take_along_axis(shifted, ids, 2))")],
            "top k only",
        ),
        (
            "draft_topk/ties-float16",
            [('-rows, axis=2, kind="stable")', 'rows, axis=2, kind="stable")[..., ::-1]')],
            "ties to the higher id",
        ),
        (
            "target_pick/ties-float32",
            [("row.argmax()", "len(row) - 1 - row[::-1].argmax()")],
            "ties to the higher id",
        ),
        ("target_pick/all-options", [("max()) / temperature)", "max()))")], "temperature 1"),
        (
            "kv_compact/junk",
            [
                (
                    "old = prefix_len[b] + accepted_path[b, :length]",
                    "old = prefix_len[b] + np.arange(length)",
                )
            ],
            "moves nothing",
        ),
        (
            "kv_compact/type-float8-e4m3fn",
            [
                (
                    "    page_size = cache.shape[2]",
                    "    whole, cache, page_size = cache, cache[:1], cache.shape[2]",
                ),
                ('{"cache": cache}', '{"cache": whole}'),
            ],
            "first layer",
        ),
    ],
)
def test_the_first_diagnosis(id, edits, words, bare):
    golden = golden_of(id)
    outputs = port(*edits)(golden)
    if bare:
        outputs = {f.name: outputs[f.name] for f in golden.op.outputs if not f.optional}
    assert words in diagnose(golden, outputs)[0]


@pytest.mark.parametrize("habits", [[], [*PUSH_ORDER, *FLOAT32]])
def test_a_mask_bug_is_found_on_any_sound_tree(habits):
    golden = golden_of("tree_build/real-64")
    found = diagnose(golden, port(ONE_WORD, *habits)(golden))
    assert found == ["masks are wrong from node 32 on: one word a row?"]


def test_padding_is_ignored():
    golden = golden_of("tree_build/underfull")
    outputs = port(ONE_WORD)(golden)
    for name in outputs.keys() - {"num_nodes"}:
        outputs[name][:, 40:] = 5
    assert "one word a row" in diagnose(golden, outputs)[0]


@pytest.mark.parametrize(
    ("id", "edits"),
    [
        ("tree_build/crafted-tie-set", PUSH_ORDER),
        ("tree_build/crafted-float32-set", FLOAT32),
        ("tree_accept/every-path", [FIRST_CHILD]),
        ("target_pick/sampled-masked-float32", [('side="right"', 'side="left"')]),
    ],
)
def test_one_case_that_several_mutants_explain_gets_no_diagnosis(id, edits):
    golden = golden_of(id)
    assert diagnose(golden, port(*edits)(golden)) == []


def test_a_passing_tree_is_not_told_of_a_bug():
    golden = golden_of("tree_build/real-64")
    outputs = port(("score - row[best.rank]", "score"))(golden)
    bare = {name: outputs[name] for name in ("num_nodes", "tokens", "parents")}
    evidence = diagnosis.Evidence()
    answer = evidence.add(golden, bare, golden.op.judge(golden, bare, False).grade)
    assert answer.grade == "valid"
    assert "without subtracting" in evidence.diagnose(answer)[0]
    assert evidence.diagnose(answer, passed=True) == ()


@pytest.mark.parametrize("op", OPS)
def test_a_right_answer_and_an_unknown_bug_get_none(op):
    golden = goldens(op)["default"]
    outputs = port()(golden)
    assert diagnose(golden, outputs) == []
    names = "tokens", "proposed", "output", "top_token_ids", "target_predict", "cache"
    names += "conv_state", "state"
    name = next(name for name in names if name in outputs)
    outputs[name][-1, 0] += 3
    assert diagnose(golden, outputs) == []


def test_one_request_that_a_mutant_does_not_explain_rules_it_out():
    golden = golden_of("tree_accept/every-path")
    outputs = port(FIRST_CHILD)(golden)
    outputs["proposed"][-1, 0] = np.int32(-5)
    assert diagnose(golden, outputs) == []


def test_no_mutant_answers_a_case_of_many_tiny_requests(monkeypatch):
    params = listed((Request(0, (0, 2)),) * (diagnosis.MOST_REQUESTS + 1), 3, 1, (2,), 1)
    golden = OPS["kv_compact"].golden("many", "", params.inputs(Rng(0)))
    monkeypatch.setattr(matching, "answer", lambda *_: pytest.fail("a mutant ran"))
    assert diagnose(golden, {"cache": golden.inputs["cache"]}) == []


def test_a_search_that_runs_out_of_time_names_nothing(monkeypatch):
    golden, tried = golden_of("kv_compact/default"), []
    monkeypatch.setattr(diagnosis, "process_time", count(0, diagnosis.SEARCH_SECONDS / 4).__next__)
    monkeypatch.setattr(matching, "answer", lambda each, _: tried.append(each) or each.run(golden))
    assert diagnose(golden, {"cache": golden.inputs["cache"]}) == []
    assert 0 < len(tried) <= 5


def test_a_cut_tail_is_not_blamed_on_one_rule():
    (mutant,) = (each for each in OPS["target_pick"].mutants() if each.name == "top-50")
    assert mutant.diagnosis.endswith("a top-k, top-p or min-p cut?")
