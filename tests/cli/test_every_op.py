"""Every op by every route, on cases with options, odd types and empty arrays."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from small_suite import ROOT
from standard_goldens import goldens, mutant

import kdtr
from kdtr import formats
from kdtr.fixtures.bundles import write_goldens
from kdtr.fixtures.registry import OPS

PORT = str(ROOT / "examples/python/port.py")
SERVER = shlex.join([sys.executable, str(ROOT / "examples/python/server.py")])
CASES = dict.fromkeys(OPS, ("default",)) | {
    "tree_build": ("default", "max-nodes"),
    "tree_build_lattice": ("unread-rows",),
    "draft_tree": ("k-ties",),
    "draft_topk": ("k-0", "depth-0", "huge-bfloat16"),
    "target_pick": ("padding", "crafted-sampled"),
    "tree_sample": ("padding", "drawn-top-p", "top-k-top-p-joint", "allowed"),
    "kv_compact": ("type-", "rank-"),
    **dict.fromkeys(("verify_attn_mla", "verify_attn_gqa"), ("all-options", "fp8-e5m2")),
    **dict.fromkeys(("verify_conv", "verify_delta_rule"), ("junk",)),
    **dict.fromkeys(("commit_conv", "commit_delta_rule"), ("junk",)),
}
each_op = pytest.mark.parametrize("op", OPS)


def stored(op):
    """Writes the op's cases to the folder `g`. A name that ends in a dash is a prefix."""
    names = (n for n in goldens(op) if n in CASES[op] or f"{n.split('-')[0]}-" in CASES[op])
    write_goldens(Path("g"), chosen := [goldens(op)[name] for name in names])
    return chosen


@pytest.mark.parametrize("route", [("--impl", PORT), ("--exec", SERVER)], ids=["impl", "exec"])
def test_the_example_passes_and_so_do_its_saved_answers(check, route):
    chosen = [golden for op in OPS for golden in stored(op)]
    live = check("g", *route, "--strict", "--require", "exact", "--save-outputs", "o")
    assert live.cases.keys() == {golden.id for golden in chosen}
    assert live.cases["tree_sample/allowed"]["detail"].startswith("the mean committed length is ")
    assert check("g", "--outputs", "o", "--strict").verdicts == live.verdicts
    check("g", "--outputs", "o", "--profile", "kernel", "--op", "draft_tree", "--op", "tree_build")


@pytest.mark.slow
@pytest.mark.parametrize("op", ["draft_topk", "target_pick", "kv_compact"])
def test_the_example_server_is_exact_on_suite_1(check, op):
    check("--exec", SERVER, "--op", op, "--suite", "1", "--strict", "--require", "exact")


@each_op
@pytest.mark.parametrize("suffix", ["kdtr", "npz", "h5", "safetensors", "json"])
def test_every_format_holds_a_case_and_its_answer(cli, check, op, suffix):
    Path("o", op).mkdir(parents=True)
    for golden in (chosen := stored(op)):
        cli("convert", f"g/{golden.id}.kdtr", file := f"o/{golden.id}.{suffix}")
        cli("gen", "own", "--op", op, "--from", file)
        made, first = (kdtr.load(f"{folder}/{golden.id}.kdtr") for folder in ("own", "g"))
        for entry in (name for name in first if not name.startswith("meta/")):
            assert made[entry].dtype == first[entry].dtype, (golden.id, entry)
            assert made[entry].tobytes() == first[entry].tobytes(), (golden.id, entry)
        formats.write(file, golden.outputs)
    assert check("g", "--outputs", "o").grades == ["exact"] * len(chosen)


@pytest.mark.parametrize("op", ["draft_topk", "target_pick", "kv_compact", "commit_delta_rule"])
def test_show_lists_the_entries(cli, op):
    for golden in stored(op):
        said = cli("show", f"g/{golden.id}.kdtr").output
        assert all(f"out/{name} " in said for name in golden.outputs)


