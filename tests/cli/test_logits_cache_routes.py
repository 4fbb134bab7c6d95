"""Top-k, the pick, compaction and the recurrent ops by every route. A cache has any type."""

import json
import shlex
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from small_suite import ROOT
from standard_goldens import LOGITS_OPS, goldens

import kdtr
from kdtr import formats
from kdtr.cli import main
from kdtr.fixtures.bundles import write_goldens

EXAMPLES = ROOT / "examples" / "python"
RECURRENT_OPS = "verify_conv", "verify_delta_rule", "commit_conv", "commit_delta_rule"
CHOSEN = [
    *(goldens(op)["junk"] for op in RECURRENT_OPS),
    *(goldens("draft_topk")[name] for name in ("k-0", "depth-0", "huge-bfloat16")),
    *(goldens("target_pick")[name] for name in ("padding", "crafted-sampled")),
    *(g for name, g in goldens("kv_compact").items() if name.startswith(("type-", "rank-"))),
]


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.output


def grades(tmp_path, *arguments, status=0):
    run("check", *arguments, "--json", tmp_path / "report.json", status=status)
    return [case["grade"] for case in json.loads((tmp_path / "report.json").read_text())["cases"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("goldens")
    write_goldens(path, CHOSEN)
    return path


@pytest.mark.parametrize(
    "route",
    [
        ("--impl", EXAMPLES / "port.py"),
        ("--exec", shlex.join([sys.executable, str(EXAMPLES / "server.py")])),
    ],
    ids=["impl", "exec"],
)
def test_the_example_port(tmp_path, monkeypatch, folder, route):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    ops = [*LOGITS_OPS, "kv_compact"]
    found = grades(tmp_path, *(f"--op={op}" for op in ops), *route, "--suite", "1")
    assert found == ["exact"] * sum(g.suite == 1 for op in ops for g in goldens(op).values())
    found = grades(tmp_path, folder, *(f"--op={op}" for op in RECURRENT_OPS), *route)
    assert found == ["exact"] * len(RECURRENT_OPS)


@pytest.mark.parametrize(
    ("body", "grade"), [("kv_compact_(cache, **rest)", "exact"), ("pass", "wrong")]
)
def test_a_port_that_returns_nothing_is_judged_by_its_cache(tmp_path, folder, body, grade):
    (tmp_path / "port.py").write_text(
        "from kdtr.reference import kv_compact as kv_compact_\n"
        f"def kv_compact(cache, **rest):\n    {body}\n"
    )
    arguments = folder, "--op", "kv_compact", "--impl", tmp_path / "port.py"
    assert set(grades(tmp_path, *arguments, status=grade == "wrong")) == {grade}


@pytest.mark.parametrize("suffix", ["kdtr", "npz", "h5", "safetensors", "json"])
def test_saved_outputs_and_gen_from(tmp_path, folder, suffix):
    for golden in CHOSEN:
        file = tmp_path / "saved" / f"{golden.id}.{suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        run("convert", folder / f"{golden.id}.kdtr", file)
        run("gen", tmp_path / "own", "--op", golden.op.name, "--from", file)
        made, stored = (
            kdtr.load(each / f"{golden.id}.kdtr") for each in (tmp_path / "own", folder)
        )
        for entry in (name for name in stored if not name.startswith("meta/")):
            assert made[entry].tobytes() == stored[entry].tobytes(), (golden.id, entry)
        formats.write(file, golden.outputs)
    assert grades(tmp_path, folder, "--outputs", tmp_path / "saved") == ["exact"] * len(CHOSEN)


def test_a_cache_may_come_back_as_its_bits(tmp_path, folder):
    (tmp_path / "kv_compact").mkdir()
    caches = {g.id: g.outputs["cache"] for g in CHOSEN if "cache" in g.outputs}
    for name, cache in caches.items():
        np.savez(tmp_path / name, cache=cache.view(f"u{cache.itemsize}"))
    found = grades(tmp_path, folder, "--op", "kv_compact", "--outputs", tmp_path)
    assert found == ["exact"] * len(caches)


def test_gen_from_one_request_and_settings(tmp_path):
    np.savez(tmp_path / "mine.npz", logits=np.float16([[0, 2, 2], [1, 0, 0]]))
    start = "gen", tmp_path, "--from", tmp_path / "mine.npz", "--op"
    run(*start, "draft_topk", "--set", "k=2")
    run(*start, "target_pick", "--set", "temperature=0.7", "--set", "uniform=0.6")
    table, picks = (formats.read(tmp_path / op / "mine.kdtr") for op in LOGITS_OPS)
    assert table["out/top_token_ids"].tolist() == [[[1, 2], [0, 1]]]
    assert picks["out/target_predict"].tolist() == [[2, 0]]
    assert "k must be from 0 to 3" in run(*start, "draft_topk", "--set", "k=4", status=2)


def test_a_cache_of_too_low_a_rank_is_refused(tmp_path):
    inputs = goldens("kv_compact")["by-hand"].inputs
    np.savez(tmp_path / "flat.npz", **inputs | {"cache": inputs["cache"][0]})
    said = run("gen", tmp_path, "--op", "kv_compact", "--from", tmp_path / "flat.npz", status=2)
    assert "should be [layers, pages, page_size, ...]" in said


def test_show_lists_the_entries(folder):
    for golden in CHOSEN:
        said = run("show", folder / f"{golden.id}.kdtr")
        assert all(f"out/{name} " in said for name in golden.outputs)
