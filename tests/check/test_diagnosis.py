"""A diagnosis is right or absent, on ports that were written apart from the mutants.

Each port is the example with a line or two changed. It answers its op's smaller cases, as in
`kdtr check`. Every diagnosis must hold the port's words, and a port without words must get none.
"""

from itertools import count

import numpy as np
import pytest
from edited_ports import FLOAT32, PUSH_ORDER, port
from judging import diagnose, on_torch, size, weighed
from small_suite import ROOT
from standard_goldens import goldens, mutant, pairwise_goldens

from kdtr.check import diagnosis, matching
from kdtr.fixtures.cache.params import Request, listed
from kdtr.fixtures.profiles import unusual_in
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng

MOST_ELEMENTS = 17_000
MOST_ASKED = 6
BUILT = '    return {\n        "num_nodes'
WEIGHTS = "weights = np.exp(scores - top)"
SEES = "sees = (visibility[b, :count][:, nodes // 32] >> (nodes % 32)) & 1 == 1"
MOVE = "        rows = cache[:, page_table[b, old // page_size], old % page_size]\n"


def after_build(line):
    return BUILT, f"    {line}\n{BUILT}"


def merged(starts, weight):
    """Splits of the keys, each normalised alone, and merged by a `weight` of their `lses`."""
    lines = (
        f"part = np.searchsorted({starts}, np.arange(len(slots)), side='right')",
        "part = part == np.unique(part)[:, None]",
        "sums = np.exp(scores - top) @ part.T.astype(np.float32)",
        "lses = np.log(sums)",
        f"weights = np.exp(scores - top) * (np.nan_to_num({weight} / sums) @ part)",
    )
    return WEIGHTS, "\n            ".join(lines)


SLOTS_AS_PAGES = (
    MOVE + "        cache[:, page_table[b, new // page_size], new % page_size] = rows",
    "        old, new = (page_table[b, x // page_size] * page_size + x % page_size\n"
    "                    for x in (old, new))\n"
    "        ok = np.maximum(old, new) < cache.shape[1]\n"
    "        cache[:, new[ok], 0] = cache[:, old[ok], 0]",
)
UNCOUNTED = ("num_nodes[b] = node + 1", "num_nodes[b] += top_token_ids[b, *candidate[2:]] != 0")
DENSE_STRIDE = (
    SEES,
    "every = np.arange(q.shape[1])\n"
    "        dense = (visibility[b][:, every // 32] >> (every % 32)) & 1 == 1\n"
    "        sees = dense.ravel()[: count * count].reshape(count, count)",
)
WORD_STRIDE = (
    "visibility[b, :count][:, nodes // 32]",
    "visibility[b].ravel()[nodes[:, None] * -(-count // 32) + nodes // 32]",
)
ONE_WORD = after_build("visibility[..., 1:] = 0")
FIRST_CHILD = ("child = next_sibling[child]", "child = -1")
OWN_SCALE = ("visibility, num_nodes, scale\n", "visibility, num_nodes, q.shape[3] ** -0.5\n")

