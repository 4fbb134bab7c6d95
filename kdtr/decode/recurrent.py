"""A hybrid model's gated delta net layers, on kdtr's recurrent ops and a pool of states."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdtr.spec.step import recurrent_commits

Verify = Callable[[str, Mapping[str, Any]], Tensor]
"""From an op's name, and its arguments apart from the trees, to its output."""


class RecurrentStates:
    """Rows are shuffled and the spare one is NaN, so that a read of a wrong row is noticed."""

    def __init__(self, modules: Sequence[Any], batch: int) -> None:
        self.modules = list(modules)
        first, rows = modules[0], np.random.default_rng(0).permutation(batch + 1)
        weight = first.conv1d.weight
        self._slots = torch.from_numpy(rows[:batch].astype(np.int32)).to(weight.device)
        pool = len(modules), batch + 1
        self._conv_state = weight.new_zeros((*pool, first.conv_dim, first.conv_kernel_size - 1))
        state = first.num_v_heads, first.head_v_dim, first.head_k_dim
        self._delta_state = weight.new_zeros((*pool, *state), dtype=torch.float32)
        self._conv_state[:, rows[-1]] = self._delta_state[:, rows[-1]] = torch.nan
        self._nodes: dict[str, Tensor] = {}

    def allocate(self, width: int) -> dict[str, Tensor]:
        """Make the arrays that passes of `width` nodes fill. Returns `DecodeStep`'s arguments."""
        first, nodes = self.modules[0], (len(self.modules), len(self._slots), width)
        x, mixed = self._conv_state.new_zeros((2, *nodes, first.conv_dim))
        q, k, v = mixed.split([first.key_dim, first.key_dim, first.value_dim], dim=-1)
        g, beta = self._delta_state.new_zeros((2, *nodes, first.num_v_heads))
        q, k = (each.unflatten(-1, (first.num_k_heads, -1)) for each in (q, k))
        v = v.unflatten(-1, (first.num_v_heads, -1))
        self._nodes = {"x": x, "mixed": mixed, "q": q, "k": k, "v": v, "g": g, "beta": beta}
        return self.step_arguments()

    def step_arguments(self) -> dict[str, Tensor]:
        return {
            "state_slots": self._slots,
            "conv_state": self._conv_state,
            "conv_x": self._nodes["x"],
            "delta_state": self._delta_state,
            **{f"delta_{name}": self._nodes[name] for name in ("k", "v", "g", "beta")},
        }

    def commits(self) -> dict[str, dict[str, Any]]:
        """Each commit op's arguments, apart from the paths."""
        return {spec.name: own for spec, own in recurrent_commits(self.step_arguments()).items()}

    def forward(self, module: Any, hidden: Tensor, verify: Verify) -> Tensor:
        """What the module's own `forward` gives along each node's path."""
        layer = self.modules.index(module)
        nodes = {name: each[layer] for name, each in self._nodes.items()}
        x, z, b, a = _project(module, hidden)
        nodes["x"].copy_(x)
        nodes["beta"].copy_(b.sigmoid())
        rate = torch.nn.functional.softplus(a.float() + module.dt_bias)
        nodes["g"].copy_(-module.A_log.float().exp() * rate)
        conv = {"x": nodes["x"], "weight": module.conv1d.weight.detach()[:, 0]}
        conv.update(conv_state=self._conv_state[layer], state_slots=self._slots)
        nodes["mixed"].copy_(verify("verify_conv", conv))
        delta: dict[str, Any] = {name: nodes[name] for name in ("q", "k", "v", "g", "beta")}
        delta.update(state=self._delta_state[layer], state_slots=self._slots)
        output = verify("verify_delta_rule", delta | {"scale": module.head_k_dim**-0.5})
        gated = module.norm(output.flatten(0, 2), z.reshape(-1, module.head_v_dim))
        return module.out_proj(gated.reshape(*hidden.shape[:2], -1))


def _project(module: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """The convolution's input, the output's gate, and the inputs of beta and of the decay."""
    if hasattr(module, "in_proj_qkv"):
        parts = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        return tuple(project(hidden) for project in parts)
    # Qwen3-Next has two projections, whose channels are grouped by key head.
    *qkv, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
    )
    return torch.cat([each.flatten(2) for each in qkv], dim=-1), z, b, a
