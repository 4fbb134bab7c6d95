"""Times every op on the sizes of every model family, and lists the worst gaps to the roofline.

    python -m benchmarks.sweep [--part PART]... [--seconds S] [--json FILE]

Ops run through `kdtr.gpu` and `kdtr.torch`, on one rank and on one of eight, small and large. Each
result is checked before it is timed. `--part series` instead varies one size of attention at a
time, on both paths.
"""

import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

import kdtr.torch
from benchmarks.compiling import Compiler
from benchmarks.device import require_gpu, torch
from benchmarks.peers.attention import PeerInputs, check
from benchmarks.sweep_rows import PARTS
from benchmarks.torch_timing import tensors, torch_timer
from kdtr import gpu, layouts
from kdtr.bench.roofline import roofline_microseconds
from kdtr.bench.timing import Timer, graph_timer, in_turn
from kdtr.bench.workload import Benchmark, Workload, download
from kdtr.cli.destinations import JSON_REPORT, write_report
from kdtr.files import json_bytes
from kdtr.gpu.runtime.device import load_cupy

Row = dict[str, Any]
Calls = Sequence[Callable[[], object]]

GENERAL = {"attention/general", "recurrent/verify_delta_general"}  # they use no tensor cores
LEAST_CALLS, MOST_SETS, ROUNDS_SECONDS = 16, 24, 0.02
STEP_SETS, WORST = 4, 12


def function(op: str) -> Callable[..., Any]:
    return getattr(gpu.layouts if op in layouts.__all__ else gpu, op)


def attention_calls(benchmark: Benchmark, **options: bool) -> Calls:
    """The last request is checked, in float64."""
    calls, last = benchmark.kernel_calls(**options), tensors(benchmark.first)
    last |= {name: last[name][-1:] for name in ("q", "page_table", "prefix_len", "visibility")}
    check(tensors(vars(calls[0].keywords["out"]))["output"][-1:], PeerInputs(last).expected[0])
    return calls


def mask_calls(benchmark: Benchmark) -> Calls:
    op, given = benchmark.workload.op, benchmark.first
    result = function(op)(**given)
    tree, lengths = SimpleNamespace(**download(vars(given["tree"]))), given["prefix_len"].get()
    expected = getattr(layouts, op)(**given | {"tree": tree, "prefix_len": lengths})
    np.testing.assert_equal(download(vars(result)), vars(expected))
    return [partial(function(op), **given, out=result)]


def step_calls(benchmark: Benchmark) -> Calls:
    """The target agrees with the draft's first choices, so those must be committed."""
    arguments = dict(benchmark.first)
    draft = arguments.pop("draft_logits")
    step = gpu.DecodeStep(**arguments)
    rows = np.minimum(step.draft(draft).depths.get(), draft.shape[1] - 1)
    index = tuple(map(load_cupy().asarray, (np.arange(len(rows))[:, None], rows)))

    def both(draft_logits: Any, target_logits: Any) -> Any:
        step.draft(draft_logits)
        return step.commit(target_logits)

    bits = draft.view("uint16")
    calls = [
        partial(both, bits.copy().view(draft.dtype), bits[index].view(draft.dtype))
        for _ in range(STEP_SETS)
    ]
    result, best = calls[0](), draft.get().astype(np.float32).argmax(-1)
    for found, count, wanted in zip(
        result.proposed.get(), result.commit_len.get(), best, strict=True
    ):
        np.testing.assert_array_equal(found[: max(count, 2)], wanted[: max(count, 2)])
    return calls


def own_calls(op: str) -> Callable[[Benchmark], Calls] | None:
    """For the ops that are not checked against their reference."""
    if op in layouts.__all__:
        return mask_calls
    return attention_calls if "_attn_" in op else step_calls if op == "DecodeStep" else None


def same_bits(ours: Any, theirs: Any) -> bool:
    return torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def torch_calls(benchmark: Benchmark, checked: Any) -> Calls:
    """The operator must give the bits of the `checked` call of `kdtr.gpu`."""
    operator = getattr(kdtr.torch, benchmark.workload.op)
    calls = [partial(operator, **tensors(each)) for each in benchmark.argument_sets]
    ours, theirs = tensors(vars(checked.keywords["out"])), vars(calls[0]())
    if differing := [name for name in ours if not same_bits(ours[name], theirs[name])]:
        raise AssertionError(f"kdtr.torch gives another {differing[0]} than kdtr.gpu")
    return calls