@pytest.mark.parametrize(
    ("case", "bug", "words"),
    [
        ("draft_tree/k-ties", "k-ignored", "not in its depth's top k"),
        ("tree_build/max-nodes", "max-nodes-ignored", "over its request's max_nodes"),
        ("tree_build_lattice/unread-rows", "parent-rank", "scores"),
    ],
)
def test_show_draws_a_wrong_tree_with_its_verdict(cli, case, bug, words):
    golden = stored(op := case.partition("/")[0])[-1]
    np.savez("actual.npz", **mutant(op, bug).run(golden))
    output = cli("show", f"g/{case}.kdtr", "--actual", "actual.npz").output
    assert "wrong" in output
    assert words in output


@pytest.mark.parametrize(("op", "wrapper"), [("tree_build", ""), ("draft_tree", "wrap_draft")])
def test_kwargs_gets_every_option(check, op, wrapper):
    stored(op)
    Path("all.py").write_text(
        "from kdtr.porting import wrap_draft\n"
        f"def mine(**options):\n    assert not options.keys() & {{'k', 'max_nodes'}}, 'got it'\n"
        f"{op} = {wrapper}(mine)"
    )
    assert "got it" in check("g", "--impl", "all.py", status=1).output


@pytest.mark.slow
def test_a_torch_port_gets_fp8_tensors(check, port):
    pytest.importorskip("torch")
    stored("verify_attn_gqa")
    body = """
    assert str(a["k_cache"].dtype).startswith("torch.float8_e")
    for name, each in a.items():
        if hasattr(each, "numpy"):
            a[name] = (each.float() if each.is_floating_point() else each).numpy()
    """
    arguments = port("verify_attn_gqa", body, 'KDTR_ARRAYS = "torch-cpu"')
    assert check("g", *arguments).grades == ["exact"] * 2


def test_a_dropped_option_is_diagnosed(check, port):
    arguments = port("verify_attn_gqa", "del a['sinks']")
    case = check(*arguments, "--case", "all-options", status=1).case
    assert case["grade"] == "wrong"
    assert "ignores sinks" in case["diagnoses"][0]


def test_the_realistic_profile_clears_nan_from_an_fp8_cache(cli):
    for golden in stored("verify_attn_mla") + stored("verify_attn_gqa"):
        nan = next(each for each in golden.op.unusual if "NaN" in each.about)
        assert nan.mend(golden.inputs).keys() >= {n for n in golden.inputs if n.endswith("cache")}


@pytest.mark.parametrize(("call", "grade"), [("reference.kv_compact(**a)", "exact"), ("", "wrong")])
def test_a_port_that_returns_nothing_is_judged_by_its_cache(check, port, call, grade):
    stored("kv_compact")
    arguments = port("kv_compact", f"{call}\nreturn")
    assert set(check("g", *arguments, status=grade == "wrong").grades) == {grade}


def test_a_cache_may_come_back_as_its_bits(check):
    Path("o/kv_compact").mkdir(parents=True)
    for golden in stored("kv_compact"):
        cache = golden.outputs["cache"]
        np.savez(f"o/{golden.id}", cache=cache.view(f"u{cache.itemsize}"))
    assert set(check("g", "--outputs", "o").grades) == {"exact"}


def test_gen_from_one_request_and_settings(cli):
    np.savez("mine.npz", logits=np.float16([[0, 2, 2], [1, 0, 0]]))
    start = "gen", ".", "--from", "mine.npz", "--op"
    cli(*start, "draft_topk", "--set", "k=2")
    cli(*start, "target_pick", "--set", "temperature=0.7", "--set", "uniform=0.6")
    assert kdtr.load("draft_topk/mine.kdtr")["out/top_token_ids"].tolist() == [[[1, 2], [0, 1]]]
    assert kdtr.load("target_pick/mine.kdtr")["out/target_predict"].tolist() == [[2, 0]]
    assert "k must be from 0 to 3" in cli(*start, "draft_topk", "--set", "k=4", status=2).output


def test_a_cache_of_too_low_a_rank_is_refused(cli):
    inputs = goldens("kv_compact")["by-hand"].inputs
    np.savez("flat.npz", **inputs | {"cache": inputs["cache"][0]})
    said = cli("gen", ".", "--op", "kv_compact", "--from", "flat.npz", status=2).output
    assert "should be [layers, pages, page_size, ...]" in said
