"""The host's time for each half of a `DecodeStep`, without a graph.

python -m benchmarks.step_host_time
"""

import statistics
import time
from collections.abc import Callable

import click

from benchmarks.device import require_gpu, torch
from kdtr.bench import cache as cache_bench
from kdtr.bench.logits import DEPTH, NODES, VOCABULARY
from kdtr.gpu import DecodeStep

CALLS, REPEATS = 20, 100


def host_microseconds(call: Callable[[], object]) -> float:
    """Few calls at a time, so that the launch queue never fills and makes the host wait."""
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS)
    return 1e6 * statistics.median(times)


@click.command(help=__doc__)
def main() -> None:
    print(require_gpu())
    with torch.device("cuda"):
        shape = cache_bench.PAGES, cache_bench.PAGE_SIZE, cache_bench.HEADS, cache_bench.HEAD_SIZE
        cache = [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(cache_bench.TENSORS)]
        pages = torch.arange(cache_bench.PAGES, dtype=torch.int32)[None]
        prefix_len, root_token = torch.zeros(2, 1, dtype=torch.int32)
        draft, target = (torch.randn(1, n, VOCABULARY).bfloat16() for n in (DEPTH, NODES))
    step = DecodeStep(
        cache, pages, prefix_len, root_token, depth=DEPTH, budget=NODES - 1, vocabulary=VOCABULARY
    )
    for half, logits in ((step.draft, draft), (step.commit, target)):
        passed = host_microseconds(lambda half=half, logits=logits: half(logits))
        print(f"{half.__name__}: {host_microseconds(half):.1f} us bound, {passed:.1f} us passed")


if __name__ == "__main__":
    main()