@contextmanager
def recording_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-2)
        row["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())}"[:120]


def measure(row: Row, benchmark: Benchmark) -> None:
    op = benchmark.workload.op
    calls = (own_calls(op) or Benchmark.checked_calls)(benchmark)
    timers: dict[str, Timer] = {"kdtr": graph_timer(calls, 1 if row["general"] else LEAST_CALLS)}
    with recording_failure(row):
        if "axis" in row:
            portable = attention_calls(benchmark, portable=True)
            timers["kdtr, portable"] = graph_timer(portable, LEAST_CALLS)
        elif op in kdtr.torch.__all__ and not row["general"]:
            timers["kdtr.torch"] = torch_timer(torch_calls(benchmark, calls[0]), LEAST_CALLS)
    floor = roofline_microseconds(benchmark.workload) or 0
    row["microseconds"] = {"floor": floor, **in_turn(timers, ROUNDS_SECONDS)}


def distinct_rows(parts: Sequence[str]) -> list[tuple[Row, Workload]]:
    found: dict[object, tuple[Row, Workload]] = {}
    for part in parts:
        for name, each in PARTS[part]():
            axis = {"axis": name} if part == "series" else {}
            row = {"op": each.op, "shape": each.shape, "models": [], "general": False, **axis}
            row, _ = found.setdefault((each.op, each.label, *axis.values()), (row, each))
            row["models"].append(name)
    return list(found.values())


def prepared(rows: list[tuple[Row, Workload]]) -> list[tuple[Row, Benchmark]]:
    """Makes the inputs and the references' answers while the kernels compile."""
    ready = []
    with Compiler() as compiler:
        for row, workload in rows:
            with recording_failure(row):
                benchmark = Benchmark(workload, MOST_SETS)
                if workload.op != "DecodeStep":  # its kernels are those of the ops
                    call = partial(function(workload.op), **benchmark.first)
                    row["general"] = bool(GENERAL.intersection(compiler.add(call)))
                    if "axis" in row:
                        compiler.add(partial(call, portable=True))
                if row["general"]:  # far too slow to repeat
                    benchmark.argument_sets = [benchmark.first]
                ready.append((row, benchmark))
        for _, benchmark in ready:
            if not own_calls(benchmark.workload.op):
                with suppress(Exception):  # `measure` meets it again
                    _ = benchmark.golden
    return ready


def line(row: Row) -> str:
    times = row.get("microseconds", {})
    cells = (
        times.get(n) for n in ("floor", "kdtr", "kdtr, portable" if "axis" in row else "kdtr.torch")
    )
    shape = ", ".join(f"{name} {value}" for name, value in row["shape"].items())
    notes = row["models"][0], "GENERAL" * row["general"], row.get("failure")
    figures = "".join(f"{cell:9.1f}" if cell else f"{'-':>9}" for cell in cells)
    return "  ".join(filter(None, (figures, row["op"], shape, *notes)))


def summary(rows: list[Row]) -> str:
    """A ratio counts from a roofline of 1 us, below which a launch alone would lead the list."""

    def worst(gap: Callable[[float, float], float]) -> list[Row]:
        rated = [r for r in rows if r.get("microseconds", {}).get("floor") and not r["general"]]
        rated.sort(key=lambda r: -gap(r["microseconds"]["kdtr"], r["microseconds"]["floor"]))
        return rated[:WORST]

    tables = {
        "On a general kernel": [row for row in rows if row["general"]],
        "Worst of the others by ratio": worst(lambda ours, floor: ours / max(floor, 1)),
        "Worst of the others by microseconds": worst(lambda ours, floor: ours - floor),
        "Failed": [row for row in rows if "failure" in row],
    }
    text = ["\n".join([f"\n{name}", *map(line, each)]) for name, each in tables.items() if each]
    timed = sum("microseconds" in row for row in rows)
    return "\n".join([*text, f"\nTimed {timed} of {len(rows)} shapes."])


@click.command(help=__doc__)
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True)
@click.option("--seconds", type=float, default=float("inf"), help="Start no shape after this long.")
@click.option("--json", "json_path", type=JSON_REPORT)
def main(parts: tuple[str, ...], seconds: float, json_path: Path | None) -> None:
    start, device = time.perf_counter(), require_gpu()
    chosen = distinct_rows(parts or [part for part in PARTS if part != "series"])
    rows, waiting = [row for row, _ in chosen], prepared(chosen)
    print(f"{device}; compiled after {time.perf_counter() - start:.0f} s")
    print(" roofline kdtr.gpu    torch, or portable in a series")
    while waiting and time.perf_counter() - start < seconds:
        row, benchmark = waiting.pop(0)
        with recording_failure(row):
            measure(row, benchmark)
        print(line(row), flush=True)
        if json_path:
            timings = [each for each in rows if "microseconds" in each]
            write_report(json_path, json_bytes({"device": device, "timings": timings}))
    print(summary(rows))
    sys.exit(any("failure" in row or "microseconds" not in row for row in rows))


if __name__ == "__main__":
    main()
