"""The choices that `check`, `stress` and `pytest_cases` share, and that a replay repeats."""

import glob
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import product
from pathlib import Path

from kdtr.check.runner import Result, hint
from kdtr.check.targets.base import Target
from kdtr.check.targets.process import BUILTIN, ProcessTarget, python_target
from kdtr.check.targets.saved import SavedOutputs
from kdtr.errors import InputError
from kdtr.fixtures.op import Arrays, Op
from kdtr.fixtures.pins import off_pins, parse
from kdtr.fixtures.profiles import PROFILES
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade, TreeRule
from kdtr.spec import Call, OpSpec

PASS_LINES = ("exact", "optimal", "valid")  # best first
RULES = tuple(rule.value for rule in TreeRule)


@dataclass(frozen=True)
class Settings:
    """Each field is a keyword of `pytest_cases`, and has a flag."""

    impl: str | None = None
    command: str | None = None
    outputs: str | None = None
    require: str | None = None
    timeout: float = 60.0
    rule: str = TreeRule.DDTREE.value
    max_mass_lost: float | None = None
    profile: str = "full"
    limit: tuple[str, ...] = ()  # each is NAME=MAX
    pin: tuple[str, ...] = ()  # each is NAME=VALUE[,VALUE...]
    strict: bool = False

    def __post_init__(self) -> None:
        names = "impl", "command", "outputs"
        targets = [_flag(name) for name in names if getattr(self, name) is not None]
        if len(targets) > 1:
            raise InputError(f"{' and '.join(targets)} each name a target: give only one")
        if not self.target.strip():
            raise InputError(f"{targets[0]} is empty")
        refuse_unknown("profile", [self.profile], PROFILES)
        _ = self._bounds
        for (name, values), (limited, most) in product(parse(self.pin), self._bounds):
            if name == limited and any(type(x) is int and x > most for x in values):
                raise InputError(f"--pin gives {name} a value above --limit {name}={most}")
        refuse_unknown("require", [self.pass_line], PASS_LINES)
        refuse_unknown("rule", [self.rule], RULES)
        if self.max_mass_lost is not None and not 0 <= self.max_mass_lost <= 1:
            raise InputError(
                f"--max-mass-lost takes a share from 0 to 1, such as 0.05, not {self.max_mass_lost}"
            )

    @property
    def target(self) -> str:
        return next(x for x in (self.impl, self.command, self.outputs, BUILTIN) if x is not None)

    def open_target(self) -> AbstractContextManager[Target]:
        if self.outputs:
            return nullcontext(SavedOutputs(Path(self.outputs)))
        if self.command:
            return ProcessTarget(["/bin/sh", "-c", self.command], self.timeout)
        return python_target(self.target, self.timeout)

    @property
    def pass_line(self) -> str:
        """The worst grade that passes."""
        is_builtin = self.target == BUILTIN and not (self.command or self.outputs)
        return self.require or ("exact" if is_builtin else "optimal")

    def fails(self, result: Result) -> bool:
        """Whether it ran and is below the pass line, expectedly or not."""
        required = Grade(self.pass_line)
        if self.max_mass_lost is not None and result.mass_lost is not None:
            if result.mass_lost > self.max_mass_lost:
                return True
            # A limit on what `valid` trees lose would mean nothing if none of them could pass.
            required = Grade(self.require or Grade.VALID)
        line = max(required.rank, known_ops()[result.op].pass_line.rank)
        return result.grade is not Grade.SKIPPED and result.grade.rank > line

    def passes(self, result: Result) -> bool:
        return result.grade is not Grade.SKIPPED and not self.fails(result)

    @cached_property
    def _bounds(self) -> list[tuple[str, int]]:
        bounds = []
        for text in self.limit:
            if not (parts := re.fullmatch(r"(\w+)=([0-9]{1,99})", text)):
                raise InputError(f"--limit takes NAME=MAX, such as N=128, not {text!r}")
            known = {name for op in known_ops().values() for name in _sized(op.spec)}
            if (name := parts[1]) not in known:
                raise InputError(
                    f"--limit: no op has an axis or scalar {name} ({hint(name, known)})"
                )
            bounds.append((name, int(parts[2])))
        return bounds

    def excess(self, op: Op, inputs: Arrays) -> str:
        """Which of the port's limits and pins these inputs break, if any."""
        sizes = Call(op.spec, inputs).sizes if self.limit else {}
        for name, most in self._bounds:
            if (name in sizes or name in op.spec.derived) and sizes[name] > most:
                return f"above --limit {name}={most}"
        return off_pins(op, inputs)

    def replay(self, result: Result, folder: Path | None, seed: int | None = None) -> str:
        """The shell command that runs this case again, from the same working folder."""
        words = ["check"] if folder is None else ["check", as_argument(folder)]
        for pattern in *result.after, glob.escape(result.id):
            words += ["--case", pattern]
        return command_line(*words, *self._flags(), *(["--seed", str(seed)] if seed else []))

    def _flags(self) -> Iterator[str]:
        for each in fields(self):
            if (value := getattr(self, each.name)) is True:
                yield _flag(each.name)
            elif value != each.default:
                for one in value if isinstance(value, tuple) else [value]:
                    yield from (_flag(each.name), str(one))


def _flag(field: str) -> str:
    return "--exec" if field == "command" else f"--{field.replace('_', '-')}"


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
