"""The choices that `check`, `stress` and `pytest_cases` share, and that a replay repeats."""

import glob
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from kdtr.check.names import nearest
from kdtr.check.report import PASS_LINES
from kdtr.check.runner import Result
from kdtr.check.targets.route import DEFAULT_TIMEOUT, Route
from kdtr.errors import InputError
from kdtr.fixtures.op import Arrays, Op
from kdtr.fixtures.profiles import PROFILES
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import TreeRule
from kdtr.spec import Call, OpSpec

RULES = tuple(rule.value for rule in TreeRule)


@dataclass(frozen=True)
class Settings:
    """Each field after `route` is a flag of that name, and a keyword of `pytest_cases`."""

    route: Route
    require: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    rule: str = TreeRule.DDTREE.value
    max_mass_lost: float | None = None
    profile: str = "full"
    limit: tuple[str, ...] = ()  # each is NAME=MAX
    strict: bool = False

    def __post_init__(self) -> None:
        refuse_unknown("profile", [self.profile], PROFILES)
        _ = self._bounds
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

    @cached_property
    def _bounds(self) -> list[tuple[str, int]]:
        bounds = []
        for text in self.limit:
            if not (parts := re.fullmatch(r"(\w+)=([0-9]{1,18})", text)):
                raise InputError(f"a limit is NAME=MAX with a whole number, as in N=128: {text!r}")
            known = {name for op in known_ops().values() for name in _sized(op.spec)}
            if parts[1] not in known:
                close = nearest(parts[1], known)
                raise InputError(f"no op has an axis or a scalar {parts[1]} (nearest: {close})")
            bounds.append((parts[1], int(parts[2])))
        return bounds

    def excess(self, op: Op, inputs: Arrays) -> str:
        """Which of the port's limits these inputs exceed, if any."""
        sizes = Call(op.spec, inputs).sizes if self.limit else {}
        for name, most in self._bounds:
            if (name in sizes or name in op.spec.derived) and sizes[name] > most:
                return f"above --limit {name}={most}"
        return ""

    def replay(self, result: Result, folder: Path | None, seed: int | None = None) -> str:
        """The shell command that runs this case again, from the same working folder."""
        words = ["check"] if folder is None else ["check", as_argument(folder)]
        for pattern in *result.after, glob.escape(result.id):
            words += ["--case", pattern]
        words += [self.route.flag, self.route.value, *(["--seed", str(seed)] if seed else [])]
        return command_line(*words, *self._flags())

    def _flags(self) -> Iterator[str]:
        for each in fields(self)[1:]:
            flag, value = f"--{each.name.replace('_', '-')}", getattr(self, each.name)
            if value is True:
                yield flag
            elif value != each.default:
                for one in value if isinstance(value, tuple) else [value]:
                    yield from (flag, str(one))


def _sized(spec: OpSpec) -> set[str]:
    """The op's axes and integer scalars."""
    scalars = (f.name for f in spec.inputs if not f.axes and "int" in f.type_names[0])
    axes = (axis for field in (*spec.inputs, *spec.outputs) for axis in field.axes.split())
    return {*scalars, *axes, *spec.derived} - {"..."}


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
