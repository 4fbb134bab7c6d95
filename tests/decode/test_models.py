"""Which models run, which are refused, and that none is changed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from decoding import (
    DEVICES,
    FAULTS,
    assert_lossless,
    decode,
    own_generate,
    random_model,
    random_prompts,
    speculate,
    torch,
)
from shipped import SHIPPED, rename_weights, ship
from transformers import LlamaConfig

from kdtr import InputError, reference
from kdtr.decode.support import GQA_FAMILIES, MLA_FAMILIES

PROMPTS, LIMITS = random_prompts(11, 4), [14, 9]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
DYNAMIC, LAYER = {"rope_type": "dynamic", "factor": 2.0}, "model.layers.1.self_attn"
EAGER = LlamaConfig(attn_implementation="eager")
VARIANTS = [
    ("llama", {"is_causal": True, "sliding_window": 24}),  # as many keys as a request reaches
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
    ("deepseek_v3", {"rope_parameters": YARN | {"original_max_position_embeddings": 512}}),
    ("gpt2", {"n_positions": 24, "scale_attn_by_inverse_layer_idx": True}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 4}),
]


def run(model, answers=None):
    return speculate(model, PROMPTS, LIMITS, answers, page_size=3).tokens


def edited(family, path, name, change):
    """A model in which `change` has replaced an attribute of the module at `path`."""
    module = (model := random_model(family)).get_submodule(path)
    setattr(module, name, change(getattr(module, name)))
    return model


@pytest.mark.parametrize(
    ("family", "settings"), [(family, {}) for family in GQA_FAMILIES + MLA_FAMILIES] + VARIANTS
)
def test_every_family_is_lossless(family, settings):
    model = random_model(family, **settings)
    expected = own_generate(model, PROMPTS, LIMITS)
    assert len(set(expected[0])) > 4, "the model is stuck"
    assert run(model, expected) == expected


@pytest.mark.parametrize("model_type", SHIPPED)
def test_checkpoints_load_as_they_ship(model_type, tmp_path):
    saved = ship(tmp_path, model_type)
    result = assert_lossless(decode.load_model(tmp_path), PROMPTS, LIMITS, faults=FAULTS[:1])
    assert result.tokens == own_generate(saved, PROMPTS, LIMITS) == run(saved, result.tokens)


@pytest.mark.parametrize("model_type", ["kimi_k25", "gemma3"])
def test_a_multimodal_checkpoint_needs_only_its_text_weights(model_type, tmp_path):
    expected = own_generate(ship(tmp_path, model_type), PROMPTS, LIMITS)
    rename_weights(tmp_path, "", "", within="language_model")
    assert run(decode.load_model(tmp_path), expected) == expected
    rename_weights(tmp_path, "model.norm", "other")
    with pytest.raises(InputError, match=r"lacks weights, such as \S*language_model.norm"):
        decode.load_model(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["OtherForCausalLM"]}, "custom code"),
        ({"num_hidden_layers": 3}, "lacks weights, such as model.layers.2"),
        ({"quantization_config": {"quant_method": "other"}}, "Unknown quantization type"),
    ],
)
def test_a_checkpoint_that_would_load_wrongly_is_refused(fields, message, tmp_path):
    ship(tmp_path, "kimi_k2")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with pytest.raises(InputError, match=f"cannot be loaded: .*{message}"):
        decode.load_model(tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "causal language model, not Linear"),
        (lambda: random_model("llama").model, "causal language model, not LlamaModel"),
        (lambda: random_model("olmo"), "unsupported family 'olmo'"),
        (lambda: random_model("qwen3_5_text", hidden_act="gelu"), "SiLU, but .* has 'gelu'"),
        (lambda: random_model("qwen3_5_text", linear_conv_kernel_dim=5), "T must be from 2 to 4"),
        (lambda: random_model("llama", sliding_window=23), "to 23 keys.*sliding_window"),
        (lambda: random_model("deepseek_v3", sliding_window=4), "sliding_window"),
        (lambda: random_model("gpt2", attention_chunk_size=4), "attention_chunk_size"),
        (lambda: random_model("mistral", sliding_window=1), "sliding_window is 1"),
        (lambda: random_model("llama").train(), "call model.eval"),
        (lambda: random_model("llama", dtype="float64"), "not torch.float64"),
        (lambda: random_model("llama", "meta"), "not on meta"),
        (lambda: random_model("gpt2", n_positions=23), "may reach 25 tokens.* ends at 24"),
        (lambda: random_model("gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (lambda: random_model("llama", rope_parameters=DYNAMIC), "dynamic RoPE"),
        (lambda: edited("llama", "", "lm_head", lambda head: head.to("meta")), "is on cpu, meta"),
        (lambda: edited("deepseek_v3", LAYER, "kv_b_proj", torch.nn.Sequential), "a Sequential"),
        (lambda: edited("llama", LAYER, "config", lambda _: EAGER), "2 layers, but .* 1 times"),
    ],
)
def test_an_unsupported_model_is_refused(make, message):
    model = make()
    with pytest.raises(InputError, match=message):
        decode.generate(model, PROMPTS, lambda _: torch.zeros(2, 1, 499), max_new_tokens=LIMITS)


@pytest.mark.parametrize(
    ("family", "op"),
    [
        ("deepseek_v3", "verify_attn_mla"),
        ("qwen3", "verify_attn_gqa"),
        ("qwen3_5_text", "verify_delta_rule"),
    ],
)
def test_the_model_is_left_as_it_was_even_by_an_error(family, op, monkeypatch):
    model = random_model(family)

    def state():
        attributes = [
            (each, set(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()
        ]
        return attributes, dict(vars(model.config)), own_generate(model, PROMPTS, LIMITS)

    def interrupt(**arguments):
        raise KeyboardInterrupt

    before = state()
    run(model)
    assert state() == before
    monkeypatch.setattr(reference, op, interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(model)
    assert state() == before


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
@pytest.mark.parametrize("device", DEVICES)
def test_threads_take_turns(device, family):
    model = random_model(family, device)
    expected = own_generate(model, PROMPTS, LIMITS)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [model] * 3, [expected] * 3)) == [expected] * 3
    assert own_generate(model, PROMPTS, LIMITS) == expected


def test_another_threads_own_pass_is_refused_during_ours():
    model = random_model("llama")

    def intrude(*unused):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model, torch.tensor([[1]])).result()

    with model.lm_head.register_forward_hook(intrude), pytest.raises(InputError, match="thread"):
        run(model)
