"""Random models and their drafters, saved as the real checkpoints are."""

from decoding import random_model
from drafting import SELECTOR, random_drafter
from shipped import SHIPPED, rename_weights, ship

BLOCK = 4
SMALL = {"skip_tokenizer_init": True, "context_length": 256, "grammar_backend": "none"}
# Sizes that SGLang's GPU kernels take, and the keys that it reads from the released configs.
KIMI = {"qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 64}
KIMI |= {"moe_layer_freq": 1, "scoring_func": "sigmoid"}
MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"],
    "full_attention_interval": 3,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
QWEN3_5 = HYBRID | {"rope_parameters": MROPE | {"rope_type": "default", "rope_theta": 10000.0}}
EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "tie_word_embeddings": True}
GEMMA4 = GEMMA | {  # whose last two layers read the caches of the first two
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 128,
    "sliding_window": 6,
    "hidden_size_per_layer_input": 0,
}
SETTINGS = {
    "kimi_k2": KIMI,
    "kimi_k25": KIMI,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS,
    "qwen3_next": HYBRID | EXPERTS,
    "gpt_oss": {"intermediate_size": 64, "swiglu_limit": 7.0},
    "gemma2": GEMMA | {"hidden_act": "gelu_pytorch_tanh", "final_logit_softcapping": 5.0},
    "gemma3": GEMMA,
    "gemma4_text": GEMMA4,
}


def _saved_target(folder, family, **settings):
    settings |= SETTINGS.get(family, {})
    if family in SHIPPED:
        model = ship(folder, family, **settings)
    else:
        (model := random_model(family, **settings)).save_pretrained(folder)
    if model.config.tie_word_embeddings:  # or it would repeat its input for ever
        model.lm_head.weight.data /= 128
        model.get_decoder().norm.weight.data += 8
        model.save_pretrained(folder)
    # transformers' vision towers no longer have the released layout, which SGLang expects.
    within = "language_model" * (family == "kimi_k25")
    rename_weights(folder, "vision_tower", "vision_tower.vision_model", within)
    return model


def saved_pair(folder, family, vocabulary=40, lattice=False, **drafter_settings):
    """The model, its folder and a drafter's."""
    model = _saved_target(folder / "model", family, vocab_size=vocabulary, num_hidden_layers=3)
    own = {"mask_token_id": 0, "target_layer_ids": [0, 1], "block_size": BLOCK}
    own |= SELECTOR if lattice else dict.fromkeys(SELECTOR, 0)
    drafter = random_drafter(
        model, lattice, **own, dflash_config=own, intermediate_size=128, **drafter_settings
    )
    drafter.norm.weight.data *= 4 if model.config.tie_word_embeddings else 0.5
    drafter.save_pretrained(folder / "drafter")
    rename_weights(folder / "drafter", "codebook.weight", "codebook")  # as they are released
    return model, folder / "model", folder / "drafter"
