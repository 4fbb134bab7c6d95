"""Turns the results of `compare` and `sweep` into the performance page's tables and plots.

    python -m benchmarks.report COMPARE.json SWEEP.json FOLDER

The tables are printed as Markdown, and the plots written to FOLDER.
"""

import json
import statistics
from itertools import groupby
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure

Row = dict[str, Any]
OURS = ("kdtr", "kdtr, portable", "floor")
BLUE, GREY = "#1769aa", "#8a96a3"


def speed_up(row: Row) -> float | None:
    """Over the fastest timed peer."""
    times = row["microseconds"]
    peers = [time for name, time in times.items() if name not in OURS and time]
    return min(peers) / times["kdtr"] if peers else None


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{int(value < 100)}f}"


def times_text(ratio: float) -> str:
    return f"{ratio:.{(ratio < 10) + (ratio < 100)}f}x"


def markdown(head: list[str], body: list[list[str]]) -> str:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(rows: list[Row]) -> str:
    axes = list(dict.fromkeys(axis for row in rows for axis in row["shape"]))
    names = list(rows[0]["microseconds"])
    head, body = [", ".join(axes), *names], []
    for row in rows:
        shape = ", ".join(map(str, row["shape"].values()))
        body.append([shape, *(figure(row["microseconds"][name]) for name in names)])
    if any(ratios := list(map(speed_up, rows))):
        head.append("speed-up")
        for line, ratio in zip(body, ratios, strict=True):
            line.append(times_text(ratio) if ratio else "")
    return markdown(head, body)


def layout_table(rows: list[Row]) -> str:
    """The sweep's page sizes and its ragged batch."""
    times: dict[str, dict[str, str]] = {}
    for row in rows:
        value = row["shape"][row["axis"]]
        names = {"page_size": f"page size {value}", "ragged": "ragged" if value else "even"}
        if name := names.get(row["axis"]):
            times.setdefault(row["op"], {})[name] = figure(row["microseconds"]["kdtr"])
    head = ["op", *next(iter(times.values()))]
    return markdown(head, [[f"`{op}`", *each.values()] for op, each in times.items()])


def plot_peers(rows: list[Row], device: str, path: Path) -> None:
    rows = [row for row in rows if speed_up(row)][::-1]
    canvas = Figure(figsize=(9, 0.24 * len(rows) + 1), layout="constrained")
    axes = canvas.subplots()
    ratios = [speed_up(row) or 0 for row in rows]
    labels = [f"{row['op']} {', '.join(map(str, row['shape'].values()))}" for row in rows]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=BLUE, log=True)
    axes.bar_label(bars, list(map(times_text, ratios)), padding=3, fontsize=8)
    axes.axvline(1, color=GREY)
    axes.set(
        xlim=(0.7, 2 * max(ratios)), xlabel=f"the fastest timed peer's time over kdtr's ({device})"
    )
    axes.set_ylabel("op and shape, as in the first column of its table")
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(y=0.01)
    canvas.savefig(path, dpi=100)


def plot_sweep(rows: list[Row], path: Path) -> None:
    series = [
        (key, list(points))
        for key, points in groupby(rows, lambda row: (row["op"], row["axis"]))
        if key[1] in ("nodes", "prefix", "heads")
    ]
    canvas = Figure(figsize=(11, 6), layout="constrained")
    grid = list(canvas.subplots(2, 3).flat)
    for axes, ((op, axis), points) in zip(grid, series, strict=False):
        sizes = [point["shape"][axis] for point in points]
        for name, style in zip(OURS, ("o-", "s--", ":"), strict=True):
            times = [point["microseconds"][name] for point in points]
            axes.loglog(
                sizes, times, style, color=BLUE if name == "kdtr" else GREY, label=name, ms=3
            )
        axes.set(title=op, xlabel=axis, ylabel="microseconds")
    grid[-1].legend(*grid[0].get_legend_handles_labels(), loc="center", frameon=False)
    grid[-1].set_axis_off()
    canvas.savefig(path, dpi=100)


@click.command(help=__doc__)
@click.argument("compared", type=click.File())
@click.argument("swept", type=click.File())
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(compared: Any, swept: Any, folder: Path) -> None:
    report = json.load(compared)
    for op, group in groupby(report["timings"], lambda row: row["op"]):
        rows = list(group)
        print(f"### {op}\n\n{table(rows)}\n")
        if ratios := list(filter(None, map(speed_up, rows))):
            print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x\n")
    plot_peers(report["timings"], report["device"], folder / "peers.png")
    sweep = json.load(swept)["timings"]
    print(f"### layouts\n\n{layout_table(sweep)}")
    plot_sweep(sweep, folder / "sweep.png")


if __name__ == "__main__":
    main()
