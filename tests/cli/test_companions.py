"""Where a wrong port could pass a user's own case, `gen --from` writes one that it can't."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from standard_goldens import goldens

import kdtr
from kdtr import FormatError
from kdtr.fixtures.bundles import find_bundles
from kdtr.fixtures.op import keywords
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


def answer(golden, **changes):
    return vars(golden.op.reference(**keywords(golden.inputs | changes)))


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
    for mask in CAUSAL, np.ones_like(CAUSAL), np.zeros_like(CAUSAL):
        output = answer(golden, visibility=pack_mask(mask[None]))["output"]
        assert golden.op.judge(golden, {"output": output}, False).grade is Grade.WRONG
    for sound in (each for each in golden.op.mutants() if each.grade is Grade.EXACT):
        assert golden.op.judge(golden, sound.run(golden), False).grade is Grade.EXACT, sound.name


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
    hot = answer(golden, temperature=2 * golden.inputs["temperature"])
    assert golden.op.judge(golden, hot, False).grade is Grade.WRONG
    for sound in (each for each in golden.op.mutants() if each.grade is Grade.EXACT):
        assert golden.op.judge(golden, sound.run(golden), False).grade is Grade.EXACT, sound.name
    assert large.op.companion(large) is None


@pytest.mark.parametrize("dtype", [bool, ml_dtypes.float8_e5m2, np.float32])
def test_a_compaction_that_does_nothing(gen, dtype):
    inputs = {"cache": np.array([[[0, 0, 1]]], dtype), "page_table": [[0]], "prefix_len": [0]}
    golden = gen("kv_compact", inputs | {"accepted_path": [[0, 1, -1]], "commit_len": [2]})
    golden = golden["x.companion"]
    assert golden.inputs["cache"].dtype == dtype
    assert golden.op.judge(golden, {"cache": golden.inputs["cache"]}, False).grade is Grade.WRONG
    moving = inputs | {"accepted_path": [[0, 2, -1]], "commit_len": [2]}
    assert list(gen("kv_compact", moving)) == ["x"]
    with pytest.raises(FormatError, match="kdtr gen DIR --op kv_compact --from FILE"):
        find_bundles(Path("x.kdtr"))
