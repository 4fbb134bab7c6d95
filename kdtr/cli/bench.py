"""`kdtr bench`: time the kernels, and a port beside them."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kdtr import __version__
from kdtr.check.ports import PortFunction, load_port
from kdtr.check.report import FAILED
from kdtr.check.serve import describe_exception
from kdtr.check.settings import PASS_LINES
from kdtr.cli.destinations import JSON_REPORT, write_report
from kdtr.cli.judging import chosen_ops, op_option
from kdtr.cli.text import counted, say
from kdtr.errors import InputError, KdtrError
from kdtr.files import json_bytes
from kdtr.fixtures.verdict import Grade

if TYPE_CHECKING:
    from kdtr.bench.port import Timing


@click.command()
@op_option
@click.option(
    "--impl",
    metavar="FILE.py|MODULE",
    help="Also time this Python port, on the ops that it has, and show the roofline.",
)
@click.option(
    "--require",
    type=click.Choice(PASS_LINES),
    default="optimal",
    show_default=True,
    help="With --impl: the worst grade that gets a time.",
)
@click.option(
    "--json",
    "json_path",
    type=JSON_REPORT,
    help="Also write the timings to this file.",
)
def bench(
    op_names: tuple[str, ...], impl: str | None, require: str, json_path: Path | None
) -> None:
    """Time the built-in kernels by CUDA-graph replay, checking each result first.

    With --impl, exits with 1 if an answer of the port failed, or with 2 if it got no time at all.
    """
    # Imported here, so that the other commands load nothing of the kernels.
    from kdtr.bench.port import time_port
    from kdtr.bench.registry import WORKLOADS
    from kdtr.bench.roofline import roofline_microseconds
    from kdtr.bench.workload import Benchmark, device_name

    if absent := set(op_names) - {workload.op for workload in WORKLOADS}:
        raise InputError(f"there is no benchmark of {min(absent)}")
    device = device_name()
    port = {} if impl is None else _load(impl, op_names)
    names = port or [op.name for op in chosen_ops(op_names)]
    say(device)
    if port:
        say(f"{'microseconds':<20}{'roofline':>9}{'kdtr':>9}{'port':>9}")
    rows: list[dict[str, Any]] = []
    timings = []
    try:
        for workload in (each for each in WORKLOADS if each.op in names):
            benchmark = Benchmark(workload)
            ours = benchmark.kernel_microseconds()
            rows.append({"op": workload.op, "shape": workload.shape, "microseconds": ours})
            if not port:
                say(f"{workload.op:<16}{ours:>9.1f} us   {workload.label}")
                continue
            roofline = roofline_microseconds(workload)
            timings.append(timing := time_port(benchmark, port[workload.op], Grade(require)))
            rows[-1] |= {"roofline_microseconds": roofline, "port": asdict(timing)}
            say(f"{workload.op:<20}{_cell(roofline)}{_beside(ours, timing, workload.label)}")
    finally:  # so that a port that ruins the context loses no earlier timing
        if json_path:
            report = {"version": __version__, "device": device, "timings": rows}
            write_report(json_path, json_bytes(report))
    untimed = [timing.grade for timing in timings if timing.microseconds is None]
    if failed := sum(grade is not Grade.SKIPPED for grade in untimed):
        say(f"FAILED: {counted(failed, 'shape')} got no time; try `kdtr check --impl`", "red")
        click.get_current_context().exit(FAILED)
    if port and len(untimed) == len(timings):
        raise KdtrError(f"nothing was timed: {impl} takes none of the benchmark's shapes")


def _load(impl: str, op_names: tuple[str, ...]) -> dict[str, PortFunction]:
    try:
        port = load_port(impl)
    except (Exception, SystemExit) as error:
        raise InputError(f"{impl} could not start: {describe_exception(error)}") from None
    if absent := [name for name in op_names if name not in port]:
        raise InputError(f"--op {absent[0]}: {impl} has no such function")
    if not all(function.on_device for function in port.values()):
        raise InputError(
            f"{impl} takes arrays on the host, so its time would not be a kernel's: "
            'set KDTR_ARRAYS = "torch" or "cupy"'
        )
    return {name: port[name] for name in op_names or port}


def _cell(microseconds: float | None) -> str:
    return f"{'-':>9}" if microseconds is None else f"{microseconds:>9.1f}"


def _beside(ours: float, timing: "Timing", label: str) -> str:
    """Two times that were measured in the same way, and what there is to say of the port's."""
    eager = timing.kernel_eager_microseconds
    row = f"{_cell(eager or ours)}{_cell(timing.microseconds)}   {label}"
    if eager:
        return f"{row}\nboth by the wall clock, as no graph can hold the port: {timing.detail}"
    return f"{row}\n{timing.grade}: {timing.detail}" if timing.microseconds is None else row
