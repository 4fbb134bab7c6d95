"""Gemma 2's soft cap and gpt-oss's sinks, against transformers' own attention."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
from decoding import DEVICES, assert_lossless, random_model, random_prompts, speculate, torch

from kdtr import InputError, reference
from kdtr.decode import target
from kdtr.spec.masks import pack_mask

PROMPTS, LIMITS = random_prompts(19, 4), [30, 17]


@pytest.mark.parametrize(("family", "argument"), [("gemma2", "softcap"), ("gpt_oss", "s_aux")])
@pytest.mark.parametrize("device", DEVICES)
def test_the_output_is_the_models_own_only_with_its_option(device, family, argument, monkeypatch):
    model = random_model(family, device)
    expected = assert_lossless(model, PROMPTS, LIMITS, 3).tokens
    monkeypatch.delitem(target.GQA_OPTIONS, argument)
    monkeypatch.setattr(target, "NO_EFFECT", target.NO_EFFECT | {argument})
    assert speculate(model, PROMPTS, LIMITS, expected).tokens != expected


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", {"position_bias": 1}),
        ("llama", {"is_causal": False}),
        ("deepseek_v3", {"sliding_window": 4}),
    ],
)
def test_an_argument_that_the_loop_cannot_apply_is_refused(family, extra):
    model = random_model(family)
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, arguments, keywords: (arguments, keywords | extra), with_kwargs=True
    )
    with pytest.raises(InputError, match=f"Attention passes {next(iter(extra))} to attention"):
        speculate(model, PROMPTS, LIMITS)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_reference_is_transformers_eager_attention(family):
    rng, prefix, nodes = np.random.default_rng(0), 5, 7
    q = rng.normal(size=(1, nodes, 6, 8)).astype("f4")
    k, v = (rng.normal(size=(1, prefix + nodes, 2, size)).astype("f4") for size in (8, 3))
    tree, sinks = rng.random((nodes, nodes)) < 0.5, rng.normal(2, 2, 6).astype("f4")
    option = {"softcap": 1.5} if family == "gemma2" else {"sinks": sinks}
    ours = reference.verify_attn_gqa(
        q, k, v, [[0]], [prefix], pack_mask(tree[None]), [nodes], 0.7, v_dim=3, **option
    )

    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    module = SimpleNamespace(num_key_value_groups=3, training=False, sinks=torch.tensor(sinks))
    visible = np.hstack([np.ones((nodes, prefix), bool), tree])
    theirs, _ = modeling.eager_attention_forward(
        module,
        *(torch.tensor(each).transpose(1, 2) for each in (q, k, v)),
        torch.where(torch.tensor(visible), 0, -torch.inf),
        scaling=0.7,
        softcap=option.get("softcap"),
    )
    np.testing.assert_allclose(ours.output, theirs.numpy(), atol=1e-5)
