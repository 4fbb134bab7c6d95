"""`kdtr check`: judge a target on goldens."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

from kdtr.check.runner import run_case
from kdtr.cli.judging import Judging, chosen_ops, judging_options
from kdtr.cli.screen import progress, say
from kdtr.cli.text import counted, describe_result
from kdtr.errors import InputError
from kdtr.fixtures.bundles import Source, find_bundles, missing_files, standard_suite

__all__ = ["check"]


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@judging_options
@click.option(
    "--case",
    "globs",
    multiple=True,
    metavar="GLOB",
    help="Only cases whose id (op/case) or name matches; may be repeated.",
)
@click.option("--seed", type=int, help="The standard suite's seed.  [default: 0]")
@click.option("-v", "--verbose", is_flag=True, help="List every case, not only failures.")
def check(
    folder: Path | None, globs: tuple[str, ...], seed: int | None, verbose: bool, **options: Any
) -> None:
    """Judge a target on DIR's goldens, or on the standard suite.

    Exits with 0 if cases ran and all passed, 1 if one failed or an op named with --op did not
    run, and 2 if nothing could be judged.
    """
    judging = Judging(**options)
    with judging.reporting("case") as report:
        sources = _matching(_suite(folder, judging.op_names, seed), globs)
        with judging.target() as target, progress("check", len(sources)) as advance:
            for source in sources:
                result = run_case(target, source.golden())
                failed = report.fails(result)
                if failed:
                    result = replace(result, replay=judging.replay(result.id, folder, seed or 0))
                report.results.append(result)
                if failed or verbose:
                    say(describe_result(result), "red" if failed else None)
                advance()


def _suite(folder: Path | None, op_names: tuple[str, ...], seed: int | None) -> list[Source]:
    ops = chosen_ops(op_names)
    if folder is None:
        return standard_suite(ops, seed or 0)
    if seed is not None:
        raise InputError("--seed chooses the standard suite's inputs, so it cannot go with DIR")
    sources = [source for source in find_bundles(folder) if source.op in ops]
    if not sources:
        raise InputError(f"{folder} holds no case of {', '.join(op_names)}")
    if missing := missing_files(folder):
        lost = counted(len(missing), "case")
        say(f"note: {folder} lacks {lost} that its manifest lists, such as {missing[0]}", "yellow")
    return sources


def _matching(sources: list[Source], globs: tuple[str, ...]) -> list[Source]:
    def matches(source: Source, glob: str) -> bool:
        return fnmatchcase(source.id, glob) or fnmatchcase(source.name, glob)

    for glob in globs:
        if not any(matches(source, glob) for source in sources):
            raise InputError(f"no case matches --case {glob}; ids look like {sources[0].id}")
    return [each for each in sources if not globs or any(matches(each, glob) for glob in globs)]
