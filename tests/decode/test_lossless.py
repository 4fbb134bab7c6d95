"""DeepSeek-V3 and Qwen3 with random weights, through the references and through the kernels."""

import os

import pytest
from decoding import (
    DEVICES,
    FAULTS,
    NEAR_TIE,
    StandInDrafter,
    assert_trees_mattered,
    decode,
    own_generate,
    random_model,
    random_prompts,
    shortfalls,
    worst_shortfall,
)

PROMPTS = random_prompts(1, 83, 30)
BUDGET = 36  # two mask words


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_output_is_the_models_own_and_a_fault_shows(device, family, dtype):
    full = device == "cuda" or os.environ.get("KDTR_FULL_DECODE")
    limits, steps = ([580, 150, 290], 200) if full else ([50, 21, 33], 15)
    # Rounding also decides the router's near-ties. A swapped expert of the full size would move the
    # logits by far more than any rounding does.
    quiet = (family, dtype) == ("deepseek_v3", "bfloat16")
    model = random_model(family, device, dtype, **{"routed_scaling_factor": 0.05} if quiet else {})
    expected = own_generate(model, PROMPTS, limits)
    assert all(len(set(tokens)) > len(tokens) / 4 for tokens in expected), "the model is stuck"

    def run(limits, asked=None):
        drafter = StandInDrafter(PROMPTS, expected, model=asked)
        return decode.generate(model, PROMPTS, drafter, max_new_tokens=limits, budget=BUDGET)

    def lossless(outputs):
        wanted = [tokens[: len(ours)] for tokens, ours in zip(expected, outputs, strict=True)]
        if dtype == "float32":
            return outputs == wanted
        worst = worst_shortfall(model, PROMPTS, outputs, wanted)
        print(f"the worst token is {worst:.4f} below the best; a near-tie is within {NEAR_TIE}")
        return worst <= NEAR_TIE

    result = run(limits, asked=model)
    print("steps:", [len(paths) for paths in result.paths])
    assert [len(tokens) for tokens in result.tokens] == limits
    assert lossless(result.tokens)
    assert len(result.paths[0]) > steps
    assert_trees_mattered(result, steps // 2)
    for fault in FAULTS:
        with fault():
            broken = run(20)
        assert not lossless(broken.tokens), fault.__name__


def test_most_runners_up_are_no_near_tie():
    model = random_model("qwen3", dtype="bfloat16")
    (tokens,) = own_generate(model, PROMPTS[:1], [60])
    below = shortfalls(model, PROMPTS[0], tokens)
    below.sort(axis=1)
    assert (below[:, 1] > NEAR_TIE).mean() > 0.6