PORTS = {
    "tree_build": {
        "push order": ("ties by push order: harmless", *PUSH_ORDER),
        "float32": ("sums scores in float32: harmless", *FLOAT32),
        "root in budget": ("counts the root", ("range(1, budget + 1)", "range(1, budget)")),
        "token 0 uncounted": ("nodes with token 0", UNCOUNTED),
        "8 columns": ("first 8 columns", ("[b].tolist()", "[b, :, :8].tolist()")),
        "strict min_score": ("< for <=", ("score <= min", "score < min")),
        "strict in float32": ("< for <=", ("score <= min", "score < min"), *FLOAT32, *PUSH_ORDER),
        "8 columns in float32": (
            "first 8 columns",
            *FLOAT32,
            ("in top_log_probs[b]", "in top_log_probs[b, :, :8]"),
            *PUSH_ORDER,
        ),
        "own entry kept": ("without subtracting", ("score - row[best.rank]", "score")),
        "one mask word": ("one word a row", ONE_WORD, *PUSH_ORDER),
        "depth from 0": ("one too low", ("= candidate.row + 1", "= candidate.row")),
        "stops at -inf": (
            "score -inf: harmless",
            ("if not frontier:", "if not frontier or max(scores) == -math.inf:"),
        ),
        "stops early": (None, ("if not frontier:", "if not frontier or max(scores) < -2.5:")),
        "5 columns": (None, ("[b].tolist()", "[b, :, :5].tolist()")),
        "6 rows": (None, ("[b].tolist()", "[b, :6].tolist()")),
        "even budget": (None, ("range(1, budget + 1)", "range(1, budget // 2 * 2 + 1)")),
        "first row's tokens": (
            "top_token_ids at index 0 of D",
            ("ids[b, candidate.row,", "ids[b, 0,"),
        ),
        "sibling as parent": (None, ("Candidate(best.parent, node,", "Candidate(node, -1,")),
        "last root": (None, ("tokens[:, 0] = root_token", "tokens[:, 0] = root_token[::-1]")),
    },
    "tree_accept": {
        "first child": ("only the first child", FIRST_CHILD),
        "no stops": ("past a stop token", ("stopped = token in stops", "pass")),
        "no limit": ("past max_commit", ("else max_commit[b]", "else slots")),
        "by depth": ("at the depth", ("predict[b, node]", "predict[b, accept_len[b] - 1]")),
        "root's prediction": ("at index 0 of N", ("predict[b, node]", "predict[b, 0]")),
        "root alone": (None, ("if num_nodes[b] > 0 and", "if num_nodes[b] > 1 and")),
        "12 bits": (None, ("tokens[child] == wanted", "tokens[child] % 4096 == wanted")),
        "last limit": (
            "max_commit at the last index of B",
            ("else max_commit[b]", "else max_commit[-1]"),
        ),
        "odd children": (None, ("== wanted:", "== wanted and child % 2:")),
    },
    "verify_attn_gqa": {
        "slot window": ("follows a node's slot", ("np.maximum(sees.sum(axis=1) - 1, 0)", "nodes")),
        "causal": ("causal mask, not", ("= sees[node] &", "= (nodes <= node) &")),
        "word stride": ("wrong row stride", WORD_STRIDE),
        "dense stride": ("wrong row stride", DENSE_STRIDE),
        "base-2 cascade": ("base 2", merged("[len(slots) - count]", "np.exp2(lses)")),
        "base-2 halves": ("base 2", merged("[len(slots) // 2]", "sums ** 1.442695")),
        "exp2": ("without folding", (WEIGHTS, "weights = np.exp2(scores - top)")),
        "half scale": (None, ("0) * scale", "0) * scale / 2")),
        "keys as values": ("k_cache in place of v_cache", ("v_cache[where]", "k_cache[where]")),
        "root's query": ("q at index 0 of N", ("q[b, node].astype", "q[b, 0].astype")),
        "first key lost": (
            None,
            ("if not allowed.any()", "allowed[0] = False\n            if not allowed.any()"),
        ),
    },
    "verify_attn_mla": {"own scale": ("1 / sqrt(head size)", OWN_SCALE)},
    "draft_topk": {
        "top k normalised": (
            "top k only",
            ("np.exp(shifted)", "np.exp(np.take_along_axis(shifted, ids, 2))"),
        ),
        "last of ties": (
            "ties to the higher id: harmless",
            ('-rows, axis=2, kind="stable")', 'rows, axis=2, kind="stable")[..., ::-1]'),
        ),
        "no normaliser": (None, (" - log_sums\n", "\n")),
        "log10": (None, ("np.log(np.exp(shifted)", "np.log10(np.exp(shifted)")),
        "by size": (None, ("argsort(-rows", "argsort(-abs(rows)")),
    },
    "target_pick": {
        "last of ties": (
            "ties to the higher id",
            ("row.argmax()", "len(row) - 1 - row[::-1].argmax()"),
        ),
        "no temperature": ("temperature 1", ("max()) / temperature)", "max()))")),
        "reversed draw": (None, ("uniform[b, node] * sums", "uniform[b, node] ** 2 * sums")),
        "half a row": (None, ("row.argmax()", "row[: len(row) // 2 + 1].argmax()")),
    },
    "kv_compact": {
        "nothing moved": ("moves nothing", ("+ accepted_path[b, :length]", "+ np.arange(length)")),
        "slots as pages": ("slot as a page id", SLOTS_AS_PAGES),
        "one too few": (
            "one row too few",
            (MOVE, "        old, new = old[:-1], new[:-1]\n" + MOVE),
        ),
        "first layer": (
            "first layer",
            (
                "    page_size = cache.",
                "    whole, cache = cache, cache[:1]\n    page_size = cache.",
            ),
            ('{"cache": cache}', '{"cache": whole}'),
        ),
        "even requests": (None, ("enumerate(commit_len)", "list(enumerate(commit_len))[::2]")),
        "two rows": (None, (MOVE, "        old, new = old[:2], new[:2]\n" + MOVE)),
        "no offset": (None, ("], old % page_size]", "], 0 * old]")),
    },
}


