"""Every use of a name that SGLang keeps private. Start here to support another version."""

from typing import Any

import torch


def given_value(args: Any, flag: str) -> Any:
    """What the user gave for a flag, before SGLang filled in defaults."""
    return args._raw_input[flag]


def refuse_sampling_masks(message: str) -> None:
    """The scheduler lets DFLASH's requests ask for them, and has no hook to say otherwise."""
    from sglang.srt.managers import scheduler

    scheduler.validate_spec_sampling_mask_request = lambda *_: message


def skip_states_for_draft_tokens() -> None:
    """SGLang then neither allocates them nor budgets for them, as on a prefill-only server."""
    from sglang.srt.mem_cache import kv_cache_configurator

    kv_cache_configurator._pd_prefill_skips_mamba_spec_state = lambda: True


def skip_sampling_warning(worker: Any) -> None:
    """DFLASH warns that it decodes greedily if it lacks its own sampling kernel. We need none."""
    worker._warned_sampling_fallback = True


class WorkerParts:
    """What a step needs of a `DFlashWorkerV2`."""

    def __init__(self, worker: Any) -> None:
        self.mask_token: int = worker._mask_token_id
        self.embedding_scale: float = worker._noise_embed_scale
        self.draft_head = worker._sampling_lm_head
        self.logits_processor = worker._target_logits_processor
        self.append_draft_kv = worker._append_target_hidden_to_draft_kv_by_loc

    def draft_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """This rank's shard, from a head that may be quantized."""
        return self.logits_processor._compute_lm_head(hidden, self.draft_head)
