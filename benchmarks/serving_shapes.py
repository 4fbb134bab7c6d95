"""Writes configs with the shapes of large models and their drafters, to time with random weights.

python -m benchmarks.serving_shapes DIR
python -m benchmarks.serving DIR/qwen3-4b DIR/qwen3-4b-drafter --prefix 512 \\
    --engine '{"load_format": "dummy", "skip_tokenizer_init": true}'

Random weights accept next to nothing, so only "ms a step" means anything. With
"log_level": "info", SGLang logs the memory of a hybrid's recurrent states as "Mamba Cache".
"""

from pathlib import Path

import click
from transformers import DeepseekV3Config, Qwen3_5Config, Qwen3Config

QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_5_9B = {"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_5_9B_LAYERS = {
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "full_attention_interval": 4,  # SGLang reads this instead
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# One of eight ranks of Kimi K2: its attention in full, and a small MLP in place of the experts.
KIMI_RANK = {
    "vocab_size": 163840 // 8,
    "hidden_size": 7168,
    "intermediate_size": 2048 // 8,
    "num_attention_heads": 64 // 8,
    "max_position_embeddings": 131072,
}


def drafter(shape, target_layers, block):
    own = {"block_size": block, "mask_token_id": 0}
    more = {"num_hidden_layers": 5, "num_target_layers": target_layers, "dflash_config": own}
    return Qwen3Config(**shape, **more, architectures=["DFlashDraftModel"])


CONFIGS = {
    "qwen3-4b": Qwen3Config(**QWEN3_4B, num_hidden_layers=36, architectures=["Qwen3ForCausalLM"]),
    "qwen3-4b-drafter": drafter(QWEN3_4B, 36, block=16),
    "qwen3.5-9b": Qwen3_5Config(
        text_config=QWEN3_5_9B | QWEN3_5_9B_LAYERS,
        language_model_only=True,
        architectures=["Qwen3_5ForConditionalGeneration"],
    ),
    "qwen3.5-9b-drafter": drafter(QWEN3_5_9B | {"num_key_value_heads": 8}, 32, block=16),
    "kimi-rank": DeepseekV3Config(
        **KIMI_RANK,
        num_key_value_heads=8,
        num_hidden_layers=61,
        first_k_dense_replace=61,
        moe_layer_freq=1,
        architectures=["DeepseekV3ForCausalLM"],
    ),
    "kimi-rank-drafter": drafter(KIMI_RANK | {"num_key_value_heads": 1}, 61, block=8),
}


@click.command(help=__doc__)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def main(folder):
    for name, config in CONFIGS.items():
        config.dtype = "bfloat16"
        config.save_pretrained(folder / name)


if __name__ == "__main__":
    main()
