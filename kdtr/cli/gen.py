"""`kdtr gen`: write goldens."""

from collections.abc import Callable, Iterator
from pathlib import Path

import click

from kdtr import formats
from kdtr.check.formatting import printable
from kdtr.check.selection import up_to_suite
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import chosen_ops, op_option, suite_option
from kdtr.cli.screen import progress, say
from kdtr.cli.text import counted
from kdtr.errors import InputError
from kdtr.fixtures.bundles import USERS_OWN, Source, standard_suite, write_goldens
from kdtr.fixtures.coerce import user_inputs
from kdtr.fixtures.compare import differing_bytes
from kdtr.fixtures.op import NEWEST_SUITE, Golden, Op


@click.command()
@click.argument("folder", metavar="DIR", type=GOLDEN_FOLDER)
@op_option
@click.option("--seed", type=int, help="The same seed gives the same files.  [default: 0]")
@suite_option
@click.option(
    "--from",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="One case of one --op, from the inputs in this KDTR, HDF5, npz, safetensors or JSON file.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="With --from: give or replace an argument, as in budget=64 or stop_tokens=[2,7].",
)
def gen(
    folder: Path,
    op_names: tuple[str, ...],
    seed: int | None,
    suite_number: int | None,
    file: Path | None,
    settings: tuple[str, ...],
) -> None:
    """Write goldens to DIR/<op>/<case>.kdtr, and DIR/manifest.json."""
    ops = chosen_ops(op_names)
    if file is None:
        if settings:
            raise InputError("--set changes the inputs of --from FILE, so it needs --from")
        sources = up_to_suite(standard_suite(ops, seed or 0), suite_number or NEWEST_SUITE)
        with progress("gen", len(sources)) as advance:
            paths = write_goldens(folder, _made(sources, advance))
        megabytes = sum(path.stat().st_size for path in paths) / 1e6
        say(f"wrote {counted(len(paths), 'case')} ({megabytes:.1f} MB) to {folder}")
        return
    if len(set(op_names)) != 1:
        raise InputError("--from needs exactly one --op, to say what the inputs are for")
    if seed is not None:
        raise InputError("--seed chooses the standard suite's inputs, so it cannot go with --from")
    if suite_number is not None:
        raise InputError("--suite chooses standard cases, so it cannot go with --from")
    (path,) = write_goldens(folder, [_from_file(ops[0], file, settings)])
    say(f"wrote {path}")


def _made(sources: list[Source], advance: Callable[[], None]) -> Iterator[Golden]:
    for source in sources:
        yield source.golden()
        advance()


def _from_file(op: Op, file: Path, settings: tuple[str, ...]) -> Golden:
    entries = formats.read_only(file, [field.name for field in op.inputs], "in/")
    try:
        inputs, ignored = user_inputs(op, entries, settings)
        golden = op.golden(file.stem, USERS_OWN, inputs)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if ignored:
        _note(f"ignored {', '.join(ignored)}, which {op.name} does not take")
    for name, after in golden.outputs.items():
        if name in inputs and not differing_bytes(inputs[name], after).any():
            _note(f"{op.name} leaves this {name} as it is, so a port that does nothing will pass")
    return golden


def _note(text: str) -> None:
    click.echo(printable(f"note: {text}"), err=True)
