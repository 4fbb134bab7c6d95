"""Loads checkpoints as they ship, on transformers' own code and never on a checkpoint's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.quantizers import AutoQuantizationConfig

from kdtr.errors import InputError
from kdtr.files import StrPath


def load_model(name: StrPath, dtype: torch.dtype | str = "auto") -> Any:
    """The model that generates text, from a folder or the Hub. It may be a multimodal one.

    Weights in fp8, MXFP4 or compressed-tensors are dequantized to `dtype`.
    """
    with _loading(name):
        config = _config(os.fspath(name))
        for each in config, config.get_text_config():
            if quantization := getattr(each, "quantization_config", None):
                # `from_pretrained` would skip an unknown method, and with it the weights' scales.
                AutoQuantizationConfig.from_dict(quantization)
                quantization["dequantize"] = True
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = "AutoModelForCausalLM" if is_causal else "AutoModelForImageTextToText"
        return _load(getattr(transformers, kind), name, config, dtype)


def load_draft_model(name: StrPath, dtype: torch.dtype | str = "auto") -> Any:
    """A DFlash or DFlash 2 model, on the code of the `dflash` package."""
    with _loading(name):
        import dflash

        config = _config(os.fspath(name))
        is_second = "DFlash2DraftModel" in (config.architectures or ())
        kind = dflash.DFlash2DraftModel if is_second else dflash.DFlashDraftModel
        return _load(kind, name, config, dtype)


@contextmanager
def _loading(name: StrPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a checkpoint of another kind fails in many ways
        raise InputError(f"{name} cannot be loaded: {error}") from error


def _config(name: str) -> Any:
    """A `model_type` may be a new name for an old architecture, as Kimi K2's is for DeepSeek's."""
    fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        for architecture in fields.get("architectures") or ():
            if kind := getattr(transformers, architecture, None):
                own = kind.config_class
                return own.from_dict(fields | {"model_type": own.model_type})
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _load(kind: Any, name: StrPath, config: Any, dtype: torch.dtype | str) -> Any:
    # Of transformers' own implementations, only the eager one applies a soft cap on every device.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model, facts = kind.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        attn_implementation="eager" if is_capped else None,
        trust_remote_code=False,
        output_loading_info=True,
    )
    missing = facts["missing_keys"]
    if missing and model.config.get_text_config() is not model.config:  # text needs no encoders
        needed = _text_parts(model)
        missing = [key for key in missing if key.startswith(needed)]
    if missing:
        raise ValueError(f"it lacks weights, such as {min(missing)}")
    return model


def _text_parts(model: Any) -> tuple[str, ...]:
    """How the names of a multimodal model's text weights begin."""
    parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    return tuple(
        f"{name}." if name else "" for name, each in model.named_modules() if each in parts
    )
