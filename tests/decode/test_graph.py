"""Steps that are replayed from a CUDA graph, and what happens where they cannot be."""

import warnings
from unittest.mock import patch

import pytest
from decoding import StandInDrafter, assert_trees_mattered, decode, own_generate, torch
from drafting import VOCABULARY, random_drafter, small_target

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

PROMPTS, LIMITS = [[3, 1, 4, 1, 5, 2, 6] * 20, [7], [2, 5]], [40, 13, 0]
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


def run(target, drafter, **options):
    """The result, the number of replays, and what kdtr warned of."""
    replay = torch.cuda.CUDAGraph.replay
    with (
        patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as spy,
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        options = {"max_new_tokens": LIMITS, "budget": 40} | options
        result = decode.generate(target, PROMPTS, drafter, **options)
    return result, spy.call_count, [str(w.message) for w in said if w.category is RuntimeWarning]


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("qwen3", "float32", {}),
        ("qwen3", "bfloat16", {}),
        ("qwen3", "bfloat16", WINDOW | {"lattice": True, "is_causal": False}),
        ("deepseek_v3", "float32", {}),
        ("qwen3_5_text", "float32", {"lattice": True}),
    ],
)
def test_the_whole_step_is_replayed_and_gives_the_same_tokens(family, dtype, settings):
    target = small_target(family, "cuda", dtype)
    drafter = decode.DFlashDrafter(random_drafter(target, **settings))
    sampled = {"temperature": [1.5, 0, 1], "top_k": 5, "top_p": 0.9, "seed": 3}
    for options in sampled, {"stop_tokens": [4]}, {}:
        eager, replays, said = run(target, drafter, graph=False, **options)
        assert (replays, said) == (0, [])
        result, replays, said = run(target, drafter, **options)
        assert (result, said) == (eager, [])
        assert replays - max(map(len, result.paths)) in (-1, 0)  # the last may be a spare one
    assert sum(map(any, result.ranks[0])) >= 3, "hardly a step took a later sibling"
    if dtype == "float32":
        assert_trees_mattered(result, 3)
        assert result.tokens == own_generate(target, PROMPTS, LIMITS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_repetition_penalty_is_replayed(dtype):
    target = small_target("qwen3", "cuda", dtype, vocab_size=40)
    target.generation_config.repetition_penalty = 1.5
    drafter = decode.DFlashDrafter(random_drafter(target))
    result, replays, said = run(target, drafter)
    assert (result, said) == (run(target, drafter, graph=False)[0], [])
    assert replays > 5
    assert dtype != "float32" or result.tokens == own_generate(target, PROMPTS, LIMITS)


def test_the_next_step_is_queued_before_a_result_is_read():
    target, leads = small_target(device="cuda"), []
    drafter = decode.DFlashDrafter(random_drafter(target))

    def progress(so_far):
        launched = 1 + torch.cuda.CUDAGraph.replay.call_count
        leads.append(launched - len(so_far.paths[0]))

    run(target, drafter, progress=progress)
    assert set(leads[1:-1]) == {1}


def test_a_function_drafts_outside_the_graph():
    target = small_target(device="cuda")
    expected = own_generate(target, PROMPTS, LIMITS)
    result, replays, (said,) = run(target, StandInDrafter(PROMPTS, expected, VOCABULARY))
    assert "a drafter that takes lists of tokens" in said
    assert (result.tokens, replays) == (expected, len(result.paths[0]) - 1)


@pytest.mark.parametrize("culprit", ["target", "draft"])
def test_a_model_that_waits_for_the_gpu_runs_without_a_graph(culprit):
    target = small_target(device="cuda")
    draft = random_drafter(target)
    expected = own_generate(target, PROMPTS, LIMITS)

    def wait(module, arguments, output):
        output.sum().item()

    layers = target.model.layers if culprit == "target" else draft.layers
    with layers[1].mlp.register_forward_hook(wait):
        result, replays, (said,) = run(target, decode.DFlashDrafter(draft))
    assert "cannot hold the models" in said
    assert (result.tokens, replays) == (expected, 0)
    assert torch.randn(1, device="cuda").isfinite().item(), "torch is out of its capture"
    assert run(target, decode.DFlashDrafter(draft))[1] > 0


def test_a_recorded_step_runs_between_replayed_ones(tmp_path):
    target = small_target(device="cuda")
    drafter = decode.DFlashDrafter(random_drafter(target))
    result, replays, _ = run(target, drafter, record=decode.Recording(tmp_path, steps=[0, 5]))
    assert result.tokens == own_generate(target, PROMPTS, LIMITS)
    assert replays == len(result.paths[0]) - 3
    assert (tmp_path / "tree_build" / "step-5.kdtr").exists()
