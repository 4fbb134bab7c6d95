"""A transformers model, given our mask, scores each node as it scores that node's path alone."""

import inspect

import numpy as np
import pytest
from layout_scenes import scene

from kdtr import layouts, reference

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PREFIXES = [6, 2, 4]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_a_left_padded_batch(attention):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        attn_implementation=attention,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    tree, longest = scene(9, PREFIXES)["tree"], max(PREFIXES)
    prompts = torch.randint(100, (len(PREFIXES), longest))
    positions = torch.arange(longest) - longest + torch.tensor(PREFIXES)[:, None]
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = model(prompts, attention_mask=positions >= 0, position_ids=positions)[name]

    inputs = layouts.transformers_inputs(
        tree, PREFIXES, longest, dtype=model.dtype, left_padded=True
    )
    tensors = {name: torch.from_numpy(array) for name, array in vars(inputs).items()}
    logits = model(torch.from_numpy(tree.tokens), **{name: cache}, **tensors).logits

    assert logits.isfinite().all()
    for b, prefix in enumerate(PREFIXES):
        paths = {-1: prompts[b, -prefix:].tolist()}
        for node in np.arange(tree.num_nodes[b]):
            paths[node] = [*paths[tree.parents[b, node]], tree.tokens[b, node]]
            alone = model(torch.tensor([paths[node]])).logits[0, -1]
            torch.testing.assert_close(logits[b, node], alone, atol=1e-4, rtol=0)


def test_the_references_take_bfloat16_tensors():
    logits = torch.arange(4, dtype=torch.bfloat16).reshape(1, 1, 4)
    assert reference.draft_topk(logits, 1).top_token_ids.item() == 3
