"""What `tree_sample` replaces: kdtr's own `target_pick` on every row, and then `tree_accept`."""

from collections.abc import Callable

import numpy as np

from kdtr import gpu
from kdtr.bench.timing import Timer, graph_timer
from kdtr.bench.workload import Arguments, Benchmark
from kdtr.gpu.runtime.device import load_cupy
from kdtr.reference.sample import seeded_uniform


def _prepared(arguments: Arguments) -> Callable[[], object]:
    """The uniforms are made beforehand, and not timed."""
    rest = dict(arguments)
    tree = [rest.pop(name) for name in ("tokens", "next_token", "next_sibling")]
    uniform = seeded_uniform(rest.pop("seed").get()[:, None], np.arange(tree[0].shape[1]))
    rest["uniform"] = load_cupy().asarray(uniform)
    picks = gpu.target_pick(**rest)
    walk = *tree, rest["num_nodes"], picks.target_predict
    result = gpu.tree_accept(*walk)
    np.testing.assert_array_equal(
        result.proposed.get(), gpu.tree_sample(**arguments).proposed.get()
    )

    def call() -> None:
        gpu.target_pick(**rest, out=picks)
        gpu.tree_accept(*walk, out=result)

    return call


def _measure(benchmark: Benchmark) -> Timer:
    return graph_timer([_prepared(each) for each in benchmark.argument_sets])


PEERS = {"tree_sample": {"target_pick + tree_accept": _measure}}
