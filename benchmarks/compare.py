"""Times kdtr's kernels beside what an engine would run instead, in one process.

    python -m benchmarks.compare [--op OP]... [--shape GLOB]... [--peer GLOB]... [--without GLOB]...

Every result is checked first, and the contenders are then timed in turn. Needs torch. FlashInfer,
FlashMLA (from sglang-kernel) and FlashAttention-3 (from vllm) join in if they are installed.
"""

import sys
import traceback
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click

from benchmarks.compiling import Compiler
from benchmarks.device import require_gpu
from benchmarks.peers import attention, gates, pick_and_accept, torch_attention, torch_step, tree
from benchmarks.peers.attention import Measure
from kdtr import gpu
from kdtr.bench.registry import WORKLOADS
from kdtr.bench.roofline import peak_bytes, peak_operations, roofline_microseconds
from kdtr.bench.timing import Timer, graph_timer, in_turn
from kdtr.bench.workload import Benchmark
from kdtr.cli.destinations import JSON_REPORT, write_report
from kdtr.cli.judging import op_option
from kdtr.files import json_bytes


def contenders(op: str) -> dict[str, Measure]:
    tables = [tree.PEERS, torch_attention.PEERS, torch_step.PEERS, pick_and_accept.PEERS]
    if find_spec("sgl_kernel"):
        from benchmarks.peers import flash_mla

        tables.append(flash_mla.PEERS)
    if find_spec("vllm"):
        from benchmarks.peers import flash_attention_3

        tables.append(flash_attention_3.PEERS)
    if find_spec("flashinfer"):
        from benchmarks.peers import flashinfer_attention, flashinfer_sampling, flashinfer_topk

        tables += [flashinfer_attention.PEERS, flashinfer_sampling.PEERS, flashinfer_topk.PEERS]
    if find_spec("sglang"):
        from benchmarks.peers import sglang_recurrent

        tables.append(sglang_recurrent.PEERS)
    if op == "draft_tree" and find_spec("sglang") and find_spec("flashinfer"):
        from benchmarks.peers import sglang_uno

        tables.append(sglang_uno.PEERS)
    ours: dict[str, Measure] = {"kdtr": lambda each: graph_timer(each.checked_calls())}
    if op in torch_attention.PEERS:
        ours["kdtr"] = attention.checked_kernel
        ours["kdtr, portable"] = partial(attention.checked_kernel, portable=True)
    if op == "verify_delta_rule":
        ours = {"kdtr": gates.with_gates, "kdtr, gates given": ours["kdtr"]}
    return ours | {name: f for table in tables for name, f in table.get(op, {}).items()}


def matches(text: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatch(text, pattern) for pattern in patterns)


def measured(
    benchmark: Benchmark, peers: Sequence[str], without: Sequence[str]
) -> dict[str, float | None]:
    """None stands for a contender that failed, which costs the others nothing."""
    times: dict[str, float | None] = {}
    if benchmark.workload.bytes_moved:
        times["floor"] = roofline_microseconds(benchmark.workload) or 0
    timers: dict[str, Timer] = {}
    for name, measure in contenders(benchmark.workload.op).items():
        if matches(name, peers) and not (without and matches(name, without)):
            try:
                timers[name] = measure(benchmark)
            except attention.NotApplicableError:
                continue
            except Exception:
                traceback.print_exc(limit=-2)
            times[name] = None
    return times | in_turn(timers)


@click.command(help=__doc__)
@op_option
@click.option("--shape", "shapes", multiple=True, help="Only shapes whose label matches a glob.")
@click.option("--peer", "peers", multiple=True, help="Only contenders whose name matches a glob.")
@click.option("--without", multiple=True, help="No contenders whose name matches a glob.")
@click.option("--json", "json_path", type=JSON_REPORT)
def main(
    op_names: tuple[str, ...],
    shapes: tuple[str, ...],
    peers: tuple[str, ...],
    without: tuple[str, ...],
    json_path: Path | None,
) -> None:
    device = require_gpu()
    rates = {"bytes": peak_bytes(), "operations": peak_operations() or 0}
    rows = []
    report = {"device": device, "per_microsecond": rates, "timings": rows}
    print(f"{device}: {rates['bytes'] / 1e6:.2f} TB/s, {rates['operations'] / 1e6:.0f} TFLOP/s")
    with Compiler() as compiler:
        waiting = []
        for workload in WORKLOADS:
            if matches(workload.op, op_names) and matches(workload.label, shapes):
                waiting.append(Benchmark(workload))
                call = partial(getattr(gpu, workload.op), **waiting[-1].first)
                compiler.add(call)
                if workload.op in torch_attention.PEERS and matches("kdtr, portable", peers):
                    compiler.add(partial(call, portable=True))
    while waiting:
        workload = waiting[0].workload
        times = measured(waiting.pop(0), peers, without)
        print(f"{workload.op}: {workload.label}")
        for name, time in times.items():
            print(f"  {name:<28}{'FAILED' if time is None else f'{time:.1f} us':>12}", flush=True)
        rows.append({"op": workload.op, "shape": workload.shape, "microseconds": times})
        if json_path:
            write_report(json_path, json_bytes(report))
    sys.exit(any(None in row["microseconds"].values() for row in rows))


if __name__ == "__main__":
    main()
