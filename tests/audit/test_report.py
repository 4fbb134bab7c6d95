"""`kdtr audit` without a model: recorded traces, planted faults, and files as people save them."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from doc_examples import ROOT, run_example

from kdtr import reference
from kdtr.cli import main

PROMPT = {"prompt": [1, 2], "dtype": "float32"}
STEP = {"tokens": [2, 5, 6, 7], "parents": [-1, 0, 0, 1], "committed": [5, 7, 9]}
PICKS = {"target_predict": [5, 7, 3, 9]}
TABLE = {"top_token_ids": [[5, 6], [7, 8]], "top_log_probs": [[-0.51, -1.21], [-0.31, -2.01]]}
MORE = {"committed": [4] * 3}


def recorded(name):
    return gzip.decompress((ROOT / f"tests/data/traces/{name}.jsonl.gz").read_bytes()).decode()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


RIVAL = {"target_token_ids": [[4]] * 4, "target_log_probs": [[-0.1]] * 4}


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Gives the JSON report, with the exit status, the text and the first finding's place."""
    monkeypatch.chdir(tmp_path)

    def run(*texts, flags=()):
        names = [f"{number}.jsonl" for number in range(len(texts))]
        for name, text in zip(names, texts, strict=True):
            Path(name).write_bytes(text.encode())
        words = ["audit", *names, "--json", "report.json", *flags]
        done = CliRunner().invoke(main, words, catch_exceptions=False)
        report = json.loads(Path("report.json").read_text())
        assert report["passed"] == (done.exit_code == 0)
        first = next(((f["stage"], f["step"], f["node"]) for f in report["findings"]), None)
        return report | {"status": done.exit_code, "text": done.output, "first": first}

    return run


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("twice-logged", ("positions", 2, None)),
        ("shift", ("draft", 1, None)),
        ("deep", ("tree", 1, 18)),
        ("row", ("pick", 1, 0)),
        ("firstchild", ("walk", 2, 7)),
        ("ranks", ("ranks", 4, None)),
        *((name, None) for name in ("sound-logged", "sound-sampled-picks", "layer", "rejected")),
    ],
)
def test_recorded_traces(audit, name, first):
    report = audit(recorded(name))
    assert (report["first"], report["status"]) == (first, int(bool(first)))
    assert len(report["findings"]) <= 1
    assert {"verify", "commit", "output"} <= set(report["unchecked"])


def logged(root, ids=(5, 6)):
    return {"tokens": [2], "target_token_ids": [ids], "target_log_probs": [root]}


def picked(token, *log_probs):
    return logged(log_probs) | {"target_predict": [token], "committed": [token]}


AGAIN = [{"committed": [5, 2]}, picked(5, -0.7, -0.9)]
CLOSE = {"target_log_probs": [[-0.1, -5]] * 3 + [[-0.9, -0.7]]}
SAMPLED = {"temperature": 1.0}


