"""Turns the results of `compare` and `sweep` into the timings page's tables and plots.

    python -m benchmarks.report RESULTS.json... FOLDER

The tables are printed as Markdown, and the plots written to FOLDER. A ratio above 1 favours kdtr.
"""

import json
import statistics
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure

Row = dict[str, Any]
Ratios = dict[str, Callable[[Row], float | None]]
OURS = ("kdtr", "kdtr, portable", "floor")
BOUND = ", no mask"  # ends the name of a peer that leaves out the tree mask
BLUE, GREY, ORANGE = "#1769aa", "#8a96a3", "#d9730d"


def speed_up(row: Row, path: str = "kdtr", bound: bool = False) -> float | None:
    """Of one of kdtr's paths over the fastest exact peer, or over the fastest bound."""
    times = {name: time for name, time in row["microseconds"].items() if time}
    peers = [name for name in times if not name.startswith(OURS) and name.endswith(BOUND) == bound]
    return min(times[name] for name in peers) / times[path] if peers and path in times else None


def over_bfloat16(row: Row, rows: list[Row]) -> float | None:
    """Of kdtr with an fp8 cache over itself with a bfloat16 one."""
    plain = {name: value for name, value in row["shape"].items() if name not in ("cache", "q")}
    for each in rows:
        if each is not row and (each["op"], each["shape"]) == (row["op"], plain):
            wide, narrow = (side["microseconds"].get("kdtr") for side in (each, row))
            return wide / narrow if wide and narrow else None
    return None


RATIOS: Ratios = {
    "over unmasked": partial(speed_up, bound=True),
    "portable over unmasked": partial(speed_up, path="kdtr, portable", bound=True),
    "portable speed-up": partial(speed_up, path="kdtr, portable"),
    "speed-up": speed_up,
}


def is_attention(row: Row) -> bool:
    return row["op"].startswith("verify_attn")


def section(row: Row) -> str:
    if "cache" in row["shape"]:
        return f"{row['op']}, fp8" + " q" * ("q" in row["shape"])
    is_other = row["op"] == "verify_attn_gqa" and "heads" in row["shape"]
    return row["op"] + ", other heads" * is_other


def label(row: Row) -> str:
    return ", ".join(map(str, row["shape"].values()))


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{int(value < 100)}f}"


def times_text(ratio: float) -> str:
    return f"{ratio:.{(ratio < 10) + (ratio < 100)}f}x"


def markdown(head: list[str], body: list[list[str]]) -> str:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(rows: list[Row], ratios: Ratios) -> str:
    """The times and each ratio that some row has, then those ratios' means and losses."""
    axes = dict.fromkeys(axis for row in rows for axis in row["shape"])
    names = dict.fromkeys(name for row in rows for name in row["microseconds"])
    head, notes = [", ".join(axes), *(name.replace("floor", "roofline") for name in names)], []
    body = [[label(row), *map(figure, map(row["microseconds"].get, names))] for row in rows]
    for name, ratio in ratios.items():
        if not any(values := list(map(ratio, rows))):
            continue
        head.append(name)
        for line, value in zip(body, values, strict=True):
            line.append(times_text(value) if value else "")
        known = list(filter(None, values))
        notes.append(
            f"- {name}: {statistics.geometric_mean(known):.2f}x in geometric mean, "
            f"{min(known):.2f}x at worst, under 1x on {sum(v < 1 for v in known)} of {len(known)}"
        )
    return "\n".join([markdown(head, body), "", *notes])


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
    rows = rows[::-1]
    canvas = Figure(figsize=(9, 0.24 * len(rows) + 1), layout="constrained")
    axes = canvas.subplots()
    ratios = [speed_up(row) or 0 for row in rows]
    labels = [f"{row['op']} {label(row)}" for row in rows]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=BLUE, log=True)
    axes.bar_label(bars, list(map(times_text, ratios)), padding=3, fontsize=8)
    axes.axvline(1, color=GREY)
    axes.set(
        xlim=(0.4, 2 * max(ratios)), xlabel=f"the fastest timed peer's time over kdtr's ({device})"
    )
    axes.set_ylabel("op and shape, as in the first column of its table")
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(y=0.01)
    canvas.savefig(path, dpi=100)


def plot_attention(rows: list[Row], device: str, path: Path) -> None:
    rows = [row for row in reversed(rows) if speed_up(row) or speed_up(row, bound=True)]
    canvas = Figure(figsize=(9, 0.22 * len(rows) + 1.3), layout="constrained")
    axes = canvas.subplots()
    labels = [f"{row['op'].removeprefix('verify_attn_').upper()} {label(row)}" for row in rows]
    for name, legend, style in (
        ("over unmasked", "over the fastest kernel with no mask", {"c": BLUE}),
        ("speed-up", "over the fastest exact peer", {"c": ORANGE, "marker": "D", "s": 18}),
        ("portable over unmasked", "portable path, over no mask", {"c": GREY, "marker": "x"}),
    ):
        if any(values := list(map(RATIOS[name], rows))):
            values = [value or float("nan") for value in values]
            axes.scatter(values, labels, label=legend, zorder=2, **style)
    axes.axvline(1, color=GREY, zorder=1)
    axes.set(xlim=(0, None), ylim=(-1, len(rows)), xlabel=f"kdtr's speed-up ({device})")
    axes.set_ylabel("shape, as in the first column of its table")
    axes.tick_params(axis="y", labelsize=8)
    axes.grid(color="#e4e8ec")
    canvas.legend(loc="outside upper center", ncols=3, frameon=False)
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
@click.argument("results", type=click.File(), nargs=-1, required=True)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(results: tuple[Any, ...], folder: Path) -> None:
    reports = list(map(json.load, results))
    timings = [row for report in reports for row in report["timings"]]
    compared = [row for row in timings if not row.keys() & {"axis", "models"}]
    device = ", ".join(dict.fromkeys(report["device"] for report in reports))
    ratios = {"over bfloat16": partial(over_bfloat16, rows=compared), **RATIOS}
    for name, rows in groupby(compared, section):
        print(f"### {name}\n\n{table(list(rows), ratios)}\n")
    if attention := list(filter(is_attention, compared)):
        plot_attention(attention, device, folder / "attention.png")
    if others := [row for row in compared if speed_up(row) and not is_attention(row)]:
        plot_peers(others, device, folder / "peers.png")
    if swept := [row for row in timings if "axis" in row]:
        print(f"### layouts\n\n{layout_table(swept)}")
        plot_sweep(swept, folder / "sweep.png")


if __name__ == "__main__":
    main()
