"""`kdtr bench`: time the kernels."""

from pathlib import Path

import click

from kdtr import __version__
from kdtr.cli.destinations import JSON_REPORT, write_report
from kdtr.cli.judging import chosen_ops, op_option
from kdtr.cli.text import say
from kdtr.files import json_bytes


@click.command()
@op_option
@click.option(
    "--json",
    "json_path",
    type=JSON_REPORT,
    help="Also write the timings to this file.",
)
def bench(op_names: tuple[str, ...], json_path: Path | None) -> None:
    """Time the built-in kernels by CUDA-graph replay, checking each result first."""
    # Imported here, so that the other commands load nothing of the kernels.
    from kdtr.bench.registry import WORKLOADS
    from kdtr.bench.workload import Benchmark, device_name

    device = device_name()
    say(device)
    names = [op.name for op in chosen_ops(op_names)]
    timings = []
    for workload in WORKLOADS:
        if workload.op in names:
            microseconds = Benchmark(workload).kernel_microseconds()
            say(f"{workload.op:<16}{microseconds:>9.1f} us   {workload.label}")
            timings.append(
                {"op": workload.op, "shape": workload.shape, "microseconds": microseconds}
            )
    if json_path:
        report = {"version": __version__, "device": device, "timings": timings}
        write_report(json_path, json_bytes(report))
