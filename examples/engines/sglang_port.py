"""SGLang's Triton kernels for tree attention and the greedy walk, as a port.

    check="kdtr check --impl examples/engines/sglang_port.py --profile realistic"
    $check --op verify_attn_gqa --pin q=bfloat16 --pin C=128 --pin v_dim=128 \\
        --pin H=8 --pin H_kv=2 --pin window=none,4 --pin softcap=none,2
    $check --op verify_attn_mla --pin q=bfloat16 --pin C=576 --pin v_dim=512 --pin H=16
    $check --op tree_accept

Needs a GPU and sglang 1.0.1. Triton compiles a kernel for each head count, window and soft cap.
"""

import torch
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton

from kdtr.porting import Unsupported

KDTR_ARRAYS = "torch"


def offsets(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def verify_attn_gqa(
    q, k_cache, v_cache, page_table, prefix_len, visibility, num_nodes, scale,
    window=None, v_dim=None, softcap=None, sinks=None,
):  # fmt: skip
    if window == 1:
        raise Unsupported("it takes a window that holds no earlier key for none")
    if q.dtype == torch.float32 or q.shape[-1] <= 16:
        raise Unsupported("its products need 16-bit types and heads larger than 16")
    page_size = k_cache.shape[1]
    keys, values = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    page_table, prefix_len = page_table.clamp(min=0), prefix_len.where(num_nodes > 0, 0)

    # SGLang addresses the cache by token, and takes the nodes of all requests in one ragged list.
    prefix_slots, node_slots, masks = [], [], []
    for b, (prefix, count) in enumerate(zip(prefix_len.tolist(), num_nodes.tolist(), strict=True)):
        position, node = (torch.arange(n, device="cuda") for n in (prefix + count, count))
        slots = page_table[b, position // page_size] * page_size + position % page_size
        prefix_slots.append(slots[:prefix])
        node_slots.append(slots[prefix:])
        visible = (visibility[b, :count, node // 32] >> node % 32 & 1).bool()
        masks.append(torch.nn.functional.pad(visible, (prefix, 0), value=True).flatten())
    nodes = torch.cat(node_slots)
    real = torch.arange(q.shape[1], device="cuda") < num_nodes[:, None]
    output = q.new_empty(len(nodes), q.shape[2], values.shape[-1])
    lse = torch.empty(output.shape[:2], device="cuda")

    extend_attention_fwd(
        *(q[real], keys[nodes], values[nodes], output, keys, values),
        qo_indptr=offsets(num_nodes),
        kv_indptr=offsets(prefix_len),
        kv_indices=torch.cat(prefix_slots),
        custom_mask=torch.cat(masks),
        is_causal=True,
        mask_indptr=offsets(num_nodes * (prefix_len + num_nodes)),
        max_len_extend=q.shape[1],
        k_scale=1.0,
        v_scale=1.0,
        sm_scale=scale,
        sliding_window_size=window - 1 if window else -1,  # its window leaves out the query
        window_kv_offsets=torch.zeros_like(prefix_len),
        logit_cap=softcap or 0.0,
        sinks=sinks,
        lse_extend=lse,
    )
    counts = num_nodes.tolist()
    return {"output": list(output.split(counts)), "lse": list(lse.split(counts))}


def verify_attn_mla(q, kv_cache, page_table, prefix_len, visibility, num_nodes, scale, v_dim):
    keys = kv_cache[:, :, None]
    requests = page_table, prefix_len, visibility, num_nodes
    return verify_attn_gqa(q, keys, keys[..., :v_dim], *requests, scale)


def tree_accept(tokens, next_token, next_sibling, target_predict):
    index = torch.arange(tokens.numel(), device="cuda").view(tokens.shape)
    predicts, path = torch.empty_like(tokens).flatten(), torch.full_like(tokens, -1)
    accepted = torch.empty_like(tokens[:, 0])
    tree = tokens.long(), index, next_token.long(), next_sibling.long()
    verify_tree_greedy_triton(predicts, path, accepted, *tree, target_predict.long())
    # Its path counts nodes through the whole batch, and its length leaves out the root.
    return {
        "accepted_path": torch.where(path < 0, -1, path - index[:, :1]),
        "accept_len": accepted + 1,
        "proposed": torch.where(path < 0, -1, predicts[path]),
        "commit_len": accepted + 1,
    }
