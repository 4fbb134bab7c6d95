"""SGLang's Triton kernels for a tree of recurrent states, called as its target verification does.

Both keep a state for every node, from which SGLang later copies the accepted one. Its delta rule
computes the gates from the layer's projections, so kdtr's is timed with a kernel that does that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
    fused_sigmoid_gating_delta_rule_update,
)
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
from torch import Tensor

from benchmarks.peers.attention import NotApplicableError
from benchmarks.peers.gates import check_output, gate_inputs
from benchmarks.torch_timing import tensors, torch_timer
from kdtr.bench.timing import Timer
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import Benchmark, upload
from kdtr.fixtures.tree.inputs.steps import build

POOL_ROWS = 32  # the convolution is compiled for each size of pool, which takes up to a minute


def _measure(benchmark: Benchmark, function: Callable[[dict[str, Any]], Tensor]) -> Timer:
    argument_sets = [tensors(each) for each in benchmark.argument_sets]
    for each in argument_sets:
        if (pool := each.get("conv_state")) is not None:  # copied, since the kernel overwrites it
            each["conv_state"] = pool.repeat(POOL_ROWS // len(pool), 1, 1)
    check_output(benchmark.golden, function(argument_sets[0])[:1].float().cpu().numpy())
    return torch_timer([partial(function, each) for each in argument_sets])


def delta_rule(benchmark: Benchmark) -> Timer:
    first = tensors(benchmark.argument_sets[0])
    if "channel_g" in first:  # its gates are made for one decay a head
        raise NotApplicableError
    gates = tensors(gate_inputs(benchmark))
    states = first["state"].new_empty(*first["parents"].shape, *first["state"].shape[1:])

    def call(arguments: dict[str, Any]) -> Tensor:
        return fused_sigmoid_gating_delta_rule_update(
            **gates,
            **{name: arguments[name] for name in ("q", "k", "v", "scale")},
            softplus_beta=1.0,
            softplus_threshold=20.0,
            initial_state_source=arguments["state"],
            initial_state_indices=arguments["state_slots"],
            use_qk_l2norm_in_kernel=True,
            disable_state_update=True,
            intermediate_states_buffer=states,
            intermediate_state_indices=arguments["state_slots"],
            retrieve_parent_token=arguments["parents"],
        )

    return _measure(benchmark, call)


def conv(benchmark: Benchmark) -> Timer:
    first = tensors(benchmark.argument_sets[0])
    batch, nodes = first["parents"].shape
    trees = build(real_batch(0, batch, nodes - 1))
    np.testing.assert_array_equal(trees.parents, first["parents"].cpu())
    links = tensors(upload({name: getattr(trees, name) for name in ("next_token", "next_sibling")}))
    windows = first["conv_state"].new_empty(batch, nodes, *first["conv_state"].shape[1:])
    parents = torch.empty_like(first["parents"])

    def call(arguments: dict[str, Any]) -> Tensor:
        return causal_conv1d_update(
            arguments["x"].mT,
            arguments["conv_state"],
            arguments["weight"],
            activation="silu",
            conv_state_indices=arguments["state_slots"],
            intermediate_conv_window=windows,
            intermediate_state_indices=arguments["state_slots"],
            retrieve_next_token=links["next_token"],
            retrieve_next_sibling=links["next_sibling"],
            retrieve_parent_token=parents,
        ).mT

    return _measure(benchmark, call)


PEERS = {"verify_delta_rule": {"SGLang": delta_rule}, "verify_conv": {"SGLang": conv}}
