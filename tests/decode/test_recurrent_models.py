"""Hybrid models with random weights, through the references and through the kernels."""

import os
from functools import partial

import numpy as np
import pytest
from decoding import (
    DEVICES,
    StandInDrafter,
    assert_trees_mattered,
    decode,
    own_generate,
    random_model,
    random_prompts,
    siblings_as_a_chain,
    torch,
    wrong_nodes_committed,
)

import kdtr
from kdtr import reference
from kdtr.decode import backends
from kdtr.decode.recurrent import RecurrentStates
from kdtr.decode.support import HYBRID_FAMILIES, recurrent_layers
from kdtr.fixtures.op import keywords

PROMPTS = random_prompts(1, 65, 30)
FAULTS = (
    siblings_as_a_chain,
    partial(wrong_nodes_committed, "commit_conv"),
    partial(wrong_nodes_committed, "commit_delta_rule"),
)


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
@pytest.mark.parametrize("device", DEVICES)
def test_the_output_is_the_models_own_and_a_fault_shows(device, family):
    full = device == "cuda" or os.environ.get("KDTR_FULL_DECODE")
    limits, steps = ([600, 150, 290], 200) if full else ([40, 15, 22], 10)
    real_heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = random_model(family, device, **real_heads if full and family == "qwen3_5_text" else {})
    expected = own_generate(model, PROMPTS, limits)
    assert all(len(set(tokens)) > len(tokens) / 4 for tokens in expected), "the model is stuck"

    def run(limits):
        drafter = StandInDrafter(PROMPTS, expected)
        return decode.generate(model, PROMPTS, drafter, max_new_tokens=limits, budget=36)

    result = run(limits)
    print("steps:", [len(paths) for paths in result.paths])
    assert result.tokens == expected
    assert len(result.paths[0]) > steps
    assert_trees_mattered(result, steps // 2)
    for fault in FAULTS if full or family == "qwen3_5_text" else ():
        with fault():
            assert run(12).tokens != [tokens[:12] for tokens in expected], fault


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
@pytest.mark.parametrize("taps", [2, 4])
def test_the_references_give_each_node_what_transformers_layer_gives_its_path(family, taps):
    module = recurrent_layers(random_model(family, linear_conv_kernel_dim=taps))[0]
    states = RecurrentStates([module], 1)
    states.allocate(9)
    parents, accepted = [-1, 0, 0, 1, 2, 4, 1, 5, 7], [0, 2, 4, 5, 7, 8]
    trees = {"parents": torch.tensor([parents]), "num_nodes": torch.tensor([9])}
    prefix = torch.zeros(0, 128)
    for seed, kept in enumerate((2, 6, 0, 1, 1)):
        hidden = torch.from_numpy(np.random.default_rng(seed).normal(size=(1, 9, 128))).float()
        with torch.no_grad():
            ours = states.forward(
                module, hidden, lambda op, own: backends.run(op, own | trees).output
            )
            paths = {-1: []}
            for node, parent in enumerate(parents):
                paths[node] = [*paths[parent], node]
                theirs = module(torch.cat([prefix, hidden[0, paths[node]]])[None])[0, -1]
                torch.testing.assert_close(ours[0, node], theirs, atol=1e-4, rtol=0)
        path = {
            "accepted_path": torch.tensor([[*accepted, -1, -1, -1]]),
            "commit_len": torch.tensor([kept]),
        }
        for op, arguments in states.commits().items():
            backends.run(op, arguments | path)
        prefix = torch.cat([prefix, hidden[0, accepted[:kept]]])


@pytest.mark.parametrize("device", DEVICES)
def test_recorded_commits_lead_to_the_next_steps_states(tmp_path, device):
    model, prompts = random_model("qwen3_5_text", device), random_prompts(5, 3)
    drafter = StandInDrafter(prompts, own_generate(model, prompts, [14, 1]))
    recording = decode.Recording(tmp_path, steps=[1, 2], layers=[0, 2])
    decode.generate(model, prompts, drafter, max_new_tokens=[14, 1], budget=12, record=recording)
    assert not (tmp_path / "kv_compact").exists(), "neither layer has attention"

    def inputs(op, name):
        bundle = dict(kdtr.load(tmp_path / op / f"{name}.kdtr"))
        assert bundle.pop("meta/op") == op
        return keywords({key.removeprefix("in/"): np.array(each) for key, each in bundle.items()})

    for kind, pool in ("conv", "conv_state"), ("delta_rule", "state"):
        committed = inputs(f"commit_{kind}", "step-1")
        getattr(reference, f"commit_{kind}")(**committed)
        for layer, state in zip((0, 2), committed[pool], strict=True):
            before, after = (inputs(f"verify_{kind}", f"step-{n}-layer-{layer}") for n in (1, 2))
            np.testing.assert_allclose(state, after[pool], atol=1e-5)
            assert not np.allclose(state, before[pool], atol=1e-2, equal_nan=True)
            assert np.isfinite(getattr(reference, f"verify_{kind}")(**after).output).all()
