"""Tree attention with FlashInfer 0.7, reading the same pages as kdtr does."""

import functools

import flashinfer
import torch
from torch import Tensor

from benchmarks.peers.attention import PeerInputs, Prepared, peer

WORKSPACE_BYTES = 512 << 20

torch._dynamo.config.recompile_limit = 64  # every shape gets code of its own


@functools.cache
def _workspace() -> Tensor:
    """Scratch for partial results, which calls in turn can share. Each wrapper keeps its plan."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _layout(inputs: PeerInputs, length: int, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Query offsets, page offsets and page numbers for each request's first `length` keys."""
    pages = -(-length // page_size)
    requests = torch.arange(inputs.batch + 1, dtype=torch.int32, device="cuda")
    page_numbers = inputs.arguments["page_table"][:, :pages].flatten()
    return requests * inputs.nodes, requests * pages, page_numbers


def _planned_mla(
    inputs: PeerInputs, length: int, lse_mode: str
) -> flashinfer.mla.BatchMLAPagedAttentionWrapper:
    _, page_size, key_size = inputs.arguments["kv_cache"].shape
    v_dim = inputs.arguments["v_dim"]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    wrapper.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(
            *_layout(inputs, length, page_size), inputs.for_each_request(length)
        ),
        num_heads=inputs.heads,
        head_dim_ckv=v_dim,
        head_dim_kpe=key_size - v_dim,
        page_size=page_size,
        causal=False,
        sm_scale=inputs.scale,
        q_data_type=inputs.q.dtype,
        kv_data_type=inputs.q.dtype,
        lse_mode=lse_mode,
    )
    return wrapper


@torch.compile(dynamic=False)
def _with_tree(prefix: Tensor, prefix_lse: Tensor, q: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    """Masked attention over the tree's keys, merged with the result over the prefix."""
    scores = torch.bmm(q, keys.mT).float() + bias
    lse = scores.logsumexp(-1, keepdim=True)
    tree = torch.bmm((scores - lse).exp().to(q.dtype), keys[..., : prefix.shape[-1]])
    share = (prefix_lse.view_as(lse) - lse).sigmoid()
    return torch.lerp(tree.float(), prefix.view_as(tree).float(), share).to(q.dtype)


def unmasked(inputs: PeerInputs) -> Prepared:
    q, cache = inputs.q.flatten(0, 1), inputs.arguments["kv_cache"]
    call = functools.partial(_planned_mla(inputs, inputs.end, "none").run, query=q, kv_cache=cache)
    return Prepared(call, inputs.unfolded)


def cascade(inputs: PeerInputs) -> Prepared:
    """FlashInfer's MLA kernel takes no mask, so the tree is left to compiled torch."""
    wrapper = _planned_mla(inputs, inputs.prefix, "basee")  # the merge needs natural logarithms
    q, cache = inputs.q.flatten(0, 1), inputs.arguments["kv_cache"]
    end = inputs.prefix + -(-inputs.nodes // 8) * 8  # cuBLAS is slow on unaligned rows
    scaled_q = inputs.folded_q()[:, 0] * inputs.scale
    tree_keys = inputs.gathered()[0][:, 0, inputs.prefix : end].clone()
    bias = inputs.bias(inputs.prefix, end)[:, 0]

    def call() -> Tensor:
        prefix = wrapper.run(query=q, kv_cache=cache, return_lse=True, return_lse_base_on_e=True)
        return _with_tree(*prefix, scaled_q, tree_keys, bias)

    return Prepared(call, inputs.unfolded)


def custom_mask(inputs: PeerInputs) -> Prepared:
    """One call with a mask over all keys, which only the FlashAttention-2 backend takes."""
    q = inputs.q.flatten(0, 1)
    caches = inputs.arguments["k_cache"], inputs.arguments["v_cache"]
    length, page_size = inputs.prefix + inputs.nodes, caches[0].shape[1]
    mask = torch.nn.functional.pad(inputs.visible, (inputs.prefix, 0), value=True)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "NHD", backend="fa2")
    wrapper.plan(
        *_layout(inputs, length, page_size),
        paged_kv_last_page_len=inputs.for_each_request((length - 1) % page_size + 1),
        num_qo_heads=inputs.heads,
        num_kv_heads=inputs.kv_heads,
        head_dim_qk=q.shape[-1],
        page_size=page_size,
        custom_mask=mask.flatten(),
        sm_scale=inputs.scale,
        q_data_type=q.dtype,
    )
    # Without `out`, every call would first fill a new output with zeros.
    call = functools.partial(wrapper.run, q, caches, out=torch.empty_like(q))
    return Prepared(call, lambda output: output.view_as(inputs.q))


PEERS = {
    "verify_attn_mla": {
        "FlashInfer, no mask": peer(unmasked, masked=False),
        "FlashInfer cascade": peer(cascade),
    },
    "verify_attn_gqa": {"FlashInfer custom_mask": peer(custom_mask)},
}
