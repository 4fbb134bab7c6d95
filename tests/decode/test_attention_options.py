"""Gemma 2's soft cap and gpt-oss's sinks, against transformers' own attention."""

import importlib
from types import SimpleNamespace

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
    torch,
)

from kdtr import InputError, reference
from kdtr.decode import target
from kdtr.spec.masks import pack_mask

PROMPTS, LIMITS = random_prompts(19, 4), [30, 17]


def run(model, answers=([], [])):
    return decode.generate(model, PROMPTS, StandInDrafter(PROMPTS, answers), max_new_tokens=LIMITS)


@pytest.mark.parametrize(("family", "argument"), [("gemma2", "softcap"), ("gpt_oss", "s_aux")])
@pytest.mark.parametrize("device", DEVICES)
def test_the_output_is_the_models_own_only_with_its_option(device, family, argument, monkeypatch):
    model = random_model(family, device)
    expected = own_generate(model, PROMPTS, LIMITS)
    result = run(model, expected)
    assert result.tokens == expected
    assert_trees_mattered(result, 3)
    monkeypatch.delitem(target.GQA_OPTIONS, argument)
    monkeypatch.setattr(target, "NO_EFFECT", target.NO_EFFECT | {argument})
    assert run(model, expected).tokens != expected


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
        run(model)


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
