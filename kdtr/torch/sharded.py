"""`draft_topk` over a vocabulary that is split among tensor-parallel ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from kdtr.errors import InputError
from kdtr.results import TopK
from kdtr.spec.limits import MAX_VOCABULARY, MAX_WIDTH
from kdtr.spec.values import integer

Gather = Callable[[torch.Tensor], torch.Tensor]
"""Stacks every rank's tensor along a new first axis."""


def _best_of_shard(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The columns of the `k` best logits, and each row's log-normaliser in float64."""
    if not logits.is_cuda or not k:
        columns = logits.sort(descending=True, stable=True).indices[..., :k]
        return columns, logits.double().logsumexp(-1, keepdim=True)
    log_probs, columns = torch.ops.kdtr.draft_topk(logits, k)
    best = logits.gather(-1, columns[..., :1].long()).double()
    # The kernel's answer means nothing where a grammar has masked the whole shard.
    masked, first = best.isneginf(), torch.arange(k, device=logits.device)
    return columns.where(~masked, first), best.where(masked, best - log_probs[..., :1])


def merged_topk(logits: torch.Tensor, k: int, first_token: int, gather: Gather) -> TopK[Any]:
    """Every rank does the same arithmetic on the same gathered numbers, so all agree."""
    columns, normaliser = _best_of_shard(logits, min(k, logits.shape[-1]))
    # float64 holds any logit and any id exactly, so that one message serves. A shard that is too
    # small fills it with ids past any vocabulary.
    message = logits.new_full((*logits.shape[:2], 2, k + 1), -torch.inf, dtype=torch.float64)
    message[..., 1, :] = MAX_VOCABULARY
    message[..., 0, : columns.shape[-1]] = logits.gather(-1, columns)
    message[..., 1, : columns.shape[-1]] = columns + first_token
    message[..., 0, k:] = normaliser
    if logits.shape[-1]:
        message[..., 1, k] = first_token

    messages = gather(message).permute(3, 1, 2, 0, 4)  # [2, B, D, ranks, k + 1]
    (values, ids), (normalisers, starts) = messages[..., :k], messages[..., k]
    # A column from the next shard's first token on is padding.
    ends = starts[..., None, :].where(starts[..., None, :] > starts[..., None], MAX_VOCABULARY)
    ids = ids.where(ids < ends.amin(-1, keepdim=True), MAX_VOCABULARY)
    ids, by_id = ids.flatten(2).sort(stable=True)
    values, by_value = values.flatten(2).gather(-1, by_id).sort(descending=True, stable=True)
    log_probs = values[..., :k] - normalisers.logsumexp(-1, keepdim=True)
    return TopK(log_probs.float(), ids.gather(-1, by_value[..., :k]).int())


def sharded_draft_topk(
    logits: torch.Tensor, k: int, first_token: int, group: Any = None
) -> TopK[torch.Tensor]:
    """`draft_topk` of the whole vocabulary, with the same bits on every rank of `group`.

    Only each shard's `k` best logits and its normalisers travel, in one all-gather.

    Args:
        logits: [B, D, V_shard], this rank's tokens. Shards may differ in size. Slice any padding
            off, or fill it with -inf.
        k: the tokens to keep of each row, at most the whole vocabulary.
        first_token: the id of this shard's column 0.
        group: a `torch.distributed` group, by default that of all ranks.
    """
    if logits.dim() != 3:
        raise InputError(f"logits has shape {list(logits.shape)}, but should be [B, D, V_shard]")
    k = integer("k", k, 0, MAX_WIDTH)
    first_token = integer("first_token", first_token, 0, MAX_VOCABULARY - logits.shape[-1])

    def gather(message: torch.Tensor) -> torch.Tensor:
        messages = message.new_empty((dist.get_world_size(group), *message.shape))
        dist.all_gather(list(messages), message, group)
        return messages

    return merged_topk(logits, k, first_token, gather)
