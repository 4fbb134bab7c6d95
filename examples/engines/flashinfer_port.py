"""FlashInfer's paged attention with a custom mask, as a port.

    kdtr check --impl examples/engines/flashinfer_port.py --profile realistic --timeout 300 \\
        --pin q=bfloat16 --pin C=128

Needs a GPU, nvcc and flashinfer-python 0.7.8.
"""

import math

import flashinfer
import torch

from kdtr.porting import Unsupported

KDTR_ARRAYS = "torch"
BUILDS = {(torch.bfloat16, 128)}  # types and head sizes; each is compiled on its first use

workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")


def offsets(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def verify_attn_gqa(
    q, k_cache, v_cache, page_table, prefix_len, visibility, num_nodes, scale, window=None
):
    if (q.dtype, q.shape[-1]) not in BUILDS:
        raise Unsupported("the type and head size are not among BUILDS")
    _, page_size, kv_heads, size = k_cache.shape
    counts, live = num_nodes.tolist(), num_nodes > 0  # it has no padding requests
    q, page_table, prefix_len, visibility, num_nodes = (
        each[live] for each in (q, page_table.clamp(min=0), prefix_len, visibility, num_nodes)
    )
    lengths = prefix_len + num_nodes
    pages = -(-lengths // page_size)
    masks = []
    for b, (prefix, count) in enumerate(zip(prefix_len.tolist(), num_nodes.tolist(), strict=True)):
        node = torch.arange(count, device="cuda")
        visible = (visibility[b, :count, node // 32] >> node % 32 & 1).bool()
        masks.append(torch.nn.functional.pad(visible, (prefix, 0), value=True).flatten())

    wrapper.plan(
        qo_indptr=offsets(num_nodes),
        paged_kv_indptr=offsets(pages),
        paged_kv_indices=page_table[first(pages, page_table.shape[1])],
        paged_kv_last_page_len=(lengths - 1) % page_size + 1,
        num_qo_heads=q.shape[2],
        num_kv_heads=kv_heads,
        head_dim_qk=size,
        page_size=page_size,
        custom_mask=torch.cat(masks),
        sm_scale=scale,
        window_left=window - 1 if window else -1,  # its window leaves out the query
        q_data_type=q.dtype,
    )
    output, lse = wrapper.run(q[first(num_nodes, q.shape[1])], (k_cache, v_cache), return_lse=True)
    lse *= math.log(2)  # its logarithms are to base 2
    return {"output": list(output.split(counts)), "lse": list(lse.split(counts))}


def first(counts, width):
    """[B, width] booleans that select the first `counts` entries of each row."""
    return torch.arange(width, device="cuda") < counts[:, None]
