"""A diagnosis is right or absent, on ports that were written apart from the mutants.

Each port is the example with a line or two changed. It answers its op's smaller cases, as in
`kdtr check`. Every diagnosis must hold the port's words, and a port without words must get none.
"""

import pytest
from edited_ports import FLOAT32, PUSH_ORDER, port
from small_suite import ROOT
from standard_goldens import goldens, mutant, pairwise_goldens

from kdtr.check.conform import judge_reply
from kdtr.check.diagnosis import Evidence
from kdtr.check.ports import PortFunction
from kdtr.check.targets.memory import memory_for
from kdtr.fixtures.profiles import unusual_in
from kdtr.fixtures.registry import OPS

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

PORTS = {
    "tree_build": {
        "push order": ("ties by push order: harmless", *PUSH_ORDER),
        "float32": ("sums scores in float32: harmless", *FLOAT32),
        "root in budget": ("counts the root", ("range(1, budget + 1)", "range(1, budget)")),
        "token 0 uncounted": ("nodes with token 0", UNCOUNTED),
        "8 columns": ("first 8 columns", ("[b].tolist()", "[b, :, :8].tolist()")),
        "strict min_score": ("< for <=", ("score <= min", "score < min")),
        "own entry kept": ("without subtracting", ("score - row[best.rank]", "score")),
        "one mask word": ("one word a row", after_build("visibility[..., 1:] = 0"), *PUSH_ORDER),
        "depth from 0": ("one too low", ("= candidate.row + 1", "= candidate.row")),
        "stops at -inf": (
            "score -inf: harmless",
            ("if not frontier:", "if not frontier or max(scores) == -math.inf:"),
        ),
        "stops early": (None, ("if not frontier:", "if not frontier or max(scores) < -2.5:")),
        "5 columns": (None, ("[b].tolist()", "[b, :, :5].tolist()")),
        "6 rows": (None, ("[b].tolist()", "[b, :6].tolist()")),
        "even budget": (None, ("range(1, budget + 1)", "range(1, budget // 2 * 2 + 1)")),
        "first row's tokens": (None, ("ids[b, candidate.row,", "ids[b, 0,")),
        "sibling as parent": (None, ("Candidate(best.parent, node,", "Candidate(node, -1,")),
        "last root": (None, ("tokens[:, 0] = root_token", "tokens[:, 0] = root_token[::-1]")),
    },
    "tree_accept": {
        "first child": ("only the first child", ("child = next_sibling[child]", "child = -1")),
        "no stops": ("past a stop token", ("stopped = token in stops", "pass")),
        "no limit": ("past max_commit", ("else max_commit[b]", "else slots")),
        "by depth": ("at the depth", ("predict[b, node]", "predict[b, accept_len[b] - 1]")),
        "root's prediction": (None, ("predict[b, node]", "predict[b, 0]")),
        "12 bits": (None, ("tokens[child] == wanted", "tokens[child] % 4096 == wanted")),
        "last limit": (None, ("else max_commit[b]", "else max_commit[-1]")),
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
        "keys as values": (None, ("v_cache[where]", "k_cache[where]")),
        "root's query": (None, ("q[b, node].astype", "q[b, 0].astype")),
        "first key lost": (
            None,
            ("if not allowed.any()", "allowed[0] = False\n            if not allowed.any()"),
        ),
    },
    "draft_topk": {
        "top k normalised": (
            "top k only",
            ("np.exp(shifted)", "np.exp(np.take_along_axis(shifted, ids, 2))"),
        ),
        "last of ties": (
            "higher id: harmless",
            ('-rows, axis=2, kind="stable")', 'rows, axis=2, kind="stable")[..., ::-1]'),
        ),
        "no normaliser": (None, (" - log_sums\n", "\n")),
        "log10": (None, ("np.log(np.exp(shifted)", "np.log10(np.exp(shifted)")),
        "by size": (None, ("argsort(-rows", "argsort(-abs(rows)")),
    },
    "target_pick": {
        "last of ties": ("higher id", ("row.argmax()", "len(row) - 1 - row[::-1].argmax()")),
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
        "even requests": (None, ("enumerate(commit_len)", "list(enumerate(commit_len))[::2]")),
        "two rows": (None, (MOVE, "        old, new = old[:2], new[:2]\n" + MOVE)),
        "no offset": (None, ("], old % page_size]", "], 0 * old]")),
    },
}


def size(golden):
    return sum(array.size for array in (golden.inputs | golden.outputs).values())


def diagnoses(op, edits, most=MOST_ELEMENTS, asked=MOST_ASKED):
    """The diagnoses of the smallest answers of the worst grade, where chance is greatest."""
    evidence, answers, run = Evidence(), [], port(*edits)
    for golden in sorted((g for g in goldens(op).values() if size(g) <= most), key=size):
        outputs = run(golden)
        answers.append(evidence.add(golden, outputs, golden.op.judge(golden, outputs, False).grade))
    asked = sorted(filter(None, answers), key=lambda answer: -answer.grade.rank)[:asked]
    return {answer.golden.name: evidence.diagnose(answer) for answer in asked}


@pytest.mark.slow
@pytest.mark.parametrize(("op", "name"), [(op, name) for op in PORTS for name in PORTS[op]])
def test_a_diagnosis_is_right_or_absent(op, name):
    words, *edits = PORTS[op][name]
    found = diagnoses(op, edits)
    assert found, "no case shows this change"
    given = {each for case in found.values() for each in case}
    assert [words is not None and words in each for each in given] == [True] * bool(words), found


def test_a_bound_is_not_named_if_the_ports_is_lower():
    loop = (
        "match, child = -1, first_child\n    while child != -1:",
        "match, child = -1, first_child\n    for _ in range(50):\n"
        "        if child == -1:\n            break",
    )
    run, evidence = port(loop), Evidence()
    cases = [
        *goldens("tree_accept").values(),
        *pairwise_goldens("tree_accept", lambda c: c.B == 2),
    ]
    answers = []
    for golden in cases:
        outputs = run(golden)
        answers.append(evidence.add(golden, outputs, golden.op.judge(golden, outputs, False).grade))
    failures = list(filter(None, answers))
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
    names, evidence, answers = {}, Evidence(), []
    exec(AUTHORS.replace(*DRAFTS[words]), names)
    run = PortFunction(OPS["draft_tree"], names["draft_tree"], memory_for("torch-cpu"))
    for golden in sorted(goldens("draft_tree").values(), key=size):
        is_plain = not ({"k", "min_score"} & golden.inputs.keys() or unusual_in(golden))
        if is_plain and size(golden) <= 6 * MOST_ELEMENTS:
            verdict, outputs = judge_reply(golden, run(golden.inputs), False)
            answers.append(evidence.add(golden, outputs, verdict.grade))
    asked = list(filter(None, answers))[: None if words else 2]
    (found,) = {evidence.diagnose(each) for each in asked}
    assert [words in each for each in found] == [True] * bool(words)