@pytest.mark.parametrize(
    ("settings", "steps", "first"),
    [
        ({}, [STEP | PICKS | TABLE | {"prefix_len": 1, "positions": [1, 2, 2, 3]}, MORE], None),
        ({}, [STEP | {"tokens": [1, 5, 6, 7]}], ("positions", 0, 0)),
        ({}, [STEP | {"positions": [1, 2, 3, 4], "committed": [8, 8]}], ("positions", 0, 2)),
        ({}, [STEP | {"parents": [-1, 0, 3, 1]}], ("tree", 0, 2)),
        ({}, [STEP | TABLE | {"tokens": [2, 5, 8, 7]}], ("tree", 0, 2)),
        ({}, [STEP | TABLE | {"tokens": [2, 5, 5, 7]}], ("tree", 0, 2)),
        ({}, [STEP | TABLE | {"top_log_probs": [[3, 1], [2, 1]]}], ("draft", 0, None)),
        # A chain need only be the best chain, and a sampled one may be drawn.
        ({}, [TABLE | {"tokens": [2, 5, 7], "committed": [3]}], None),
        ({}, [TABLE | {"tokens": [2, 6, 7], "committed": [3]}], ("tree", 0, None)),
        (SAMPLED, [TABLE | {"tokens": [2, 6, 7], "committed": [3]}], None),
        # A shallow tree, and a walk that is cut, are sound only at the end.
        ({}, [TABLE | {"tokens": [2, 5, 6], "parents": [-1, 0, 0], "committed": [5, 3]}], None),
        (
            {},
            [TABLE | {"tokens": [2, 5, 6], "parents": [-1, 0, 0], "committed": [5, 3]}, MORE],
            ("tree", 0, 2),
        ),
        ({}, [STEP | PICKS | {"committed": [5]}, STEP | {"committed": []}], None),
        ({}, [STEP | PICKS | {"committed": [5]}, MORE], ("walk", 0, 1)),
        ({}, [STEP | {"committed": [5]}, MORE], ("walk", 0, 1)),
        (SAMPLED, [STEP | {"committed": [5]}, MORE], None),
        (SAMPLED, [STEP | {"committed": [6, 7, 9]}], ("walk", 0, 2)),
        ({}, [STEP | PICKS | {"committed": [5, 7, 3]}], ("walk", 0, 3)),
        ({}, [STEP | {"tokens": [2, 5, 5, 7], "parents": [-1, 0, 0, 2]}, MORE], None),
        ({}, [picked(6, -0.8, -0.8)], None),
        ({}, [picked(6, -0.7, -0.9)], ("pick", 0, 0)),
        ({}, [logged([-0.7, -0.9]) | {"committed": [6]}], ("pick", 0, 0)),
        ({}, [picked(9, -2.0, -3.0)], None),
        ({}, [picked(9, -0.3, -3.0)], ("pick", 0, 0)),
        ({}, [picked(5, float("nan"), -1)], ("verify", 0, 0)),
        ({"presence_penalty": 0.1}, AGAIN, None),
        ({"frequency_penalty": 0.5}, AGAIN, ("pick", 1, 0)),
        (  # the path to a node counts too
            {"presence_penalty": 0.5},
            [STEP | PICKS | {"target_token_ids": [[5, 0], [7, 0], [3, 0], [9, 5]]} | CLOSE],
            None,
        ),
        ({"repetition_penalty": 1.2}, [AGAIN[0], picked(6, -0.7, -0.9)], None),
        ({"repetition_penalty": 1.2}, [picked(6, -0.7, -0.9)], ("pick", 0, 0)),
        (SAMPLED | {"top_k": 2, "top_p": 0.9, "min_p": 0.1}, [picked(6, -0.5, -1.5)], None),
        (SAMPLED | {"top_k": 2}, [picked(9, -0.5, -1.2)], ("pick", 0, 0)),
        (SAMPLED | {"top_p": 0.5}, [picked(6, -0.3, -2.0)], ("pick", 0, 0)),
        (SAMPLED | {"min_p": 0.3}, [picked(6, -0.3, -2.0)], ("pick", 0, 0)),
        ({}, [STEP, STEP | PICKS | {"rank": 1}], None),
        (
            {},
            [STEP | PICKS, STEP | {"rank": 1, "target_predict": [5, 7, 4, 9]}],
            ("ranks", 0, None),
        ),
        *(
            ({}, [STEP | RIVAL | {"target_predict": picks, "committed": [8]}], ("pick", 0, 0))
            for picks in ([-1] * 4, [-1, 4, 4, 4])
        ),
        ({}, [STEP, STEP | {"rank": 1}, MORE, MORE], ("ranks", 1, None)),
        ({}, [STEP, STEP | MORE | {"rank": -1}], ("ranks", 0, None)),
    ],
)
def test_each_rule(audit, settings, steps, first):
    report = audit(lines(PROMPT | settings, *steps))
    assert (report["first"], report["status"]) == (first, int(bool(first)))


def engine(steps, keep=float, bonus=0.0, shift=0, digits=".9g", chain_first=False, stale=False):
    """A best-first builder that rounds its sums by `keep`, on a text that it half knows."""
    rng = np.random.default_rng(0)
    text, start = rng.integers(0, 500, 8 * steps + 20).tolist(), 2
    first = start
    yield {"prompt": text[:start], "dtype": "float32" if keep is float else "bfloat16"}
    for _ in range(steps):
        logits = rng.normal(size=(1, 6, 500)).astype(np.float32)
        logits[0, range(6), text[(first if stale else start) + shift :][:6]] += rng.uniform(1, 8, 6)
        top = reference.draft_topk(logits, 8)
        ids, table = top.top_token_ids[0].tolist(), top.top_log_probs[0].tolist()
        tokens, parents, frontier = [text[start - 1]], [-1], [(keep(table[0][0]), 0, 0, 0, True)]
        while len(tokens) < 20:
            best = max(frontier, key=lambda c: (chain_first and c[4], c[0] + bonus * c[2]))
            frontier.remove(best)
            score, parent, row, rank, is_top = best
            if rank < 7:
                sibling = keep(keep(score - keep(table[row][rank])) + keep(table[row][rank + 1]))
                frontier.append((sibling, parent, row, rank + 1, False))
            if row < 5:
                child = keep(score + keep(table[row + 1][0]))
                frontier.append((child, len(tokens), row + 1, 0, is_top))
            tokens.append(ids[row][rank])
            parents.append(parent)
        children, node, first = (
            {p: n for n, p in enumerate(zip(parents, tokens, strict=True))},
            0,
            start,
        )
        while node is not None:
            node, start = children.get((node, text[start])), start + 1
        printed = [[float(format(each, digits)) for each in row] for row in table]
        step = {"tokens": tokens, "parents": parents, "committed": text[first:start]}
        yield step | {"top_token_ids": ids, "top_log_probs": printed}


