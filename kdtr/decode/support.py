"""Which models the loop can run without changing their output."""

import os
from typing import Any

import torch
from transformers import PreTrainedModel

from kdtr.errors import InputError

# An allowlist, because some features would silently change the output and cannot be detected: a
# layer other than attention that mixes tokens, a window that is set only through the mask, or a
# position taken from a token's slot. The tests compare each of these with its own `generate`.
MLA_FAMILIES = ("deepseek_v2", "deepseek_v3")
GQA_FAMILIES = (
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama"),
    *("mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
# Gated delta net layers between grouped-query attention layers.
HYBRID_FAMILIES = ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
REAL_TYPES = torch.bfloat16, torch.float16, torch.float32


def check_model(model: Any) -> None:
    name = type(model).__name__
    generates = isinstance(model, PreTrainedModel) and model.can_generate()
    if not generates or model.config.is_encoder_decoder:
        raise InputError(f"model must be a transformers causal language model, not {name}")
    if _family(model) not in (families := GQA_FAMILIES + MLA_FAMILIES + HYBRID_FAMILIES):
        raise InputError(
            f"{name} is of the unsupported family {_family(model)!r}; "
            f"the loop runs {', '.join(sorted(families))}"
        )
    if model.training:
        raise InputError(f"{name} is in training mode: call model.eval()")
    if len(devices := {str(each.device) for each in model.parameters()}) > 1:
        raise InputError(f"{name} must be on one device, but is on {', '.join(sorted(devices))}")
    if model.dtype not in REAL_TYPES:
        raise InputError(f"{name} must hold bfloat16, float16 or float32, not {model.dtype}")
    _check_config(name, text_config(model))


def text_config(model: Any) -> Any:
    """A multimodal model that is given only tokens runs its text model alone."""
    return model.config.get_text_config()


def _family(model: Any) -> str:
    # The class's, since a checkpoint such as Kimi K2's gives its own name to the instance.
    return str(type(text_config(model)).model_type)


def _check_config(name: str, config: Any) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict)):
        if (kind := each.get("rope_type")) in ("dynamic", "longrope"):
            raise InputError(
                f"{name}'s {kind} RoPE is unsupported: it depends on a pass's furthest position"
            )
    if getattr(config, "sliding_window", None) == 1:
        raise InputError(f"{name}'s sliding_window is 1, for which transformers keeps all keys")
    is_causal = getattr(config, "is_causal", True)
    if getattr(config, "use_bidirectional_attention", False) or not is_causal:
        raise InputError(f"{name}'s attention is bidirectional, but must be causal")


def check_length(model: Any, length: int) -> None:
    """Learned position embeddings have a maximum length. The last token is never embedded."""
    if _family(model) == "gpt2" and length > (most := text_config(model).n_positions + 1):
        raise InputError(f"a request may reach {length} tokens, but the model ends at {most}")


def check_memory(model: Any, slots: int) -> None:
    """Refuse a cache of `slots` tokens that could not fit even on an empty device."""
    config, device = text_config(model), model.device
    if _family(model) in MLA_FAMILIES:
        values = config.kv_lora_rank + config.qk_rope_head_dim
    else:
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        values = 2 * getattr(config, "num_key_value_heads", heads) * head_size
    layers = config.num_hidden_layers - len(recurrent_layers(model))
    needed = slots * layers * values * model.dtype.itemsize
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise InputError(
            f"a cache of {slots:,} tokens needs {needed / 1e9:,.1f} GB, but {device} has "
            f"{memory / 1e9:,.1f} GB: lower max_new_tokens or page_size, or pass fewer prompts"
        )


def latent_layers(model: Any) -> list[Any]:
    """The model's MLA modules, if it is of such a family."""
    if _family(model) not in MLA_FAMILIES:
        return []
    layers = [module for module in model.get_decoder().modules() if hasattr(module, "kv_b_proj")]
    for layer in layers:
        if not hasattr(layer, "expand_kv"):
            raise InputError(
                f"{type(layer).__name__} has no expand_kv: "
                "load the model with decode.load_model, not with trust_remote_code"
            )
        if type(layer.kv_b_proj) is not torch.nn.Linear:
            raise InputError(
                "absorbed MLA needs kv_b_proj's plain weight, but it is a "
                f"{type(layer.kv_b_proj).__name__}: load it with decode.load_model, which "
                "dequantizes, or merge its adapter"
            )
    return layers


def recurrent_layers(model: Any) -> list[Any]:
    """The model's gated delta net modules, if it is of such a family."""
    if _family(model) not in HYBRID_FAMILIES:
        return []
    layers = [module for module in model.get_decoder().modules() if hasattr(module, "conv1d")]
    for layer in layers:
        if layer.activation not in ("silu", "swish"):
            raise InputError(
                f"verify_conv applies SiLU, but {type(layer).__name__} has {layer.activation!r}"
            )
    return layers
