"""`kdtr gen`: write goldens."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from kdtr.check.examiner import in_profile
from kdtr.check.formatting import printable
from kdtr.check.selection import up_to_suite
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import chosen_ops, op_option, profile_option, suite_option
from kdtr.cli.screen import progress, say
from kdtr.cli.text import counted
from kdtr.errors import InputError
from kdtr.fixtures.bundles import SUFFIX, Source, sha256, standard_suite, unfinished, write_goldens
from kdtr.fixtures.op import NEWEST_SUITE, Golden
from kdtr.fixtures.prefetch import prefetched
from kdtr.fixtures.user_files import golden_from


@click.command()
@click.argument("folder", metavar="DIR", type=GOLDEN_FOLDER)
@op_option
@click.option("--seed", type=int, help="The same seed gives the same files.  [default: 0]")
@suite_option
@profile_option
@click.option(
    "--from",
    "file",
    type=click.Path(path_type=Path),
    help="One case of one --op, from the inputs in this KDTR, HDF5, npz, safetensors, JSON or "
    "torch.save file or folder of .npy files, or from another op's golden.",
)
@click.option(
    "--with",
    "more",
    multiple=True,
    type=click.Path(path_type=Path),
    help="With --from: a further file, whose entries win over the earlier ones; may be repeated.",
)
@click.option("--name", help="With --from: the case's name.  [default: the file's stem]")
@click.option(
    "--prefix",
    metavar="P",
    help="With --from: the group or prefix under which the entries lie, if there are several.",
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
    profile: str,
    file: Path | None,
    more: tuple[Path, ...],
    name: str | None,
    prefix: str | None,
    settings: tuple[str, ...],
) -> None:
    """Write goldens to DIR/<op>/<case>.kdtr, and DIR/manifest.json."""
    ops = chosen_ops(op_names)
    if file is None:
        own = {
            "--set": settings or None,
            "--with": more or None,
            "--name": name,
            "--prefix": prefix,
        }
        for flag, value in own.items():
            if value is not None:
                raise InputError(f"{flag} is for a case of your own, so it needs --from")
        sources = up_to_suite(standard_suite(ops, seed or 0), suite_number or NEWEST_SUITE)
        with (
            unfinished(folder, sources),
            prefetched(sources) as ready,
            progress("gen", len(sources)) as advance,
        ):
            paths = write_goldens(folder, _made(ready, profile, advance))
        megabytes = sum(path.stat().st_size for path in paths) / 1e6
        say(f"wrote {counted(len(paths), 'case')} ({megabytes:.1f} MB) to {folder}")
        return
    if len(set(op_names)) != 1:
        raise InputError("--from needs exactly one --op, to say what the inputs are for")
    if profile != "full":
        raise InputError("--profile chooses standard cases, so it cannot go with --from")
    if seed is not None:
        raise InputError("--seed chooses the standard suite's inputs, so it cannot go with --from")
    if suite_number is not None:
        raise InputError("--suite chooses standard cases, so it cannot go with --from")
    name = _case_name(file, name)
    _write_own(folder, *golden_from(ops[0], name, [file, *more], prefix, settings))


def _made(sources: Sequence[Source], profile: str, advance: Callable[[], None]) -> Iterator[Golden]:
    for source in sources:
        if golden := in_profile(source.golden(), profile):
            yield golden
        advance()


def _case_name(file: Path, name: str | None) -> str:
    if name is None:
        return file.resolve().name if file.is_dir() else file.stem
    if Path(name + SUFFIX).stem != name:
        raise InputError(f"--name {name!r}: a case's name is a file's name, with no folder")
    return name


def _write_own(folder: Path, golden: Golden, notes: list[str]) -> None:
    path = folder / f"{golden.id}{SUFFIX}"
    before = sha256(path) if path.is_file() else None
    write_goldens(folder, [golden])
    if before and before != sha256(path):
        notes.append(f"replaced another case called {golden.id}: to keep both, use --name")
    for note in notes:
        click.echo(printable(f"note: {note}"), err=True)
    say(f"wrote {path}")
