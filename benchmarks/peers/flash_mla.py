"""FlashMLA's dense decoding kernel, as sglang-kernel 0.4.4 builds it."""

from collections.abc import Callable

import torch
from sgl_kernel.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from torch import Tensor

from benchmarks.peers.attention import NotApplicableError, PeerInputs
from benchmarks.peers.cascade import Unmasked, bound_and_cascade


def _planned(inputs: PeerInputs, end: int) -> Callable[[], tuple[Tensor, Tensor]]:
    """Nodes are folded into heads, which spares the library its transposed copies."""
    q = inputs.q.flatten(1, 2)[:, None].to(inputs.keys.dtype)
    lengths = inputs.for_each_request(end)
    plan = get_mla_metadata(lengths, q.shape[2], 1, is_fp8_kvcache=inputs.is_fp8)
    scales = {}
    if inputs.is_fp8:
        one = torch.ones(1, device="cuda")
        scales = {"descale_q": one, "descale_k": one * inputs.cache_scale}
    table = inputs.arguments["page_table"]

    def call() -> tuple[Tensor, Tensor]:
        output, lse = flash_mla_with_kvcache(
            q, inputs.keys, table, lengths, inputs.value_size, *plan, inputs.scale, **scales
        )
        return output.view(*inputs.q.shape[:3], -1), lse.view(inputs.q.shape[:3])

    return call


def _settings(inputs: PeerInputs) -> list[Unmasked]:
    """Its planner sets the splits, and the kernel refuses a plan for any other number of them."""
    if (inputs.page_size, inputs.key_size) != (64, 576):
        raise NotApplicableError
    return [_planned]


PEERS = {"verify_attn_mla": bound_and_cascade("FlashMLA", _settings)}
