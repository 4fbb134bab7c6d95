"""The choices that `check`, `stress` and `pytest_cases` share, and that a replay repeats."""

import glob
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from kdtr.check.report import PASS_LINES
from kdtr.check.targets.route import DEFAULT_TIMEOUT, Route
from kdtr.errors import InputError
from kdtr.fixtures.verdict import TreeRule

RULES = tuple(rule.value for rule in TreeRule)


@dataclass(frozen=True)
class Settings:
    """Each field after `route` is a flag of that name, and a keyword of `pytest_cases`."""

    route: Route
    require: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    rule: str = TreeRule.DDTREE.value
    max_mass_lost: float | None = None

    def __post_init__(self) -> None:
        refuse_unknown("require", [self.require] if self.require else [], PASS_LINES)
        refuse_unknown("rule", [self.rule], RULES)
        if self.max_mass_lost is not None and not 0 <= self.max_mass_lost <= 1:
            raise InputError(
                f"the most mass lost is a share from 0 to 1, such as 0.05, not {self.max_mass_lost}"
            )

    @property
    def pass_line(self) -> str:
        # A limit on what `valid` trees lose would mean nothing if none of them could pass.
        return self.require or (self.route.pass_line if self.max_mass_lost is None else "valid")

    def replay(self, case_ids: Sequence[str], folder: Path | None, seed: int | None = None) -> str:
        """The shell command that runs these cases again, from the same working folder."""
        words = ["check"] if folder is None else ["check", as_argument(folder)]
        words += [word for each in case_ids for word in ("--case", glob.escape(each))]
        words += [self.route.flag, self.route.value, *(["--seed", str(seed)] if seed else [])]
        return command_line(*words, *self._flags())

    def _flags(self) -> Iterator[str]:
        for each in fields(self)[1:]:
            flag, value = f"--{each.name.replace('_', '-')}", getattr(self, each.name)
            if value != each.default:
                yield from (flag, str(value))


def refuse_unknown(name: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [each for each in given if each not in known]:
        raise InputError(f"{name} has {unknown[0]!r}, but takes {', '.join(known)}")


def as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def command_line(*words: str) -> str:
    """Starts this same kdtr again."""
    if Path(sys.argv[0]).name != "kdtr":
        return shlex.join([sys.executable, "-m", "kdtr", *words])
    return shlex.join(["kdtr" if shutil.which("kdtr") == sys.argv[0] else sys.argv[0], *words])
