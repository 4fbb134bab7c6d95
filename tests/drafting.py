"""DFlash models with seeded weights, and targets whose tokens their trees can guess."""

from decoding import random_model, seed_weights, transformers
from model_extra import require_packages

require_packages("dflash")

import dflash  # noqa: E402

VOCABULARY = 8
SELECTOR = {"selector_rank": 4, "selector_top_k": 6, "conv_kernel_size": 2, "conv_group_size": 16}


def small_target(family="qwen3", device="cpu", dtype="float32", **settings):
    return random_model(family, device, dtype, **{"vocab_size": VOCABULARY} | settings)


def random_drafter(target, lattice=False, **settings):
    defaults = {
        "vocab_size": target.config.get_text_config().vocab_size,
        "hidden_size": target.config.get_text_config().hidden_size,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_target_layers": target.config.get_text_config().num_hidden_layers,
        "target_layer_ids": [0, 1],
        "block_size": 5,
        "mask_token_id": 2,
    }
    config = transformers.Qwen3Config(**defaults | SELECTOR | settings)
    model = (dflash.DFlash2DraftModel if lattice else dflash.DFlashDraftModel)(config)
    seed_weights(model, seed=1)
    return model.to(target.device, target.dtype).eval()
