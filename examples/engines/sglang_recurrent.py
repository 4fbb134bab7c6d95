"""SGLang 1.0.1's Triton kernels for a tree of recurrent states, as a port. Needs a GPU.

    check="kdtr check --impl examples/engines/sglang_recurrent.py --profile realistic"
    $check --op verify_delta_rule --pin q=bfloat16 --pin CK=128 --pin CV=128 \\
        --pin H=2 --pin HV=4 --pin N=16
    $check --op verify_conv --pin x=bfloat16 --pin C=512 --pin T=4 --pin N=8

Triton compiles the convolution anew for each shape, unrolled over the nodes: minutes past N 65.
"""

import torch
from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
    fused_sigmoid_gating_delta_rule_update,
)
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

from kdtr import porting

KDTR_ARRAYS = "torch"


def _filled(state_slots, parents, num_nodes):
    """SGLang's trees are all full, so padding nodes hang from the root. Slot -1 pads a request."""
    live = torch.arange(parents.shape[1], device="cuda") < num_nodes[:, None]
    return live, state_slots.where(num_nodes > 0, -1), parents.where(live, 0)


def _rows(parents):
    return torch.arange(len(parents), dtype=torch.int32, device="cuda")


def _links(parents):
    """Each node's first child and next sibling, from which the convolution finds the parents."""
    next_token, next_sibling = torch.full((2, *parents.shape), -1, dtype=torch.int32)
    for request, tree in enumerate(parents.tolist()):
        for node in range(len(tree) - 1, 0, -1):
            next_sibling[request, node] = next_token[request, tree[node]]
            next_token[request, tree[node]] = node
    return next_token.cuda(), next_sibling.cuda()


def verify_conv(x, weight, conv_state, state_slots, parents, num_nodes, bias=None):
    live, slots, parents = _filled(state_slots, parents, num_nodes)
    next_token, next_sibling = _links(parents)
    output = causal_conv1d_update(
        x.mT,
        conv_state.clone(),  # the kernel overwrites it, and SGLang's commit puts that right
        weight,
        bias,
        "silu",
        conv_state_indices=slots,
        intermediate_conv_window=x.new_empty(*parents.shape, *conv_state.shape[1:]),
        intermediate_state_indices=_rows(parents),
        retrieve_next_token=next_token,
        retrieve_next_sibling=next_sibling,
        retrieve_parent_token=torch.empty_like(parents),
    )
    return {"output": output.mT.where(live[..., None], 0)}


def verify_delta_rule(
    q, k, v, g, beta, state, state_slots, parents, num_nodes, scale, channel_g=None
):
    live, slots, parents = _filled(state_slots, parents, num_nodes)
    if scale <= 0 or ((beta[live] < 0) | (beta[live] > 1)).any():
        raise porting.Unsupported("SGLang's scale is positive, and its beta a sigmoid")
    # The kernel computes g = -exp(A_log) softplus(a + dt_bias) and beta = sigmoid(b): undo both.
    rate = -(g if channel_g is None else g[..., None] + channel_g).double().flatten(2)
    a = (rate + (-rate).expm1().neg().log()).float()
    zeros = a.new_zeros(a.shape[-1])
    output = fused_sigmoid_gating_delta_rule_update(
        A_log=zeros,
        a=a,
        dt_bias=zeros,
        softplus_beta=1.0,
        softplus_threshold=20.0,
        q=q,
        k=k,
        v=v,
        b=beta.double().logit().float(),
        initial_state_source=state,
        initial_state_indices=slots,
        scale=scale,
        use_qk_l2norm_in_kernel=True,
        is_kda=channel_g is not None,
        disable_state_update=True,
        intermediate_states_buffer=state.new_empty(*parents.shape, *state.shape[1:]),
        intermediate_state_indices=_rows(parents),
        retrieve_parent_token=parents,
    )
    return {"output": output.where(live[..., None, None], 0)}