def bfloat16(value):
    return float(ml_dtypes.bfloat16(value))


@pytest.mark.parametrize(
    ("options", "rule", "stage"),
    [
        ({"keep": bfloat16}, "ddtree", None),
        ({"digits": ".2f"}, "ddtree", None),
        ({"digits": ".3g"}, "ddtree", None),
        ({"chain_first": True}, "chain-first", None),
        ({"chain_first": True}, "ddtree", "tree"),
        ({}, "chain-first", "tree"),
        ({"bonus": 0.02}, "ddtree", "tree"),
        ({"bonus": 0.5, "keep": bfloat16}, "ddtree", "tree"),
        ({"stale": True}, "ddtree", "draft"),
        *(({"shift": shift}, "ddtree", "draft") for shift in (-2, -1, 1)),
    ],
)
def test_builders(audit, options, rule, stage):
    report = audit(lines(*engine(150, **options)), flags=["--rule", rule])
    assert [finding["stage"] for finding in report["findings"]] == [stage] * bool(stage)
    assert ("first guess was right" in report["text"]) == (stage == "draft")
    assert ("--rule chain-first" in report["text"]) == bool(stage and "chain_first" in options)


@pytest.mark.parametrize("tokens", [[2, 5, 6], [2, 6, 5]])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_table_that_is_narrower_than_its_tree_leaves_the_tree_unjudged(audit, tokens, padding):
    table = {"top_token_ids": [[5] + [-1] * padding], "top_log_probs": [[-0.5] + [0] * padding]}
    step = {"tokens": tokens, "parents": [-1, 0, 0], "committed": [9]}
    report = audit(lines(PROMPT, step | table, MORE))
    assert (report["first"], "tree" in report["unchecked"]) == (None, True)


def test_a_missing_trace_leaves_no_earlier_pass(audit):
    assert audit(lines(PROMPT, STEP))["passed"]
    report = audit(flags=["absent.jsonl"])
    assert (report["status"], report["error"]) == (2, "absent.jsonl: No such file or directory")


def test_accepted_length(audit):
    last = {"tokens": [9, 5, 6, 7], "committed": [6, 3]}
    report = audit(lines(PROMPT, STEP | TABLE, STEP | TABLE | last, MORE))
    accepted = report["acceptance"]
    assert report["tokens_per_step"] == 2.5
    assert accepted["hit_rate"] == [[0.5, 0.5], [0.5, 0]]
    assert np.allclose(accepted["promised"], np.exp(TABLE["top_log_probs"]), atol=1e-4)
    assert (accepted["chain"], accepted["by_budget"]["7"]) == (2, 2.5)


def test_a_text_that_loops_is_no_evidence_that_rows_are_out_of_step(audit):
    table = {"top_token_ids": [[2], [1]], "top_log_probs": [[-1], [-1]]}
    assert audit(
        lines(PROMPT, *[table | {"tokens": [2, 2], "committed": [1]}, {"committed": [2]}] * 99)
    )["passed"]


def padded(text):
    for record in map(json.loads, text.splitlines()):
        if "tokens" in record:
            fills = {"tokens": 0, "parents": -1, "positions": 0, "target_predict": 0}
            fills |= {"committed": -1, "target_token_ids": [], "target_log_probs": []}
            record |= {key: record[key] + [fill] * 3 for key, fill in fills.items()}
            for key, fill in ("top_token_ids", -1), ("top_log_probs", -np.inf):
                record[key] = [[*row, fill] for row in record[key]]
        yield record


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ["\ufeff" + text.replace("\n", "\r\n \r\n")],
        lambda text: [text + text.splitlines()[-1][:70]],
        lambda text: ["".join(part) for part in np.split(np.array(text.splitlines(True)), [5])],
        lambda text: [lines(*padded(text))],
        lambda text: [lines(*padded(text)).replace("-Infinity", "null")],
    ],
)
def test_files_as_they_are_saved(audit, saved):
    text = recorded("sound-logged")
    plain, other = audit(text), audit(*saved(text))
    assert other["passed"]
    assert all(plain[key] == other[key] for key in ("steps", "acceptance", "unchecked"))


