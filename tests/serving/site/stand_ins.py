"""The functions of sglang-kernel that the tests' models call, in plain torch."""

from itertools import pairwise

import torch
from torch.nn import functional

CHUNK = 64


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _width):
    counts = (ends - starts).tolist()
    for row, start, own in zip(rows, starts, slots[: sum(counts)].split(counts), strict=True):
        table[row, start : start + len(own)] = own


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, _width):
    parts = [table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)]
    slots[: sum(map(len, parts))] = torch.cat(parts)


def copy_all_layer_kv_cache_cpu(_pointers, _strides, to, source):
    assert to.equal(source), "only the warm-up may copy slots"


def rmsnorm(x, weight, eps=1e-6, out=None, enable_pdl=None):
    normed = torch.rms_norm(x, weight.shape, weight, eps)
    return normed if out is None else out.copy_(normed)


def fused_add_rmsnorm(x, residual, weight, eps=1e-6, enable_pdl=None):
    residual += x
    rmsnorm(residual, weight, eps, out=x)


def gemma_rmsnorm(x, weight, eps=1e-6, out=None, enable_pdl=None):
    return rmsnorm(x, 1 + weight, eps, out)


def gemma_fused_add_rmsnorm(x, residual, weight, eps=1e-6, enable_pdl=None):
    fused_add_rmsnorm(x, residual, 1 + weight, eps)


def silu_and_mul(x, out=None):
    gate, up = x.chunk(2, -1)
    return torch.mul(functional.silu(gate), up, out=out)


def moe_sum_reduce(x, out, routed_scaling_factor=1.0):
    out.copy_(x.sum(1) * routed_scaling_factor)


def weak_ref_tensor(tensor):
    return tensor


def is_arch_support_pdl():
    return torch.cuda.get_device_capability()[0] >= 9


def gemma_qkv_rmsnorm_cpu(q, k, v, q_weight, k_weight, *, head_dim, eps, **_counts):
    for x, weight in (q, q_weight), (k, k_weight), (v, None):
        if x is not None:
            x.copy_(
                torch.rms_norm(x.unflatten(1, (-1, head_dim)), [head_dim], weight, eps).flatten(1)
            )


def gemma_rmsnorm_residual_scalar_cpu(x, weight, residual, scalar, eps):
    return (rmsnorm(x, weight, eps) + residual) * scalar


def fused_sigmoid_mul_cpu(x, gate):
    x *= gate.sigmoid().view_as(x)


def fused_qk_gemma_rmsnorm_with_gate_cpu(q_gate, k, q_weight, k_weight, eps, size, heads):
    q, gate = q_gate.unflatten(-1, (heads, 2, size)).unbind(-2)
    k = gemma_rmsnorm(k.unflatten(-1, (-1, size)), k_weight, eps)
    return gemma_rmsnorm(q, q_weight, eps), k, gate.contiguous()


def fused_qkvzba_split_reshape_cat_contiguous_cpu(qkvz, ba, _key_heads, heads, _key_size, size):
    qkv, z = qkvz.tensor_split([-heads * size], dim=-1)
    return qkv, z.unflatten(-1, (heads, size)), *ba.chunk(2, -1)


def fused_gdn_gating_cpu(log_rate, a, b, bias):
    return -log_rate.exp() * functional.softplus(a.float() + bias)[None], b.sigmoid()[None]


def causal_conv1d_fn_cpu(x, weight, bias, *, conv_states, cache_indices, **batch):
    outputs, spans = [], pairwise(batch["query_start_loc"].tolist())
    for slot, goes_on, span in zip(cache_indices, batch["has_initial_state"], spans, strict=True):
        inputs = torch.cat([conv_states[slot] * goes_on, x[:, slice(*span)]], 1)
        conv_states[slot] = inputs[:, 1 - weight.shape[1] :]
        outputs.append(functional.conv1d(inputs, weight[:, None], bias, groups=len(weight)))
    return functional.silu(torch.cat(outputs, 1))


def chunk_gated_delta_rule_cpu(q, k, v, g, beta, initial_state, cu_seqlens, **options):
    """Like the GPU's kernel, it also returns the state before each chunk, for the radix cache."""
    group, outputs, before_chunks = v.shape[2] // k.shape[2], [], []
    q, k = (each[0].float().repeat_interleave(group, 1) for each in (q, k))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    spans = pairwise(cu_seqlens.tolist())
    for slot, (start, end) in zip(options["initial_state_indices"], spans, strict=True):
        state = initial_state[slot].to(torch.float32, copy=True)
        for t in range(start, end):
            before_chunks += [state] * ((t - start) % CHUNK == 0)
            state = state * g[0, t, :, None, None].exp()
            update = beta[0, t, :, None, None] * (v[0, t, ..., None] - state @ k[t, ..., None])
            state = state + update * k[t, :, None]
            outputs.append((state @ q[t, ..., None])[..., 0] * q.shape[-1] ** -0.5)
        initial_state[slot] = state
    return torch.stack(outputs)[None].to(v.dtype), None, torch.stack(before_chunks)[None]


# SGLang takes some as operators. It also looks up a few of those that our models never call.
UNUSED = (
    "fused_qk_gemma_rmsnorm fused_sigmoid_gating_delta_rule_update gemma4_fused_routing "
    "gemma_dual_rmsnorm_residual_scalar gemma_routing_post_topk"
)
vars(torch.ops.sgl_kernel).update(
    {name: each for name, each in globals().items() if name.endswith("_cpu")}
    | {f"{name}_cpu": None for name in UNUSED.split()}
)
