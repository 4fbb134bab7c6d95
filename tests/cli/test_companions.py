"""Where a wrong port could pass a user's own case, `gen --from` writes one that it can't."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from standard_goldens import goldens

import kdtr
from kdtr import FormatError
from kdtr.fixtures.bundles import find_bundles
from kdtr.fixtures.companions import COMPANIONS
from kdtr.fixtures.profiles import some_requests
from kdtr.fixtures.verdict import Grade
from kdtr.spec.masks import pack_mask

CAUSAL = np.tri(17, dtype=bool)
TREE = np.eye(17, dtype=bool) | CAUSAL & (np.arange(17) < 3)


@pytest.fixture
def gen(cli):
    def run(op, inputs):
        kdtr.save("x.kdtr", {"meta/op": op} | {f"in/{k}": v for k, v in inputs.items()})
        cli("gen", "out", "--op", op, "--from", "x.kdtr")
        return {each.name: each.golden() for each in find_bundles(Path("out"))}

    return run


def assert_only_sound_ports_pass(golden, *wrong_inputs, only=None):
    """The reference on each of `wrong_inputs` stands for a wrong port."""
    for changes in wrong_inputs:
        answer = golden.op.golden("", "", golden.inputs | changes).outputs
        answer = {only: answer[only]} if only else answer
        assert golden.op.judge(golden, answer, False).grade is Grade.WRONG
    for sound in (each for each in golden.op.mutants() if each.grade is Grade.EXACT):
        assert golden.op.judge(golden, sound.run(golden), False).grade is Grade.EXACT, sound.name


def gaussian(op, prefix, dtype=ml_dtypes.bfloat16, cache_type=None, mask=TREE, **options):
    normal, pages = np.random.default_rng(0).normal, prefix // 16 + 3
    inputs = {"q": normal(size=(1, 17, 2, 16)).astype(dtype), "page_table": [range(pages)]}
    for name in ["kv_cache"] if op == "verify_attn_mla" else ["k_cache", "v_cache"]:
        shape = (pages, 16, 16) if name == "kv_cache" else (pages, 16, 1, 16)
        inputs[name] = normal(size=shape).astype(cache_type or dtype)
    lengths = {"prefix_len": [prefix], "num_nodes": [17]}
    return inputs | lengths | {"visibility": mask[None], "scale": 0.25} | options


@pytest.mark.parametrize(
    ("op", "prefix", "options"),
    [
        ("verify_attn_mla", 8192, {"v_dim": 8}),
        ("verify_attn_mla", 3, {"v_dim": 8, "mask": CAUSAL}),
        ("verify_attn_gqa", 8199, {"dtype": np.float16, "softcap": 1, "window": 8000}),
        ("verify_attn_gqa", 3, {"sinks": [200, 200]}),
        ("verify_attn_gqa", 8192, {"cache_type": ml_dtypes.float8_e4m3fn, "v_scale": 0.01}),
    ],
)
def test_attention_that_ignores_the_tree(gen, op, prefix, options):
    golden = gen(op, gaussian(op, prefix, **options))["x.companion"]
    assert golden.inputs["prefix_len"] == prefix
    assert Path(f"out/{golden.id}.kdtr").stat().st_size < 20_000
    wrong = ({"visibility": pack_mask(mask[None])} for mask in (CAUSAL, TREE | True, TREE & False))
    assert_only_sound_ports_pass(golden, *wrong, only="output")


@pytest.mark.parametrize(
    ("prefix", "lost", "case"),
    [*((8197, at, "x.companion") for at in (0, 4098, 8196)), (1000, 0, "x")],
)
def test_one_lost_key_is_neither_exact_nor_valid(gen, prefix, lost, case):
    golden = gen("verify_attn_gqa", gaussian("verify_attn_gqa", prefix))[case]
    values = golden.inputs["v_cache"].copy()
    values[golden.inputs["page_table"][0, lost // 16], lost % 16] = 0
    assert_only_sound_ports_pass(golden, {"v_cache": values}, only="output")


def test_a_case_never_runs_without_its_companion(gen, cli):
    gen("kv_compact", step("kv_compact", bool) | {"accepted_path": [[0, 1, 2]], "commit_len": [3]})
    selections = ["out", "--case", "x"], ["out/kv_compact/x.kdtr"]
    for words in selections:
        assert "kv_compact/x.companion" in cli("check", *words, "--list").output
    for name in "manifest.json", "kv_compact/x.companion.kdtr":
        Path("out", name).unlink()
    for words in selections:
        assert "x.companion.kdtr, which is missing" in cli("check", *words, status=2).stderr


def test_a_companion_follows_its_case(gen, cli):
    op = "verify_attn_gqa"
    for prefix in 4000, 5000:
        assert gen(op, gaussian(op, prefix))["x.companion"].inputs["prefix_len"] == prefix
    assert list(gen(op, gaussian(op, 5))) == ["x"]
    assert "companion" not in Path("out/manifest.json").read_text()


@pytest.mark.parametrize("case", ["fine", "drawn-fine"])
def test_a_biased_sampler(gen, case):
    large = goldens("tree_sample")[case]
    cases = gen("tree_sample", some_requests(large.op.spec, large.inputs, np.arange(2)))
    golden = cases["x.companion"]
    assert golden.inputs.keys() == large.inputs.keys()
    assert_only_sound_ports_pass(golden, {"temperature": 2 * golden.inputs["temperature"]})
    assert COMPANIONS["tree_sample"](large) is None


def step(op, dtype):
    nodes = np.reshape([0, 0, 1], (1, 1, 3, 1)).astype(dtype)
    if op == "kv_compact":
        return {"cache": nodes[..., 0], "page_table": [[0]], "prefix_len": [0]}
    if op == "commit_conv":
        return {"conv_state": nodes[:, :, :1], "state_slots": [0], "x": nodes}
    keys = {"k": nodes[..., None], "v": nodes[..., None], "channel_g": -nodes[..., None]}
    return keys | {"state": [[[[[0]]]]], "state_slots": [0], "g": -nodes, "beta": nodes}


@pytest.mark.parametrize(("path", "length"), [([0, 2, -1], 0), ([0, 1, 2], 3)])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *(("kv_compact", dtype) for dtype in (bool, ml_dtypes.float8_e5m2, np.float32)),
        *((op, ml_dtypes.bfloat16) for op in ("commit_conv", "commit_delta_rule")),
    ],
)
def test_a_commit_that_does_nothing_or_ignores_the_path(gen, op, dtype, path, length):
    cases = gen(op, step(op, dtype) | {"accepted_path": [path], "commit_len": [length]})
    own, companion = ({n: a.dtype for n, a in each.inputs.items()} for each in cases.values())
    assert own == companion
    wrong = {"commit_len": [0]}, {"accepted_path": [[0, 1, -1]]}
    assert_only_sound_ports_pass(cases["x.companion"], *wrong)
    skipping = {"accepted_path": [[0, 2, -1]], "commit_len": [2]}
    assert list(gen(op, step(op, dtype) | skipping)) == ["x"]
    with pytest.raises(FormatError, match=f"kdtr gen DIR --op {op} --from FILE"):
        find_bundles(Path("x.kdtr"))
