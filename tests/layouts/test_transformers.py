"""A transformers model, given our mask, scores each node as it scores that node's path alone."""

from inspect import signature
from unittest.mock import patch

import numpy as np
import pytest
from decoding import random_model, torch, transformers
from doc_examples import run_example
from layout_scenes import scene

from kdtr import layouts, reference

PREFIXES = [9, 2, 4]
TREE = scene(9, PREFIXES)["tree"]


@torch.no_grad()
def worst_error(model):
    """Of the logits that the docs' example gives a left-padded batch."""
    longest = max(PREFIXES)
    prompts = torch.from_numpy(np.random.default_rng(0).integers(100, size=(3, longest)))
    positions = torch.arange(longest) - longest + torch.tensor(PREFIXES)[:, None]
    cache = transformers.DynamicCache()
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    model(prompts, attention_mask=positions >= 0, position_ids=positions.relu(), **{keyword: cache})
    given = {"model": model, "cache": cache, "tree": TREE, "prefix_len": PREFIXES}
    logits = run_example("docs/engines.md", "transformers_inputs", **given)["logits"]

    assert logits.isfinite().all()
    errors = []
    for b, prefix in enumerate(PREFIXES):
        paths = {-1: prompts[b, -prefix:].tolist()}
        for node in np.arange(TREE.num_nodes[b]):
            paths[node] = [*paths[TREE.parents[b, node]], TREE.tokens[b, node]]
            alone = model(torch.tensor([paths[node]])).logits[0, -1]
            errors.append((logits[b, node] - alone).abs().max())
    return max(errors)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_without_a_window(family, attention):
    assert worst_error(random_model(family, attn_implementation=attention)) < 1e-4


def test_a_bfloat16_model():
    assert worst_error(random_model("llama", dtype="bfloat16")) < 0.2


@pytest.mark.parametrize(("family", "window"), [("gemma3_text", 6), ("gpt_oss", 5), ("mistral", 2)])
def test_a_window_layer_needs_the_window_in_its_mask(family, window):
    model, inputs = random_model(family, sliding_window=window), layouts.transformers_inputs
    assert worst_error(model) < 1e-4

    def without_it(*arguments, window, **options):
        return inputs(*arguments, **options)

    with patch.object(layouts, "transformers_inputs", without_it):
        assert worst_error(model) > 0.1


def test_the_references_take_bfloat16_tensors():
    logits = torch.arange(4, dtype=torch.bfloat16).reshape(1, 1, 4)
    assert reference.draft_topk(logits, 1).top_token_ids.item() == 3
