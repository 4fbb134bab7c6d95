"""Attention on shapes between and around those of `compare`, on both paths.

    python -m benchmarks.sweep [--json FILE]

Each series changes one thing about a base shape. The Hopper path's whole output is checked against
the portable path's before either is timed.
"""

from functools import partial
from pathlib import Path

import click

from benchmarks.device import require_gpu
from benchmarks.peers.attention import check
from benchmarks.torch_timing import tensors
from kdtr import gpu
from kdtr.bench.attention import gqa, mla
from kdtr.bench.roofline import roofline_microseconds
from kdtr.bench.timing import graph_microseconds
from kdtr.bench.workload import Workload
from kdtr.cli.destinations import JSON_REPORT, write_report
from kdtr.files import json_bytes

MLA = {"batch": 4, "nodes": 33, "heads": 8, "prefix": 8192}
GQA = {"batch": 2, "nodes": 65, "prefix": 8192}
COMMON = {
    "nodes": (5, 9, 17, 24, 32, 33, 40, 48, 64, 65, 96, 129, 257),
    "prefix": (256, 1000, 3000, 8192, 20000),
    "page_size": (1, 16, 64),
    "ragged": (False, True),
}
SERIES = [
    *((mla, MLA, axis, values) for axis, values in COMMON.items()),
    (mla, MLA, "heads", (1, 4, 8, 12, 16, 32, 64, 128)),
    *((gqa, GQA, axis, values) for axis, values in COMMON.items()),
]


def measured(workload: Workload) -> dict[str, float]:
    function, argument_sets = getattr(gpu, workload.op), workload.make()
    results = {
        portable: function(**argument_sets[0], portable=portable) for portable in (False, True)
    }
    check(*(tensors(vars(each))["output"].float() for each in results.values()))
    times = {"floor": roofline_microseconds(workload) or 0}
    for name, portable in (("kdtr", False), ("kdtr, portable", True)):
        calls = [
            partial(function, **each, out=results[portable], portable=portable)
            for each in argument_sets
        ]
        times[name] = graph_microseconds(calls)
    return times


@click.command(help=__doc__)
@click.option("--json", "json_path", type=JSON_REPORT)
def main(json_path: Path | None) -> None:
    device, rows = require_gpu(), []
    for make, base, axis, values in SERIES:
        for value in values:
            workload = make(**base | {axis: value})
            times = measured(workload)
            print(workload.label, *(f"| {name} {time:.1f}" for name, time in times.items()))
            rows.append(
                {"op": workload.op, "axis": axis, "shape": workload.shape, "microseconds": times}
            )
            if json_path:
                write_report(json_path, json_bytes({"device": device, "timings": rows}))


if __name__ == "__main__":
    main()
