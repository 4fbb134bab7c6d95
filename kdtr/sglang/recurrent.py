"""A hybrid model's gated delta net layers, on kdtr's recurrent ops and SGLang's pool of states.

A pass over trees changes no state. It keeps each node's inputs, from which the commits then absorb
the accepted path. So SGLang's state for each draft token is never allocated.
"""

from typing import Any

from sglang.kernels.ops.mamba.mamba_state_scatter_triton import track_mamba_states_all_layers
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.runtime_context import get_exec, mamba_track_grid
from torch import Tensor

import kdtr.torch as ops
from kdtr.results import Acceptance
from kdtr.sglang.attention import TreeInput

Activations = list[Tensor]  # a layer's x, k, v, g and beta


class RecurrentLayers:
    """Takes over the verify passes of the runner's backend for those layers."""

    def __init__(self, runner: Any) -> None:
        self._requests = runner.req_to_token_pool
        self._backend = runner.attn_backend.linear_attn_backend
        pools = self._backend.state_pool.mamba_cache
        self._conv_state, self._state = pools.conv[0], pools.temporal
        is_tracked = get_exec().mamba.enable_mamba_extra_buffer
        self._interval: int | None = mamba_track_grid(runner.page_size) if is_tracked else None
        self._prefill, self._backend.forward_extend = self._backend.forward_extend, self.forward

    def state_slots(self, rows: Tensor) -> Tensor:
        """0 for a padding request."""
        return self._requests.get_mamba_indices(rows)

    def forward(self, *, layer: Any, forward_batch: Any, mixed_qkv: Tensor, **more: Any) -> Any:
        if not forward_batch.forward_mode.is_target_verify():
            return self._prefill(layer, forward_batch, mixed_qkv, **more)
        if not isinstance(info := forward_batch.spec_info, TreeInput):  # SGLang tunes its kernels
            return mixed_qkv.new_zeros(1, len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
        index, shape = self._backend.state_layer_indices[layer.layer_id], info.tree.parents.shape
        trees = info.state_slots, info.tree.parents, info.tree.num_nodes
        x = mixed_qkv.unflatten(0, shape)
        conv = ops.verify_conv(
            x, layer.conv_weights, self._conv_state[index], *trees, bias=layer.bias
        )
        q, k, v = conv.output.split([layer.q_dim, layer.k_dim, layer.v_dim], dim=-1)
        q, k = (each.unflatten(-1, (-1, layer.head_k_dim)) for each in (q, k))
        v = v.unflatten(-1, (-1, layer.head_v_dim))
        gates = gdn_backend.fused_gdn_gating(layer.A_log, more["a"], more["b"], layer.dt_bias)
        g, beta = (each.float().view(*shape, -1) for each in gates)
        info.activations.append([x, k, v, g, beta])
        delta = ops.verify_delta_rule(
            q, k, v, g, beta, self._state[index], *trees, layer.head_k_dim**-0.5
        )
        return delta.output.flatten(0, 1)[None]

    def commit(
        self, requests: Any, activations: list[Activations], walk: Acceptance[Tensor]
    ) -> None:
        slots = self.state_slots(requests.rows)
        if self._interval:
            # The radix cache keeps states at multiples of its interval. A path that reaches one
            # is first absorbed up to there, by a copy of the state in the request's track slot.
            ahead = self._interval - requests.prefix_len % self._interval
            reaches = (ahead <= walk.commit_len) & (requests.track_slot > 0)
            track_mamba_states_all_layers(
                self._conv_state, self._state, slots, reaches, requests.track_slot, len(slots)
            )
            self.absorb(requests.track_slot, activations, walk.accepted_path, ahead * reaches)
        self.absorb(slots, activations, walk.accepted_path, walk.commit_len * (slots > 0))

    def absorb(
        self, slots: Tensor, activations: list[Activations], path: Tensor, lengths: Tensor
    ) -> None:
        x, *delta = map(list, zip(*activations, strict=True))
        ops.commit_conv(self._conv_state, slots, x, path, lengths)
        ops.commit_delta_rule(self._state, slots, *delta, path, lengths)
