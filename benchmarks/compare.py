"""Times kdtr's kernels beside what an engine would run instead, in one process.

    python -m benchmarks.compare [--op OP]... [--json FILE]

Every result is checked against the reference before it is timed.
"""

import json
from pathlib import Path

import click

from benchmarks.peers import tree
from kdtr.bench.registry import WORKLOADS
from kdtr.bench.workload import Trial, device_name
from kdtr.cli.judging import op_option

PEERS = {**tree.PEERS}


@click.command(help=__doc__)
@op_option
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path))
def main(op_names: tuple[str, ...], json_path: Path | None) -> None:
    rows: list[dict[str, object]] = []
    report = {"device": device_name(), "timings": rows}
    print(report["device"])
    for workload in WORKLOADS:
        if op_names and workload.op not in op_names:
            continue
        trial = Trial(workload)
        print(f"{workload.op}: {workload.label}")
        times = {}
        for name, measure in {"kdtr": Trial.kernel_microseconds, **PEERS[workload.op]}.items():
            times[name] = measure(trial)
            print(f"  {name:<28}{times[name]:>10.1f} us", flush=True)
        rows.append({"op": workload.op, "shape": workload.shape, "microseconds": times})
        if json_path:
            json_path.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
