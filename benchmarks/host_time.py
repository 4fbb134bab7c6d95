"""The host's time for a repeated call of each op, and the host's and the GPU's for a `DecodeStep`.

python -m benchmarks.host_time
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import click

import kdtr.torch
from benchmarks.device import require_gpu, torch
from benchmarks.torch_timing import tensors, torch_timer
from kdtr import gpu
from kdtr.bench import cache as cache_bench
from kdtr.bench.logits import DEPTH, NODES, VOCABULARY, real_rows
from kdtr.bench.registry import WORKLOADS
from kdtr.bench.timing import in_turn
from kdtr.bench.workload import Arguments, upload

CALLS, REPEATS, PAGES = 20, 30, 2
ROTATED = 10  # sets of logits, which together are several times the L2 cache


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


def time_op(op: str, arguments: Arguments, note: str = "") -> None:
    operator = partial(getattr(kdtr.torch, op), **arguments)
    direct = host_microseconds(partial(getattr(gpu, op), **arguments, out=operator()))
    print(f"{op}{note}: {direct:.1f} us with out=, {host_microseconds(operator):.1f} us in torch")


def time_ops() -> None:
    """Each at its first workload, with torch tensors."""
    for op, workload in {each.op: each for each in reversed(WORKLOADS)}.items():
        arguments = tensors(next(iter(workload.make())))
        if layers := arguments.get("cache"):
            time_op(op, arguments, f", a list of {len(layers)} tensors")
            arguments["cache"] = torch.stack(layers)
        time_op(op, arguments)


def time_step() -> None:
    """The target agrees with the draft's first choices, so that rows of the cache move."""
    with torch.device("cuda"):
        shape = PAGES, cache_bench.PAGE_SIZE, cache_bench.HEADS, cache_bench.HEAD_SIZE
        cache = [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(cache_bench.TENSORS)]
        pages = (torch.arange(1 << 14, dtype=torch.int32) % PAGES)[None]
        prefix_len, root_token = torch.zeros(2, 1, dtype=torch.int32)
        draft = tensors(upload({"logits": real_rows(1, DEPTH)}))["logits"]
    sizes = {"depth": DEPTH, "budget": NODES - 1, "vocabulary": VOCABULARY}
    most = prefix_len + cache_bench.KEPT
    step = gpu.DecodeStep(cache, pages, prefix_len, root_token, **sizes, max_commit=most)
    depths = step.draft(draft).depths[0]
    target = draft[:, depths.long().clamp(max=DEPTH - 1)]
    for half, logits in ((step.draft, draft), (step.commit, target)):
        passed = host_microseconds(partial(half, logits))
        print(f"{half.__name__}: {host_microseconds(half):.1f} us bound, {passed:.1f} us passed")

    def both(draft: torch.Tensor, target: torch.Tensor) -> None:
        step.draft(draft)
        step.commit(target)

    calls = [partial(both, draft.clone(), target.clone()) for _ in range(ROTATED)]
    device_time, committed = (
        in_turn({"step": torch_timer(calls)})["step"],
        int(step.commit().commit_len),
    )
    print(f"both halves in a graph: {device_time:.1f} us on the GPU, committing {committed} tokens")


@click.command(help=__doc__)
def main() -> None:
    print(require_gpu())
    time_ops()
    time_step()


if __name__ == "__main__":
    main()
