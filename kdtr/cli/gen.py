"""`kdtr gen`: write goldens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from kdtr import formats
from kdtr.check.examiner import in_profile
from kdtr.check.formatting import printable
from kdtr.check.selection import up_to_suite
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import chosen_ops, op_option, pin_option, profile_option, suite_option
from kdtr.cli.text import counted, progress, say
from kdtr.errors import InputError
from kdtr.fixtures.bare_trees import holds_a_list, read_tree
from kdtr.fixtures.bundles import (
    COMPANION,
    SUFFIX,
    Source,
    sha256,
    unfinished,
    write_goldens,
)
from kdtr.fixtures.companions import COMPANIONS
from kdtr.fixtures.folders import MANIFEST, read_manifest, write_manifest
from kdtr.fixtures.op import NEWEST_SUITE, Golden
from kdtr.fixtures.pinned_cases import refuse_impossible, suite_around
from kdtr.fixtures.pins import off_pins, parse, pinned
from kdtr.fixtures.prefetch import prefetched
from kdtr.fixtures.tree_cases import MAKERS, goldens_on
from kdtr.fixtures.user_files import golden_from


@click.command()
@click.argument("folder", metavar="DIR", type=GOLDEN_FOLDER)
@op_option
@click.option("--seed", type=int, help="The same seed gives the same files.  [default: 0]")
@suite_option
@profile_option
@pin_option
@click.option(
    "--from",
    "files",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Make a case of one --op from your own inputs: a KDTR, HDF5, npz, safetensors, JSON or "
    "torch.save file, a folder of .npy files, or another op's golden. Or make each op's cases on a "
    "bare tree: a list of parents, or of Medusa or EAGLE choices. Repeat it for more cases.",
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
    help="With --from: the entries' group or prefix, or the tree's name, if there are several.",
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
    pin: tuple[str, ...],
    files: tuple[Path, ...],
    more: tuple[Path, ...],
    name: str | None,
    prefix: str | None,
    settings: tuple[str, ...],
) -> None:
    """Write goldens to DIR/<op>/<case>.kdtr, and DIR/manifest.json."""
    parse(pin, op_names)
    ops = [pinned(op, pin) for op in chosen_ops(op_names)]
    own = {"--set": settings or None, "--with": more or None, "--name": name, "--prefix": prefix}
    standard = {"--seed": seed, "--suite": suite_number, "--profile": profile != "full" or None}
    for flag, value in (standard if files else own).items():
        if value is not None and files:
            raise InputError(f"{flag} is for the standard cases, so it cannot go with --from")
        if value is not None:
            raise InputError(f"{flag} is for a case of your own, so it needs --from")
    if files:
        made: list[tuple[Golden, list[str]]] = []
        for case, file in _case_names(files, name).items():
            # With further entries, a file of `parents` is one argument among others.
            is_argument = (more or settings) and file.suffix.lower() in formats.READABLE
            if (not is_argument or holds_a_list(file)) and (parents := read_tree(file, prefix)):
                if more or settings:
                    raise InputError(f"{'--with' if more else '--set'} cannot go with a bare tree")
                made += ((x, []) for x in _on_tree(parents, name or prefix or case, op_names, pin))
            elif len(set(op_names)) != 1:
                raise InputError("--from needs exactly one --op, to say what the inputs are for")
            else:
                golden, notes = golden_from(ops[0], case, [file, *more], prefix, settings)
                if broken := off_pins(golden.op, golden.inputs):
                    raise InputError(f"the inputs of {file} are {broken}")
                made.append((golden, notes))
        # All are made first, since `check` would pass a folder that holds only some of them.
        for goldens, notes in [(_with_companion(golden), notes) for golden, notes in made]:
            _write_own(folder, goldens, notes)
        return
    for op in ops:
        refuse_impossible(op)
    sources = up_to_suite(suite_around(ops, pin, seed or 0), suite_number or NEWEST_SUITE)
    with (
        unfinished(folder, sources),
        prefetched(sources) as ready,
        progress("gen", len(sources)) as advance,
    ):
        paths = write_goldens(folder, _made(ready, profile, advance))
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    say(f"wrote {counted(len(paths), 'case')} ({megabytes:.1f} MB) to {folder}")


def _made(sources: Sequence[Source], profile: str, advance: Callable[[], None]) -> Iterator[Golden]:
    for source in sources:
        if golden := in_profile(source.made(), profile):
            yield golden
        advance()


def _case_names(files: Sequence[Path], name: str | None) -> dict[str, Path]:
    if name is not None and Path(name + SUFFIX).stem != name:
        raise InputError(f"--name {name!r}: a case's name is a file's name, with no folder")
    named: dict[str, Path] = {}
    for file in files:
        case = name or (file.resolve().name if file.is_dir() else file.stem)
        if case.endswith(COMPANION):
            raise InputError(f"a case's name cannot end in {COMPANION}: choose another with --name")
        if case in named:
            raise InputError(
                f"{named[case]} and {file} would both be the case {case}: run gen for each, "
                "with its own --name, or use --with to make one case of both"
            )
        named[case] = file
    return named


def _on_tree(
    parents: list[int], name: str, op_names: Sequence[str], pins: Sequence[str]
) -> Iterator[Golden]:
    if others := [op for op in op_names if op not in MAKERS]:
        raise InputError(f"--op {others[0]} takes no tree; these do: {', '.join(MAKERS)}")
    for op in chosen_ops(tuple(op_names or MAKERS)):
        yield from goldens_on(pinned(op, pins), parents, name.rpartition("/")[2])


def _with_companion(golden: Golden) -> list[Golden]:
    op = golden.op
    if op.name not in COMPANIONS or (inputs := COMPANIONS[op.name](golden)) is None:
        return [golden]
    if broken := off_pins(op, op.typed(inputs)):
        raise InputError(
            f"a wrong port could pass {golden.id} alone, and its companion is {broken}"
        )
    second = op.golden(golden.name + COMPANION, golden.about, inputs)
    return [replace(golden, has_companion=True), second]


def _write_own(folder: Path, goldens: list[Golden], notes: list[str]) -> None:
    golden = goldens[0]
    path = folder / f"{golden.id}{SUFFIX}"
    companion = path.with_stem(golden.name + COMPANION)
    if golden.has_companion:
        notes.append(f"a wrong port could pass {golden.id} alone, so gen also wrote {companion}")
    before = sha256(path) if path.is_file() else None
    write_goldens(folder, goldens)
    listed = read_manifest(folder / MANIFEST)
    if len(goldens) == 1 and listed.pop(companion.relative_to(folder).as_posix(), ""):
        companion.unlink(missing_ok=True)
        write_manifest(folder / MANIFEST, listed)
    if before and before != sha256(path):
        notes.append(f"replaced another case called {golden.id}: to keep both, use --name")
    for note in notes:
        click.echo(printable(f"note: {note}"), err=True)
    say(f"wrote {path}")
