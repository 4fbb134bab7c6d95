"""`kdtr audit`."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from kdtr.audit.findings import Finding
from kdtr.audit.report import Audit
from kdtr.audit.steps import walk
from kdtr.audit.trace import History, Request, Step, Trace, histories
from kdtr.check.report import FAILED, PASSED, UNJUDGED
from kdtr.cli.destinations import JSON_REPORT, refuse_overlap, write_report
from kdtr.cli.show import plotting
from kdtr.cli.text import counted, describe_error, progress, say
from kdtr.files import json_bytes
from kdtr.fixtures.verdict import TreeRule
from kdtr.show.tree import Forest

_ROWS_SHOWN, _RANKS_SHOWN = 8, 4


@click.command()
@click.argument("traces", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option("--model", metavar="NAME", help="Replay the trace through this transformers model.")
@click.option("--server", metavar="URL", help="Replay it through this SGLang server's prefill.")
@click.option("--drafter", metavar="NAME", help="Also replay this DFlash model. Needs --model.")
@click.option(
    "--rule",
    type=click.Choice([rule.value for rule in TreeRule]),
    default=TreeRule.DDTREE.value,
    help="A tree must be the most probable of its size (ddtree, the default, or any-size), or "
    "of those that hold the top-1 chain (chain-first).",
)
@click.option("--json", "json_path", type=JSON_REPORT, help="Also write a JSON report.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the accepted length and the first faulty tree to this .png or .svg file.",
)
def audit(
    traces: tuple[Path, ...], rule: str, json_path: Path | None, plot: Path | None, **replayed: Any
) -> None:
    """Name the first faulty stage in an engine's TRACES, and explain its accepted length.

    The exit status is 0 if the run passed, 1 if it failed, and 2 if it could not be judged.
    """
    refuse_overlap({"--json": json_path, "--plot": plot}, dict.fromkeys(traces, "a trace"))
    result = Audit(chain_first=rule == TreeRule.CHAIN_FIRST)
    try:
        if json_path:  # however this run ends, an earlier run's passing report must not be left
            write_report(json_path, json_bytes(result.to_json()), final=False)
        drawing = plotting(plot) if plot else None
        replays = any(each is not None for each in replayed.values())
        files = {os.path.realpath(path): path for path in traces}
        trace = Trace(files.values(), keep_prompts=replays)
        records: Iterable[Request | Step] = list(trace) if replays else trace
        with progress("Reading", None) as tick:
            result.read(trace, records, tick)
        if replays:
            _replay(result, histories(records), replayed)
        result.error = ""
    except Exception as error:
        result.error = describe_error(error)
        raise
    finally:
        if json_path:
            write_report(json_path, json_bytes(result.to_json()))
    for text in _report(result):
        for line in text.split("\n"):
            say(line)
    status, verdict = _verdict(result)
    say(verdict, "green" if status == PASSED else "red")
    if drawing:
        drawing.plot_audit(plot, verdict, result.acceptance.summary(), *_faulty_tree(result))
    click.get_current_context().exit(status)


def _replay(result: Audit, requests: list[History], flags: dict[str, Any]) -> None:
    # Imported here, because no other command need wait for an HTTP client.
    from kdtr.audit.replay import replay

    shown = 0
    with progress("Replaying", sum(len(each.steps) for each in requests)) as tick:

        def advance(done: int, total: int) -> None:
            nonlocal shown
            for _ in range(shown, done):
                tick()
            if not sys.stdout.isatty() and 10 * done // total > 10 * shown // total:
                click.echo(f"replayed {done:,} of {total:,} steps", err=True)
            shown = done

        found = replay(requests, progress=advance, **flags)
    result.add(found.findings, found.checked)
    result.in_doubt = found.in_doubt
    result.notes += found.notes
    wrong = {node for node, error in found.errors.items() if error > 1}
    for finding in found.findings:
        step = found.step
        if step and step.request.id == finding.request and step.index == finding.step:
            result.pictures[finding] = step, wrong


def _faulty_tree(result: Audit) -> tuple[Forest | None, set[int]]:
    """The tree of the first finding, if that is about one, and its wrong nodes."""
    pictures = (result.pictures.get(finding) for finding, _ in result.findings)
    step, wrong = next(pictures, None) or (None, set())
    if not (step and step.tokens and step.parents):
        return None, wrong
    arrays = {"tokens": np.array(step.tokens), "parents": np.array(step.parents)}
    defects = {n: "" for n, parent in enumerate(step.parents) if n and not 0 <= parent < n}
    parents = [-1 if n in defects or not n else parent for n, parent in enumerate(step.parents)]
    return Forest(arrays, parents, defects, walk(step)[0] if step.depths else []), wrong


def _place(finding: Finding) -> str:
    parts = {"request": finding.request, "step": finding.step, "node": finding.node}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)


def _report(result: Audit) -> Iterator[str]:
    mean = result.acceptance.tokens_per_step
    size = f"{counted(result.requests, 'request')}, {counted(result.steps, 'step')}"
    yield size + (f", {mean:.2f} tokens a step" if mean else "")
    yield from _accepted_length(result.acceptance.summary())
    notes = [f"unknown keys: {', '.join(result.unknown_keys)}"] * bool(result.unknown_keys)
    if notes := notes + result.notes:
        yield "\n" + "\n".join(f"Note: {note}" for note in notes)
    if result.unchecked:
        yield "\nNot judged in full, and what that needs:"
        yield from (f"  {each.stage.value:<10} {each.needs}" for each in result.unchecked)
    for place, (finding, requests) in enumerate(result.findings):
        if place < 2:
            yield "\nLater findings, which may be its effects:" if place else "\nFirst finding:"
        also = f" (and in {counted(requests - 1, 'other request')})" * (requests > 1)
        yield f"  {finding.stage.value}: {_place(finding)}{also}\n    {finding.detail}"
    yield ""


def _accepted_length(summary: dict[str, Any]) -> Iterator[str]:
    if "hit_rate" not in summary:
        return
    yield "\nHow often the drafter's token came next (and what its probabilities promise):"
    ranks = range(min(len(summary["hit_rate"][0]), _RANKS_SHOWN))
    yield "  depth" + "".join(f"{f'rank {rank}':>13}" for rank in ranks)
    for row, hits in enumerate(summary["hit_rate"][:_ROWS_SHOWN]):
        cells = (f"{hits[rank]:.0%} ({summary['promised'][row][rank]:.0%})" for rank in ranks)
        yield f"  {row + 1:>5}" + "".join(f"{cell:>13}" for cell in cells)
    kept = {"chain": summary["chain"], **summary["by_budget"]}
    yield "\nTokens a step that these tables would give, estimated:"
    yield "  budget" + "".join(f"{budget:>7}" for budget in kept)
    yield "  tokens" + "".join(f"{tokens:>7.2f}" for tokens in kept.values())


def _verdict(result: Audit) -> tuple[int, str]:
    if result.findings:
        cause = result.findings[0][0]
        return FAILED, f"FAILED: the first faulty stage is {cause.stage.value}, at {_place(cause)}"
    if not result.passed:
        advice = "Log `tokens`, or else `committed` tokens for --model or --server to judge"
        return UNJUDGED, f"NOTHING JUDGED: this trace gave nothing to check. {advice}"
    stages = ", ".join(sorted(stage.value for stage in result.checked))
    return PASSED, f"PASSED: no fault in {stages or 'the roots and paths of the trees'}"
