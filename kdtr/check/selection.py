"""Which cases run, and which of them are expected to fail."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kdtr.errors import InputError
from kdtr.fixtures.bundles import COMPANION, SUFFIX, Source, find_bundles, standard_suite
from kdtr.fixtures.folders import MANIFEST, read_manifest
from kdtr.fixtures.op import NEWEST_SUITE
from kdtr.fixtures.pinned_cases import suite_around
from kdtr.fixtures.pins import parse
from kdtr.fixtures.registry import known_ops
from kdtr.spec.values import integer

_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class Selection:
    sources: Sequence[Source]
    folder: Path | None  # where they are stored, if they are
    seed: int | None
    expected_failures: Sequence[str]  # ids and globs
    unmatched: Sequence[str]  # those of them that match no case, selected or not
    whole: Sequence[Source]  # selected or not

    def known_ids(self) -> set[str]:
        """With those of the standard suite, and of a golden folder of which `folder` is a part."""
        ids = {source.id for source in (*self.whole, *standard_suite(known_ops().values()))}
        for above in self.folder.resolve().parents[:2] if self.folder else ():
            with suppress(InputError):  # a manifest further up need not be kdtr's
                ids |= {name.removesuffix(SUFFIX) for name in read_manifest(above / MANIFEST)}
        return ids


def select(
    folder: Path | None,
    seed: int | None,
    op_names: Collection[str],
    globs: Sequence[str],
    up_to: int | None,
    pins: tuple[str, ...] = (),
    expected_failures: Path | None = None,
) -> Selection:
    """The cases of any of the ops that match any of the globs, and their companions.

    Either may be empty, for all.
    """
    parse(pins, tuple(op_names))
    suite = _whole_suite(folder, seed, pins)
    sources = [source for source in suite if not op_names or source.op.name in op_names]
    if not sources:
        raise InputError(f"{folder or 'the standard suite'} holds no case of {', '.join(op_names)}")
    if up_to is not None:
        sources = up_to_suite(sources, up_to)
    if idle := _unmatched(globs, sources):
        raise InputError(f"no case matches --case {idle[0]}; ids look like {sources[0].id}")
    ids = {each.id for each in sources if not globs or any(matches(each.id, g) for g in globs)}
    sources = [each for each in sources if {each.id, each.id.removesuffix(COMPANION)} & ids]
    for source in sources:
        if source.lost:  # refused even if the target lacks its op, and before any case runs
            source.golden()
    entries = _read_expected_failures(expected_failures) if expected_failures else []
    return Selection(sources, folder, seed, entries, _unmatched(entries, suite), suite)


def _whole_suite(folder: Path | None, seed: int | None, pins: tuple[str, ...]) -> list[Source]:
    if folder is None:
        return suite_around(known_ops().values(), pins, seed or 0)
    if seed is not None:
        raise InputError("--seed chooses the standard suite's inputs, so it cannot go with DIR")
    if folder.suffix == ".py" and not folder.is_dir():
        raise InputError(f"DIR is for goldens; to judge that port, pass --impl {folder}")
    return find_bundles(folder)


def matches(case_id: str, pattern: str) -> bool:
    """Whether `pattern` is the case's id or name, or a glob for either."""
    names = case_id, case_id.partition("/")[2]
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _unmatched(patterns: Sequence[str], sources: Sequence[Source]) -> list[str]:
    return [each for each in patterns if not any(matches(source.id, each) for source in sources)]


def up_to_suite(sources: Sequence[Source], suite: int) -> list[Source]:
    integer("the suite", suite, 1, NEWEST_SUITE)
    if kept := [source for source in sources if source.suite <= suite]:
        return kept
    raise InputError(f"every case of {sources[0].op.name} is later than suite {suite}")


def _read_expected_failures(path: Path) -> list[str]:
    """One id or glob a line. A comment starts with a # that starts the line or follows a space."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    entries = (_COMMENT.sub("", line).strip() for line in lines)
    return list(dict.fromkeys(filter(None, entries)))
