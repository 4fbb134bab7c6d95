"""Gives SGLang's Gemma 2 and 3 what DFLASH's worker asks of a target, which they lack."""

from functools import partial
from typing import Any

from torch import Tensor

ARCHITECTURES = "Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"


def adapt(model: Any) -> None:
    if type(model).__name__ not in ARCHITECTURES:
        return
    text = getattr(model, "language_model", model)
    embedding = text.model.embed_tokens
    scale = float(getattr(embedding, "embed_scale", 1))  # drafters are trained on the raw rows
    vars(model).update(  # not by setattr, which would register the head as another module
        lm_head=embedding,
        get_input_embeddings=lambda: embedding,
        get_dflash_noise_embedding_scale=lambda: 1 / scale,
        set_dflash_layers_to_capture=partial(_capture, text),
    )


def _capture(text: Any, layer_ids: list[int]) -> None:
    """As in SGLang's other models, the body returns these layers' outputs beside its own, and the
    logits processor passes them on. Gemma 3's capture for EAGLE3 leaves out the residual."""
    forward, outputs = text.model.forward, {}

    def keep(layer_id: int, _module: Any, _arguments: Any, output: tuple[Tensor, Tensor]) -> None:
        outputs[layer_id] = output[0] + output[1]

    def body(*arguments: Any, **keywords: Any) -> tuple[Tensor, list[Tensor]]:
        return forward(*arguments, **keywords), [outputs.pop(each) for each in layer_ids]

    def pass_on(_module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        tokens, (hidden, captured), head, batch, *_ = arguments
        return tokens, hidden, head, batch, captured

    for each in layer_ids:
        text.model.layers[each].register_forward_hook(partial(keep, each))
    text.model.forward = body
    text.logits_processor.register_forward_pre_hook(pass_on)
