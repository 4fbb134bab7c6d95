"""Long outputs of models with random weights, through the references and through the kernels."""

import copy
import os

import numpy as np
import pytest
from decoding import (
    DEVICES,
    FAULTS,
    RECURRENT_FAULTS,
    assert_lossless,
    assert_trees_mattered,
    own_generate,
    random_model,
    random_prompts,
    speculate,
    torch,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

from kdtr.decode.support import HYBRID_FAMILIES

PROMPTS = random_prompts(1, 83, 30)
HYBRID = random_prompts(1, 65, 30), RECURRENT_FAULTS
BUDGET = 36  # two mask words
# bfloat16 keeps 8 bits, so a rounding is off by at most 2^-8 of its value. About 64 roundings lie
# between a token and the logits of a two-layer model, and independent errors add as squares.
NEAR_TIE = 64**0.5 * 2**-8


def shortfalls(model, prompt, tokens):
    """By teacher forcing in float32: how far each possible token is below the best, relatively."""
    exact = copy.deepcopy(model).float()
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        logits = exact(torch.tensor([prompt + tokens[:-1]], device=model.device)).logits
    logits = logits[0, len(prompt) - 1 :].cpu().numpy()
    best = logits.max(axis=1, keepdims=True)
    return (best - logits) / np.abs(best)


def worst_shortfall(model, prompts, outputs, expected):
    """Over every token of `outputs`, and the token of `expected` where the two first part."""
    worst = 0
    for prompt, ours, theirs in zip(prompts, outputs, expected, strict=True):
        below = shortfalls(model, prompt, ours)
        parted = [i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b][:1]
        worst = max(worst, *below[range(len(ours)), ours], *(below[i, theirs[i]] for i in parted))
    print(f"the worst token is {worst:.4f} below the best; a near-tie is within {NEAR_TIE}")
    return worst


def lengths(device, family):
    """The limits, and how many steps the first request takes at least."""
    is_full = device == "cuda" or os.environ.get("KDTR_FULL_DECODE")
    if family in HYBRID_FAMILIES:
        return ([600, 150, 290], 200) if is_full else ([40, 15, 22], 10)
    return ([580, 150, 290], 200) if is_full else ([50, 21, 33], 15)


def assert_long_and_varied(result, limits, steps):
    assert [len(tokens) for tokens in result.tokens] == limits
    assert all(len(set(tokens)) > len(tokens) / 4 for tokens in result.tokens), "the model is stuck"
    assert len(result.paths[0]) > steps
    assert_trees_mattered(result, steps // 2)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3", *HYBRID_FAMILIES])
@pytest.mark.parametrize("device", DEVICES)
def test_the_output_is_the_models_own_and_a_fault_shows(device, family):
    limits, steps = lengths(device, family)
    wide = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = random_model(family, device, **wide if (family, steps) == ("qwen3_5_text", 200) else {})
    prompts, faults = HYBRID if family in HYBRID_FAMILIES else (PROMPTS, FAULTS)
    result = assert_lossless(model, prompts, limits, faults=faults, budget=BUDGET)
    assert_long_and_varied(result, limits, steps)


# Rounding also decides a router's near-ties. A swapped expert of the full size would move the
# logits by far more than any rounding does.
@pytest.mark.parametrize(
    ("family", "settings"), [("deepseek_v3", {"routed_scaling_factor": 0.05}), ("qwen3", {})]
)
@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_differs_only_at_near_ties_and_a_fault_shows(device, family, settings):
    model = random_model(family, device, "bfloat16", **settings)
    limits, steps = lengths(device, family)
    expected = own_generate(model, PROMPTS, limits)
    result = speculate(model, PROMPTS, limits, expected, ask=True, budget=BUDGET)
    assert worst_shortfall(model, PROMPTS, result.tokens, expected) <= NEAR_TIE
    assert_long_and_varied(result, limits, steps)
    for fault in FAULTS:
        with fault():
            broken = speculate(model, PROMPTS, 20, expected, budget=BUDGET)
        assert worst_shortfall(model, PROMPTS, broken.tokens, expected) > NEAR_TIE, fault


def test_most_runners_up_are_no_near_tie():
    model = random_model("qwen3", dtype="bfloat16")
    (tokens,) = own_generate(model, PROMPTS[:1], [60])
    assert (np.sort(shortfalls(model, PROMPTS[0], tokens))[:, 1] > NEAR_TIE).mean() > 0.6
