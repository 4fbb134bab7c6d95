"""Recorded steps are the loop's own, and become goldens."""

import numpy as np
import pytest
from click.testing import CliRunner
from decoding import DEVICES, StandInDrafter, decode, own_generate, random_model, random_prompts

import kdtr
from kdtr import reference
from kdtr.cli import main
from kdtr.container import encode
from kdtr.fixtures.op import keywords

PROMPTS, LIMITS = random_prompts(20, 3, 7), [30, 1, 30]
STEP_OPS = (
    "draft_topk",
    "tree_build",
    "target_pick",
    "tree_accept",
    "greedy_step",
    "kv_compact",
    "draft_tree",
)


def inputs(path):
    bundle = dict(kdtr.load(path))
    assert bundle.pop("meta/op") == path.parent.name
    return keywords({name.removeprefix("in/"): np.array(each) for name, each in bundle.items()})


def record(folder, family, device="cpu", dtype="float32"):
    model = random_model(family, device, dtype)
    drafter = StandInDrafter(PROMPTS, own_generate(model, PROMPTS, LIMITS))
    recording = decode.Recording(folder, steps=[1, 2], layers=[1])
    options = {"max_new_tokens": LIMITS, "page_size": 4, "record": recording}
    return decode.generate(model, PROMPTS, drafter, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_a_recorded_step_replays_to_the_next(tmp_path, device):
    result = record(tmp_path, "deepseek_v3", device)
    given = {op: inputs(tmp_path / op / "step-1.kdtr") for op in STEP_OPS}
    replayed = {op: getattr(reference, op)(**given[op]) for op in STEP_OPS}
    equal = np.testing.assert_array_equal
    equal(replayed["draft_topk"].top_token_ids, given["tree_build"]["top_token_ids"])
    equal(replayed["tree_build"].tokens, given["tree_accept"]["tokens"])
    equal(replayed["target_pick"].target_predict, given["tree_accept"]["target_predict"])
    equal(replayed["tree_accept"].accepted_path, given["kv_compact"]["accepted_path"])
    equal(replayed["tree_accept"].proposed, replayed["greedy_step"].proposed)
    assert given["kv_compact"]["commit_len"][1] == 0
    assert any(result.ranks[0][1] + result.ranks[2][1]), "no row moved"

    after = inputs(tmp_path / "verify_attn_mla" / "step-2-layer-1.kdtr")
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
    record(tmp_path / "steps", family, dtype=dtype)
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
