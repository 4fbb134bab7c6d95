"""kdtr's delta rule after a kernel that computes its gates, which peers fuse into theirs."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr import gpu
from kdtr.bench.timing import Timer, graph_timer
from kdtr.bench.workload import Arguments, Benchmark, upload
from kdtr.fixtures.op import Golden
from kdtr.gpu.runtime.device import load_cupy

MOST_RELATIVE_ERROR = 0.01  # SGLang's convolution rounds each product to bfloat16


def check_output(golden: Golden, output: NDArray[Any]) -> None:
    expected = golden.outputs["output"].astype(np.float32)
    error = np.linalg.norm(output.astype(np.float32) - expected) / np.linalg.norm(expected)
    if not error < MOST_RELATIVE_ERROR:
        raise AssertionError(f"the output is off by {error:.2%}")


def gate_inputs(benchmark: Benchmark) -> Arguments:
    """The projections `a` and `b`, and the layer's parameters, that give the workload's gates."""
    g, beta = (benchmark.argument_sets[0][name].get() for name in ("g", "beta"))
    zeros = np.zeros(g.shape[-1], np.float32)
    a, b = np.log(np.expm1(-g)), np.log(beta / (1 - beta))
    return upload({"a": a, "b": b, "A_log": zeros, "dt_bias": zeros})


def with_gates(benchmark: Benchmark) -> Timer:
    gates = load_cupy().ElementwiseKernel(
        "float32 a, float32 b, float32 A_log, float32 dt_bias",
        "float32 g, float32 beta",
        """
        const float x = a + dt_bias;
        g = -expf(A_log) * (x > 20 ? x : log1pf(expf(x)));
        beta = 1 / (1 + expf(-b));
        """,
    )
    inputs, golden = gate_inputs(benchmark).values(), benchmark.golden
    g, beta = gates(*inputs)

    def call(arguments: Arguments, out: object = None) -> Any:
        gates(*inputs, g, beta)
        return gpu.verify_delta_rule(**arguments | {"g": g, "beta": beta}, out=out)

    results = [call(each) for each in benchmark.argument_sets]
    check_output(golden, results[0].output[:1].get())
    calls = zip(benchmark.argument_sets, results, strict=True)
    return graph_timer([partial(call, *each) for each in calls])