def smallest_failures(op, edits):
    """The diagnoses of the smallest answers of the worst grade, where chance is greatest."""
    cases = sorted((g for g in goldens(op).values() if size(g) <= MOST_ELEMENTS), key=size)
    evidence, answers = weighed(port(*edits), cases)
    asked = sorted(answers, key=lambda answer: -answer.grade.rank)[:MOST_ASKED]
    asked = [each for each in asked if (each.grade == "optimal") == (asked[0].grade == "optimal")]
    return {answer.golden.name: evidence.diagnose(answer) for answer in asked}


@pytest.mark.slow
@pytest.mark.parametrize(("op", "name"), [(op, name) for op in PORTS for name in PORTS[op]])
def test_a_diagnosis_is_right_or_absent(op, name):
    words, *edits = PORTS[op][name]
    found = smallest_failures(op, edits)
    assert found, "no case shows this change"
    given = {each for case in found.values() for each in case}
    assert [words is not None and words in each for each in given] == [True] * bool(words), found


def test_a_bound_is_not_named_if_the_ports_is_lower():
    loop = (
        "match, child = -1, first_child\n    while child != -1:",
        "match, child = -1, first_child\n    for _ in range(50):\n"
        "        if child == -1:\n            break",
    )
    pairwise = pairwise_goldens("tree_accept", lambda c: c.B == 2)
    evidence, failures = weighed(port(loop), [*goldens("tree_accept").values(), *pairwise])
    assert any(each.matches(mutant("tree_accept", "children-cap-256")) for each in failures)
    assert {evidence.diagnose(each) for each in failures} == {()}


AUTHORS = (ROOT / "examples" / "python" / "from_logits.py").read_text()
DRAFTS = {
    "top k only": ("logsumexp(logits", "logsumexp(best.values"),
    "last row": ("depth < len(ids)", "depth < len(ids) - 1"),
    "bfloat16": ("True)).tolist", "True)).bfloat16().float().tolist"),
    None: ("depth < len(ids)", "depth < min(6, len(ids))"),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", DRAFTS)
def test_a_builder_on_torchs_order_of_ties_is_diagnosed(words):
    pytest.importorskip("torch")
    exec(AUTHORS.replace(*DRAFTS[words]), names := {})
    small = (g for g in goldens("draft_tree").values() if size(g) <= 6 * MOST_ELEMENTS)
    plain = (g for g in small if not ({"k", "min_score"} & g.inputs.keys() or unusual_in(g)))
    evidence, answers = weighed(on_torch(names["draft_tree"]), sorted(plain, key=size))
    (found,) = {evidence.diagnose(each) for each in answers[: None if words else 2]}
    assert [words in each for each in found] == [True] * bool(words)


def golden_of(id):
    op, case = id.split("/")
    return goldens(op)[case]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("id", "name"),
    [
        ("tree_build/real-64", "8 columns"),
        ("tree_build/min-score-equal", "strict min_score"),
        ("verify_attn_gqa/window-4", "slot window"),
        ("verify_attn_gqa/nodes-33", "causal"),
        ("verify_attn_mla/default", "own scale"),
        ("draft_topk/default", "top k normalised"),
        ("draft_topk/ties-float16", "last of ties"),
        ("target_pick/ties-float32", "last of ties"),
        ("target_pick/all-options", "no temperature"),
        ("kv_compact/junk", "nothing moved"),
        ("kv_compact/type-float8-e4m3fn", "first layer"),
    ],
)
def test_one_case_may_be_enough(id, name, bare):
    golden = golden_of(id)
    words, *edits = PORTS[golden.op.name][name]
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
def test_one_case_that_several_mutants_explain_blames_no_single_one(id, edits):
    golden = golden_of(id)
    assert all("; or " in each for each in diagnose(golden, port(*edits)(golden)))


def test_a_passing_tree_is_not_told_of_a_bug():
    golden = golden_of("tree_build/real-64")
    outputs = port(("score - row[best.rank]", "score"))(golden)
    bare = {name: outputs[name] for name in ("num_nodes", "tokens", "parents")}
    evidence, (answer,) = weighed(lambda _: bare, [golden])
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
    monkeypatch.setattr(diagnosis, "monotonic", count(0, diagnosis.SECONDS / 4).__next__)
    monkeypatch.setattr(matching, "answer", lambda each, _: tried.append(each) or each.run(golden))
    assert diagnose(golden, {"cache": golden.inputs["cache"]}) == []
    assert 0 < len(tried) <= 5


def test_a_cut_tail_is_not_blamed_on_one_rule():
    assert mutant("target_pick", "top-50").diagnosis.endswith("a top-k, top-p or min-p cut?")
