"""Seeded checkpoints whose config.json and weights' names are laid out as the published ones'."""

import json

from decoding import (
    DEEPSEEK,
    FAMILY_SETTINGS,
    SMALL,
    random_model,
    seed_weights,
    transformers,
)
from safetensors.torch import load_file, save_file

YARN = {"factor": 64.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 8}  # so that it matters in a short text
KIMI = DEEPSEEK | {"n_group": 1, "rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 5e4}}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
VISION |= {"num_hidden_layers": 1, "patch_size": 4, "image_size": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
MULTIMODAL = {
    "kimi_k25": (KIMI, VISION, {"projection_hidden_size": 16}),
    "gemma3": (
        FAMILY_SETTINGS["gemma3_text"],
        VISION | {"vision_use_head": False},
        {"mm_tokens_per_image": 4},
    ),
    "qwen3_5": (FAMILY_SETTINGS["qwen3_5_text"], QWEN_VISION, {}),
}
SHIPPED = ["kimi_k2", *MULTIMODAL]


def _remote(architecture):
    """The files are absent, so a loader that asks for them fails."""
    code = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": f"remote.{architecture}"}
    return {"architectures": [architecture], "auto_map": code}


def _as_kimi_k2(fields):
    del fields["rope_parameters"]
    fields.update(_remote("DeepseekV3ForCausalLM"), model_type="kimi_k2", rope_theta=5e4)
    fields.update(rope_scaling=YARN | {"type": "yarn"}, topk_method="noaux_tc")


def rename_weights(folder, old, new, within=""):
    weights = load_file(path := folder / "model.safetensors")
    kept = {name.replace(old, new): each for name, each in weights.items() if within in name}
    save_file(kept, path, {"format": "pt"})


def ship(folder, model_type, **settings):
    """Saves a checkpoint, and returns the model that it was saved from."""
    if model_type == "kimi_k2":
        model = random_model("deepseek_v3", **KIMI | settings)
    else:
        text, vision, own = MULTIMODAL[model_type]
        parts = {"text_config": SMALL | text | settings, "vision_config": dict(vision)}
        parts["tie_word_embeddings"] = parts["text_config"]["tie_word_embeddings"]
        config = transformers.AutoConfig.for_model(model_type, **parts, **own)
        seed_weights(model := transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    fields = json.loads((folder / "config.json").read_text())
    if model_type == "kimi_k25":
        rename_weights(folder, "model.blocks.", "model.layers.")  # which transformers misnames
        fields |= _remote("KimiK25ForConditionalGeneration")
        fields["vision_config"] |= {f"vt_{name}": VISION[name] for name in [*VISION][:4]}
        fields["vision_config"]["_attn_implementation"] = "flash_attention_2"
    if model_type.startswith("kimi"):
        _as_kimi_k2(fields.get("text_config", fields))
    (folder / "config.json").write_text(json.dumps(fields))
    return model.eval()
