"""A model's `generation_config`: what the loop applies of it, and what it refuses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from kdtr.errors import InputError
from kdtr.results import Commit, Draft
from kdtr.spec.values import real

# Both tables are allowlists, so that a setting which transformers adds later is refused.
ANY_VALUE = {
    *("eos_token_id", "repetition_penalty"),  # applied
    # `generate`'s own arguments take the place of these.
    *("max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    # Only beam search reads these.
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    # These change how transformers finds the same tokens.
    *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "renormalize_logits"),
    *("compile_config", "disable_compile", "continuous_batching_config", "use_mtp"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
    # These change what it returns beside them.
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    "return_dict_in_generate",
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"),
}
# The values, apart from None, at which a setting does nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences"), (1,)),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("min_new_tokens", "penalty_alpha"), (0,)),
    **dict.fromkeys(("is_assistant", "remove_invalid_values", "token_healing"), (False,)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), ([],)),
    "min_length": (0, 1),  # it counts the prompt, which has a token
    "cache_implementation": (
        *("dynamic", "static", "paged", "sliding_window", "hybrid", "hybrid_chunked"),
        *("offloaded", "offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
}


def check_settings(config: Any) -> None:
    """Only a new config's attributes count: transformers ignores a checkpoint's other keys."""
    values = config.to_dict()
    refused = [
        f"{name}={values[name]!r}"
        for name in vars(type(config)())
        if not name.startswith("_")
        and name not in ANY_VALUE
        and values.get(name) not in (None, *NEUTRAL.get(name, ()))
    ]
    if refused:
        raise InputError(
            f"the loop cannot apply {', '.join(refused)} of model.generation_config: "
            "set each to None there to decode without it"
        )
    if (penalty := config.repetition_penalty) is not None:
        name = "model.generation_config.repetition_penalty"
        if not real(name, penalty) > 0:
            raise InputError(f"{name} must be above 0, not {penalty}")


class RepetitionPenalty:
    """transformers' own penalty, on the tokens that lead to each node. Nothing waits for the GPU.

    A token is penalised once however often it occurs. So a request's first token fills every unused
    place, and shapes stay the same from step to step.
    """

    def __init__(
        self, penalty: float, prompts: Sequence[list[int]], capacity: int, device: torch.device
    ) -> None:
        self._processor = RepetitionPenaltyLogitsProcessor(float(penalty))
        rows = [prompt + prompt[:1] * (capacity - len(prompt)) for prompt in prompts]
        self._history = torch.tensor(rows, device=device)

    def apply(self, logits: Tensor, draft: Draft[Tensor]) -> Tensor:
        """The penalised [B, N, V] logits, in float32 as transformers' `generate` has them."""
        nodes = torch.arange(logits.shape[1], device=logits.device)
        on_path = ((draft.visibility[:, :, nodes // 32] >> (nodes % 32)) & 1).bool()
        history = self._history[:, None].expand(-1, len(nodes), -1)
        paths = torch.where(on_path, draft.tokens[:, None].long(), history[:, :, :1])
        seen = torch.cat([history, paths], dim=2).flatten(0, 1)
        scores = self._processor(seen, logits.flatten(0, 1).float())
        return scores.contiguous().view(logits.shape)

    def extend(self, commit: Commit[Tensor], prefix_len: Tensor) -> None:
        """Add the committed tokens. The last of them is the next root, at the new `prefix_len`."""
        steps = torch.arange(commit.proposed.shape[1], device=prefix_len.device)
        count = commit.commit_len[:, None]
        tokens = torch.where(steps < count, commit.proposed.long(), self._history[:, :1])
        self._history.scatter_(1, prefix_len[:, None] - count + 1 + steps, tokens)
