"""Recorded steps are the loop's own, and become goldens."""

import numpy as np
import pytest
from click.testing import CliRunner
from decoding import (
    DEVICES,
    assert_lossless,
    decode,
    own_generate,
    random_model,
    random_prompts,
    recorded,
    speculate,
)

import kdtr
from kdtr import reference
from kdtr.cli import main
from kdtr.container import encode

PROMPTS, LIMITS = random_prompts(20, 3, 7), [30, 1, 30]
STEP_OPS = "draft_topk", "tree_build", "target_pick", "tree_accept", "kv_compact"
STEP_OPS += "greedy_step", "draft_tree"


@pytest.mark.parametrize("device", DEVICES)
def test_a_recorded_step_replays_to_the_next(tmp_path, device):
    model, record = random_model("deepseek_v3", device), decode.Recording(tmp_path, [1, 2], [1])
    result = assert_lossless(model, PROMPTS, LIMITS, page_size=4, record=record)
    given = {op: recorded(tmp_path, op, "step-1") for op in STEP_OPS}
    replayed = {op: getattr(reference, op)(**given[op]) for op in STEP_OPS}
    equal = np.testing.assert_array_equal
    equal(replayed["draft_topk"].top_token_ids, given["tree_build"]["top_token_ids"])
    equal(replayed["tree_build"].tokens, given["tree_accept"]["tokens"])
    equal(replayed["target_pick"].target_predict, given["tree_accept"]["target_predict"])
    equal(replayed["tree_accept"].accepted_path, given["kv_compact"]["accepted_path"])
    equal(replayed["tree_accept"].proposed, replayed["greedy_step"].proposed)
    assert given["kv_compact"]["commit_len"][1] == 0
    assert any(result.ranks[0][1] + result.ranks[2][1]), "no row moved"

    after = recorded(tmp_path, "verify_attn_mla", "step-2-layer-1")
    assert after["kv_cache"].shape[1:] == (4, 512 + 64)
    assert after["v_dim"] == 512
    equal(np.unique(after["page_table"]), range(-1, len(after["kv_cache"])))
    assert (np.diff(after["page_table"][0, :5]) != 1).any(), "the pages are in order"
    for b in 0, 2:
        start, length = len(result.paths[b][0]), len(result.paths[b][1])
        proposed = replayed["tree_accept"].proposed[b, :length]
        assert proposed.tolist() == result.tokens[b][start : start + length]
        page, row = np.divmod(np.arange(after["prefix_len"][b]), 4)
        compacted = replayed["kv_compact"].cache[0, given["kv_compact"]["page_table"][b, page], row]
        equal(compacted, after["kv_cache"][after["page_table"][b, page], row])


@pytest.mark.parametrize(
    ("family", "dtype", "attention"),
    [("deepseek_v3", "bfloat16", "verify_attn_mla"), ("mistral", "float32", "verify_attn_gqa")],
)
def test_gen_makes_goldens_of_a_recording(tmp_path, family, dtype, attention):
    record = decode.Recording(tmp_path / "steps", steps=[1, 2], layers=[1])
    answers = own_generate(model := random_model(family, dtype=dtype), PROMPTS, LIMITS)
    speculate(model, PROMPTS, LIMITS, answers, page_size=4, record=record)
    files = sorted((tmp_path / "steps").glob("*/*"))
    assert [file.parent.name for file in files] == sorted(2 * [*STEP_OPS, attention])
    assert sum(file.stat().st_size for file in files) < 2e6
    for file in files:
        op = file.parent.name
        arguments = ["gen", str(tmp_path / "golden"), "--op", op, "--from", str(file)]
        done = CliRunner().invoke(main, arguments)
        assert done.exit_code == 0, done.output
        golden = kdtr.load(tmp_path / "golden" / op / file.name)
        assert encode({name: golden[name] for name in kdtr.load(file)}) == file.read_bytes()
    done = CliRunner().invoke(main, ["check", str(tmp_path / "golden"), "--impl", "kdtr.reference"])
    assert done.exit_code == 0, done.output
    assert (tmp_path / "golden" / attention / "step-2-layer-1.kdtr").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_recorded_commits_lead_to_the_next_steps_states(tmp_path, device):
    model, record = random_model("qwen3_5_text", device), decode.Recording(tmp_path, [1, 2], [0, 2])
    assert_lossless(model, random_prompts(5, 3), [14, 1], budget=12, record=record)
    assert not (tmp_path / "kv_compact").exists(), "neither layer has attention"
    for kind, pool in ("conv", "conv_state"), ("delta_rule", "state"):
        committed, verify = recorded(tmp_path, f"commit_{kind}", "step-1"), f"verify_{kind}"
        getattr(reference, f"commit_{kind}")(**committed)
        for layer, state in zip((0, 2), committed[pool], strict=True):
            before, after = (recorded(tmp_path, verify, f"step-{n}-layer-{layer}") for n in (1, 2))
            np.testing.assert_allclose(state, after[pool], atol=1e-5)
            assert not np.allclose(state, before[pool], atol=1e-2, equal_nan=True)
            assert np.isfinite(getattr(reference, verify)(**after).output).all()
