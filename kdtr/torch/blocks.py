"""Attention over a drafter's block that sees ahead, within a sliding window.

The ops measure a window from a node's depth, which only a chain's mask gives them. So they attend
causally, and the block's later keys are added here.
"""

import torch
from torch import Tensor

from kdtr.results import Attention


def with_later_keys(
    seen: Attention[Tensor], q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
) -> Tensor:
    """The output of `seen`, had it also taken in the later rows of `k` and `v` [B, N, H_kv, C]."""
    offsets = torch.arange(q.shape[1], device=q.device)
    ahead = (offsets - offsets[:, None])[:, None]
    k, v = (each.float().repeat_interleave(q.shape[2] // k.shape[2], dim=2) for each in (k, v))
    scores = torch.einsum("bihc,bjhc->bihj", q.float(), k) * scale
    scores = scores.masked_fill((ahead <= 0) | (ahead >= window), -torch.inf)
    # A finished request's lse is -inf, and its last row has no later key either.
    lse = seen.lse.clamp(min=torch.finfo(torch.float32).min)
    weights = torch.cat([lse[..., None], scores], dim=-1).softmax(dim=-1)
    later = torch.einsum("bihj,bjhc->bihc", weights[..., 1:], v)
    return (weights[..., :1] * seen.output + later).to(q.dtype)
