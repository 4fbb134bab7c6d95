"""Tree attention in plain torch, at its strongest: contiguous, padded keys and folded heads."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers.attention import (
    NotApplicableError,
    PeerInputs,
    Prepared,
    fastest_timer,
    peer,
)
from kdtr.bench.timing import Timer
from kdtr.bench.workload import Benchmark

MOST_FLASH_SIZE = 256

aten = torch.ops.aten
torch._dynamo.config.recompile_limit = 64  # every shape gets code of its own


def _two_products(q: Tensor, keys: Tensor, tree_bias: Tensor, v_dim: int) -> Tensor:
    scores = torch.bmm(q, keys.mT)
    scores[..., -tree_bias.shape[-1] :] += tree_bias
    return torch.bmm(scores.softmax(-1), keys[..., :v_dim])


_compiled_products = torch.compile(_two_products, dynamic=False)


def _products(inputs: PeerInputs, function: Callable[..., Tensor]) -> Prepared:
    keys, values = inputs.gathered()
    q = inputs.folded_q()[:, 0] * inputs.scale
    bias = inputs.bias(inputs.prefix, keys.shape[2])[:, 0]
    return Prepared(partial(function, q, keys[:, 0], bias, values.shape[-1]), inputs.unfolded)


def products(inputs: PeerInputs) -> Prepared:
    return _products(inputs, _two_products)


def compiled_products(inputs: PeerInputs) -> Prepared:
    return _products(inputs, _compiled_products)


def masked_sdpa(inputs: PeerInputs) -> Prepared:
    q, (keys, values) = inputs.folded_q(), inputs.gathered()
    bias = inputs.bias(0, keys.shape[2])

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, keys, values, bias, scale=inputs.scale
            )

    return Prepared(call, inputs.unfolded)


@torch.compile(dynamic=False)
def _merge(prefix: Tensor, prefix_lse: Tensor, tree: Tensor, tree_lse: Tensor) -> Tensor:
    share = (prefix_lse - tree_lse).sigmoid()[..., None]
    return torch.lerp(tree.float(), prefix.float(), share).to(prefix.dtype)


def _cascade(inputs: PeerInputs, unmasked: Callable[..., tuple[Tensor, ...]]) -> Prepared:
    """Unmasked attention over the prefix, masked attention over the tree, and a merge."""
    q, caches = inputs.folded_q(), inputs.gathered()
    prefix = [cache[:, :, : inputs.prefix].contiguous() for cache in caches]
    tree = [cache[:, :, inputs.prefix :].contiguous() for cache in caches]
    bias = inputs.bias(inputs.prefix, caches[0].shape[2]).expand(-1, inputs.kv_heads, -1, -1)

    def call() -> Tensor:
        over_prefix, prefix_lse, *_ = unmasked(q, *prefix, scale=inputs.scale)
        over_tree, tree_lse, *_ = aten._scaled_dot_product_efficient_attention(
            q, *tree, bias, True, scale=inputs.scale
        )
        rows = q.shape[:3]
        return _merge(over_prefix, prefix_lse.view(rows), over_tree, tree_lse[..., : rows[2]])

    return Prepared(call, inputs.unfolded)


def flash_cascade(inputs: PeerInputs) -> Prepared:
    return _cascade(inputs, aten._scaled_dot_product_flash_attention)


def cudnn_cascade(inputs: PeerInputs) -> Prepared:
    def unmasked(*q_k_v: Tensor, scale: float) -> tuple[Tensor, ...]:
        return aten._scaled_dot_product_cudnn_attention(*q_k_v, None, True, scale=scale)

    return _cascade(inputs, unmasked)


def _unmasked_flash(inputs: PeerInputs, folded: bool) -> Prepared:
    if inputs.is_fp8 or inputs.key_size > MOST_FLASH_SIZE:
        raise NotApplicableError
    keys, values = (each[:, :, inputs.first : inputs.end] for each in inputs.gathered())
    # It takes only values as long as the keys, so shorter ones are padded.
    values = torch.nn.functional.pad(values, (0, inputs.key_size - inputs.value_size)).contiguous()
    q = inputs.folded_q() if folded else inputs.q.transpose(1, 2)
    flash = aten._scaled_dot_product_flash_attention

    def output(result: tuple[Tensor, ...]) -> Tensor:
        rows = inputs.unfolded(result[0]) if folded else result[0].transpose(1, 2)
        return rows[..., : inputs.value_size]

    return Prepared(partial(flash, q, keys.contiguous(), values, scale=inputs.scale), output)


def flash_bound(benchmark: Benchmark) -> Timer:
    ways = (partial(_unmasked_flash, folded=folded) for folded in (True, False))
    return fastest_timer(benchmark, ways, masked=False)


PEERS = {
    "verify_attn_mla": {
        "torch bmm + softmax": peer(products),
        "the same, compiled": peer(compiled_products),
    },
    "verify_attn_gqa": {
        "torch flash, no mask": flash_bound,
        "torch SDPA, masked (cuDNN)": peer(masked_sdpa),
        "torch flash cascade": peer(flash_cascade),
        "torch cuDNN cascade": peer(cudnn_cascade),
    },
}
