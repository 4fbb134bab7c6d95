"""FlashMLA's dense fp8 decoding kernel and FlashAttention-3's fp8 kernel, as a port.

    check="kdtr check --impl examples/engines/fp8_port.py --profile realistic"
    $check --op verify_attn_mla --pin q=float8_e4m3fn --pin C=576 --pin v_dim=512 --pin page_size=64
    $check --op verify_attn_gqa --pin q=float8_e4m3fn --pin C=64,128,256

Both know only a causal mask, so they take chains. Needs a Hopper GPU, and sglang-kernel 0.4.4 for
MLA or vllm 0.22.0 for GQA. FA3_SPLITS=1 keeps FlashAttention-3 from splitting the keys.
"""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from kdtr.porting import Unsupported

KDTR_ARRAYS = "torch"


def lengths_of_chains(q, prefix_len, visibility, num_nodes):
    if q.dtype != torch.float8_e4m3fn:
        raise Unsupported("q is not fp8")
    node = torch.arange(q.shape[1], device="cuda")
    visible = (visibility[:, :, node // 32] >> node % 32 & 1).bool()
    if (num_nodes != len(node)).any() or (visible != (node <= node[:, None])).any():
        raise Unsupported("not every request is a chain of N nodes")
    return prefix_len + num_nodes


def verify_attn_mla(
    q, kv_cache, page_table, prefix_len, visibility, num_nodes, scale, v_dim,
    k_scale=1.0, v_scale=1.0, q_scale=1.0,
):  # fmt: skip
    from sgl_kernel.flash_mla import flash_mla_with_kvcache, get_mla_metadata

    lengths = lengths_of_chains(q, prefix_len, visibility, num_nodes)
    if (*kv_cache.shape[1:], v_dim) != (64, 576, 512):
        raise Unsupported("it takes pages of 64, keys of 576 and values of 512")
    plan = get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1, is_fp8_kvcache=True)
    output, lse = flash_mla_with_kvcache(
        *(q, kv_cache[:, :, None], page_table, lengths, v_dim, *plan, scale),
        causal=True,
        descale_q=torch.full((1,), q_scale, device="cuda"),
        descale_k=torch.full((1,), k_scale, device="cuda"),
    )
    # It has one scale for keys and values.
    return {"output": output.float() * (v_scale / k_scale), "lse": lse.mT}


@cache
def flash_attention_3():
    package = Path(find_spec("vllm").origin).parent
    torch.ops.load_library(package / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so")
    return torch.ops._vllm_fa3_C.fwd


def verify_attn_gqa(
    q, k_cache, v_cache, page_table, prefix_len, visibility, num_nodes, scale,
    k_scale=1.0, v_scale=1.0, q_scale=1.0,
):  # fmt: skip
    lengths = lengths_of_chains(q, prefix_len, visibility, num_nodes)
    batch, nodes, _, size = q.shape
    if size not in (64, 128, 256):
        raise Unsupported("it takes heads of 64, 128 and 256")
    scales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
    unused = (
        "k_new v_new q_v out cu_seqlens_k cu_seqlens_k_new seqused_q kv_batch_idx leftpad_k "
        "rotary_cos rotary_sin seqlens_rotary scheduler_metadata s_aux cp_tot_seqused_k"
    )
    output, lse, *_ = flash_attention_3()(
        q=q.flatten(0, 1),
        k=k_cache,
        v=v_cache,
        page_table=page_table,
        cu_seqlens_q=torch.arange(batch + 1, dtype=torch.int32, device="cuda") * nodes,
        seqused_k=lengths,
        max_seqlen_q=nodes,
        max_seqlen_k=int(lengths.max()),
        softmax_scale=scale,
        is_causal=True,
        window_size_left=-1,
        window_size_right=-1,
        softcap=0.0,
        is_rotary_interleaved=True,
        num_splits=int(os.environ.get("FA3_SPLITS", "0")),
        pack_gqa=True,
        sm_margin=0,
        cp_world_size=1,
        cp_rank=0,
        **{n: torch.full((batch, k_cache.shape[2]), x, device="cuda") for n, x in scales.items()},
        **dict.fromkeys(unused.split()),
    )
    requests = batch, nodes
    return {"output": output.unflatten(0, requests), "lse": lse.mT.unflatten(0, requests)}
