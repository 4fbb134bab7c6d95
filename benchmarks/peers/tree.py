"""The tree ops as ports run them today: on the CPU, or on one GPU thread."""

import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from kdtr import reference
from kdtr.bench.timing import Timer, graph_timer
from kdtr.bench.workload import Arguments, Benchmark, download
from kdtr.gpu.runtime.device import load_cupy
from kdtr.reference.tree.accept import children_from_links
from kdtr.spec.masks import unpack_mask

HOST_SAMPLES = 5


def _host_timer(calls: list[Callable[[], object]]) -> Timer:
    """The wall time of a call, up to the end of its last copy. Each round takes another table."""
    chosen = cycle(calls[:: max(1, len(calls) // HOST_SAMPLES)])

    def timer() -> float:
        call, start = next(chosen), time.perf_counter()
        call()
        load_cupy().cuda.Device().synchronize()
        return 1e6 * (time.perf_counter() - start)

    return timer


def _host_build(arguments: Arguments) -> list[Any]:
    tables = zip(arguments["top_log_probs"].get(), arguments["top_token_ids"].get(), strict=True)
    trees = [reference.build_ddtree_tree_from_topk(*table, arguments["budget"]) for table in tables]
    return [
        load_cupy().asarray(np.stack([getattr(tree, name) for tree in trees]))
        for name in ("node_token_ids", "node_depths", "visibility")
    ]


def cpu_heap(benchmark: Benchmark) -> Timer:
    """The table comes to the host; tokens, depths and a boolean mask go back."""
    tokens, _, mask = _host_build(benchmark.argument_sets[0])
    expected = benchmark.golden.outputs
    np.testing.assert_array_equal(tokens.get(), expected["tokens"][:, 1:])
    np.testing.assert_array_equal(mask.get(), unpack_mask(expected["visibility"], mask.shape[-1]))
    return _host_timer([partial(_host_build, each) for each in benchmark.argument_sets])


def serial_kernel(benchmark: Benchmark) -> Timer:
    """Thread 0 runs a binary heap in shared memory."""
    cupy = load_cupy()
    source = (Path(__file__).parent / "serial_heap.cu").read_text()
    kernel = cupy.RawKernel(source, "serial_heap")
    expected = benchmark.golden.outputs
    out = {name: cupy.empty_like(cupy.asarray(expected[name])) for name in SERIAL_OUTPUTS}

    def launch(arguments: Arguments) -> None:
        batch, depth, width = arguments["top_log_probs"].shape
        arrays = [arguments[name] for name in ("top_log_probs", "top_token_ids", "root_token")]
        sizes = map(np.int32, (depth, width, arguments["budget"]))
        kernel((batch,), (256,), (*arrays, *sizes, *out.values()))

    launch(benchmark.argument_sets[0])
    for name, value in download(out).items():
        np.testing.assert_array_equal(value, expected[name], name)
    return graph_timer([partial(launch, each) for each in benchmark.argument_sets])


def cpu_walk(benchmark: Benchmark) -> Timer:
    """Predictions come to the host, where a CPU builder has already left its dictionaries."""

    def prepared(arguments: Arguments) -> Callable[[], list[tuple[list[int], int]]]:
        trees = [
            arguments[name].get().tolist() for name in ("tokens", "next_token", "next_sibling")
        ]
        maps = [
            [{tokens[child]: child for child in each} for each in children_from_links(*links, 0)]
            for tokens, *links in zip(*trees, strict=True)
        ]
        return lambda: list(
            map(reference.follow_verified_tree, maps, arguments["target_predict"].get())
        )

    calls = [prepared(each) for each in benchmark.argument_sets]
    lengths = [len(path) for path, _ in calls[0]()]
    np.testing.assert_array_equal(lengths, benchmark.golden.outputs["accept_len"])
    return _host_timer(calls)


SERIAL_OUTPUTS = ("tokens", "parents", "depths", "visibility")

PEERS = {
    "tree_build": {"CPU heap with copies": cpu_heap, "serial heap kernel": serial_kernel},
    "tree_accept": {"CPU walk with its copy": cpu_walk},
}
