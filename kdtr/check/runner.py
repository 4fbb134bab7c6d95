"""Runs one golden on one target, whichever op it is of."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from kdtr.check import diagnosis
from kdtr.check.conform import judge_reply
from kdtr.check.targets.base import Fault, Target, TargetError
from kdtr.check.targets.saved import SavedOutputs
from kdtr.errors import InputError
from kdtr.fixtures.op import Golden
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade, Verdict

# Indices and numbers, other than line numbers. Errors that differ only in these share a cause.
_PARTICULARS = re.compile(r"\[[^\]]*\]|(?<!\.py:)(?<![\w.])-?\d[\w.]*")


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    grade: Grade
    detail: str = ""
    about: str = ""
    unchecked: tuple[str, ...] = ()  # optional outputs that the target left out
    log: str = ""  # the end of what the target printed, unless its answer was exact
    replay: str = ""  # the command that runs a failed case again
    examples: int = 1  # how many sets of inputs this result stands for
    cause: str = ""  # the same for failures of one kind
    mass_lost: float | None = None
    diagnoses: tuple[str, ...] = ()  # known bugs and variants that give this very answer
    size: int = 0  # bytes of inputs and outputs

    @property
    def id(self) -> str:
        return f"{self.op}/{self.case}"


def run_case(target: Target | SavedOutputs, golden: Golden, *, diagnose: bool = False) -> Result:
    """With `diagnose`, an answer that is not exact is compared with known ones, which is slow."""
    result = Result(golden.op.name, golden.name, Grade.SKIPPED, about=golden.about)
    if lacking := _lacking(target, golden):
        return replace(result, detail=lacking)
    outputs = None
    try:
        if isinstance(target, SavedOutputs):
            reply = target.read(golden)
        else:
            reply = target.call(golden.op.name, golden.inputs)
        verdict, outputs = judge_reply(golden, reply, target.builtin)
        left_out = tuple(field.name for field in golden.op.outputs if field.name not in reply)
        result = replace(result, unchecked=left_out)
    except Fault as fault:
        verdict = Verdict(Grade.WRONG, str(fault))
    except (TargetError, InputError) as error:
        verdict = Verdict(Grade.ERROR, str(error), getattr(error, "cause", ""))
    result = replace(result, grade=verdict.grade, detail=verdict.detail, size=_size(golden))
    if verdict.grade is Grade.EXACT:
        return result
    if diagnose and outputs is not None and verdict.grade is not Grade.ERROR:
        result = replace(result, diagnoses=tuple(diagnosis.diagnose(golden, outputs)))
    cause = verdict.cause or _PARTICULARS.sub("_", verdict.detail.partition("\n")[0])
    return replace(result, cause=cause, mass_lost=verdict.mass_lost, log=target.log())


def _size(golden: Golden) -> int:
    return sum(array.nbytes for array in (*golden.inputs.values(), *golden.outputs.values()))


def missing_op(target: Target | SavedOutputs, op: str) -> str:
    """The reason for skipping an op that the target lacks."""
    return f"the target has no {op}{_unknown(target.ops, known_ops())}"


def _lacking(target: Target | SavedOutputs, golden: Golden) -> str:
    """Why the target cannot take this case, if it cannot."""
    op = golden.op
    if op.name not in target.ops:
        return missing_op(target, op.name)
    names = [
        field.name
        for field in op.inputs
        if field.optional and field.name in golden.inputs and field.name not in target.ops[op.name]
    ]
    unknown = _unknown(target.ops[op.name], [field.name for field in op.inputs])
    return f"the target does not take {', '.join(names)}{unknown}" if names else ""


def _unknown(offered: Iterable[str], known: Container[str]) -> str:
    """Such a name may be a typo, or come from a later kdtr, so it is no error."""
    names = [name for name in offered if name not in known]
    if not names:
        return ""
    hint = ": separate names with spaces" * any(re.search(r"\w[,;|]", name) for name in names)
    return f"; its hello names {', '.join(map(repr, names))}, which this kdtr does not know{hint}"