def test_unknown_keys_are_listed_and_files_may_reuse_an_id(audit):
    report = audit(lines(PROMPT, STEP | {"postions": [1]}), lines(PROMPT, STEP))
    assert (report["passed"], report["requests"], report["unknown_keys"]) == (True, 2, ["postions"])
    assert "unknown keys: postions" in report["text"]
    assert "positions" in report["unchecked"]
    assert audit(lines(PROMPT, STEP), flags=["./0.jsonl"])["requests"] == 1
    assert "were not judged: 1" in audit(lines(PROMPT, STEP), lines(PROMPT))["text"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "NOTHING JUDGED"),
        (lines(PROMPT, MORE), "NOTHING JUDGED"),
        (lines(STEP), "0.jsonl, line 1: the request without an id has no `prompt`"),
        (lines(PROMPT, PROMPT), "line 2: the request without an id has a second prompt"),
        (lines(PROMPT) + '{"committed": [1,\n' + lines(STEP), "line 2: a trace has one JSON"),
        (lines(PROMPT | {"dtype": "int4"}), "`dtype` is 'int4'"),
        (lines(PROMPT, STEP | {"temperature": 1}), "`temperature` belongs in"),
        (lines(PROMPT, STEP | {"positions": [1, 2]}), "`positions` has 2 entries"),
        (lines(PROMPT, STEP | {"committed": [5, -1, 9]}), "a negative id between tokens"),
        (lines(PROMPT, STEP | {"tokens": [2, "5", 6, 7]}), "'5', which is not an integer"),
        (lines(PROMPT, STEP | {"top_log_probs": [[-1]]}), "`top_token_ids` and `top_log_probs`"),
    ],
)
def test_what_cannot_be_judged(audit, text, message):
    report = audit(text)
    assert report["status"] == 2
    assert message in report["text"]


@pytest.mark.parametrize(("name", "has_tree"), [("row", True), ("shift", False)])
def test_the_plot(audit, name, has_tree):
    pytest.importorskip("matplotlib")
    audit(recorded(name), flags=["--plot", "new/plot.svg"])
    picture = Path("new/plot.svg").read_text()
    assert "hit rate" in picture
    assert ("first faulty tree" in picture) == ("#fde4d9" in picture) == has_tree


def test_the_python_of_the_docs(audit):
    given = {key: np.array(value) for key, value in (STEP | {"prompt": [1, 2]}).items()}
    with open("mine.jsonl", "w") as trace:
        run_example("docs/audit.md", "def log", trace=trace, picks=[5, 7, 3, 9], **given)
    assert "PASSED: no fault in walk" in audit(Path("mine.jsonl").read_text())["text"]
    run_example("docs/audit.md", "outputs", prompts=[[1], [2]], outputs=[[3, 4], [5]])
    assert audit(Path("trace.jsonl").read_text())["steps"] == 2


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_cpp_of_the_docs(audit):
    block = (ROOT / "docs/audit.md").read_text().split("```cpp\n")[1].split("```")[0]
    function, *calls = block.split("// ")
    given = "std::vector<int> prompt{1, 2}, tokens{2, 5}, parents{-1, 0}, committed{5, 9};"
    Path("a.cpp").write_text(
        f"{function}int main() {{ FILE* trace = stdout; {given}{''.join(calls)}}}"
    )
    subprocess.run(["c++", "-std=c++17", "a.cpp"], check=True)
    report = audit(subprocess.check_output(["./a.out"], text=True))
    assert (report["passed"], report["tokens_per_step"]) == (True, 2)


def test_an_unjudged_stage_asks_only_for_what_is_missing(audit):
    needs = audit(lines(PROMPT, STEP | PICKS | TABLE))["needs"]
    assert needs["positions"] == "`positions`"
    assert needs["draft"] == "--drafter"
    assert needs["verify"] == needs["commit"] == "--model or --server"
    assert "`target_log_probs`" in audit(lines(PROMPT, STEP))["needs"]["verify"]
