"""Makes one call of a target on one golden, whichever op it is of, and grades the answer."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kdtr.check.conform import judge_reply
from kdtr.check.names import unknown_names
from kdtr.check.targets.base import Fault, Target, TargetError, Unsupported
from kdtr.check.targets.saved import SavedOutputs
from kdtr.errors import InputError
from kdtr.fixtures.compare import deduplicated
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade, Verdict

# Two causes of a skip.
MISSING_OP = "the target lacks the op"
DECLINED = "the target declines the case"

# Indices and numbers, other than line numbers. Errors that differ only in these share a cause.
_PARTICULARS = re.compile(r"\[[^\]]*\]|(?<!\.py:)(?<![\w.])-?\d[\w.]*")

Reply = Mapping[str, object]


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
    diagnoses: tuple[str, ...] = ()  # the known bug or variant that gives this very answer, if any
    size: int = 0  # bytes of inputs and outputs
    unknown: tuple[str, ...] = ()  # names that the target uses and kdtr doesn't know
    untried: tuple[str, ...] = ()  # calls of the kernel profile that were not made, and why
    needs: str = ""  # what the failure shows only with: unusual input, a layout, an earlier call
    unusual: bool = False  # whether that is something that the realistic profile leaves out
    also: str = ""  # a second finding, apart from the first
    after: tuple[str, ...] = ()  # globs of the cases that must run first for it to fail
    borderline: bool = False  # whether other random draws might have passed
    show: str = ""  # the command that draws a failed case beside its saved answer
    lacks: tuple[str, ...] = ()  # the case's options that the target does not take
    remarks: tuple[str, ...] = ()  # on those
    trivial: bool = False  # whether it shows next to nothing, as a budget of 0 does

    @property
    def id(self) -> str:
        return f"{self.op}/{self.case}"


@dataclass(frozen=True)
class Attempt:
    """A result, with the call that led to it."""

    golden: Golden
    result: Result
    reply: Reply | None = None  # as it came
    outputs: Arrays | None = None  # as the judge saw them
    unspoiled: "Attempt | None" = None  # its requests without NaN, to diagnose in its place
    diagnosable: bool = True  # no known bug explains an answer that a layout or stale state made

    def noting(self, **changes: object) -> "Attempt":
        return replace(self, result=replace(self.result, **changes))  # type: ignore[arg-type]


def worse(one: Result, other: Result) -> Result:
    """Of two results of one case, with all that either left unchecked. A tie goes to `one`."""
    gaps: dict[str, Any] = {
        name: tuple(dict.fromkeys(getattr(one, name) + getattr(other, name)))
        for name in ("unchecked", "unknown", "untried")
    }
    return replace(max(one, other, key=severity), **gaps)


def severity(result: Result) -> tuple[int, float]:
    """A skip is lowest, so that it hides no judgement."""
    return -1 if result.grade is Grade.SKIPPED else result.grade.rank, result.mass_lost or 0


def run_case(target: Target | SavedOutputs, golden: Golden) -> Result:
    return attempt(target, golden).result


def attempt(
    target: Target | SavedOutputs,
    golden: Golden,
    call: Callable[[], Reply] | None = None,
    judge: Callable[[Golden, Reply, bool], tuple[Verdict, Arrays | None]] = judge_reply,
) -> Attempt:
    """`call` replaces the plain call of the target."""
    result = Result(golden.op.name, golden.name, Grade.SKIPPED, about=golden.about)
    if golden.op.name not in target.ops:
        return Attempt(golden, missing_op(target, result))
    if lacking := _lacking(target, golden, result):
        return Attempt(golden, lacking)
    reply = outputs = None
    try:
        if call:
            reply = call()
        elif isinstance(target, SavedOutputs):
            reply = target.read(golden)
        else:
            reply = target.call(golden.op.name, golden.inputs)
        reply = deduplicated(golden, reply)
        result = replace(result, unknown=unknown_names("output", reply, golden.outputs))
        verdict, outputs = judge(golden, reply, target.builtin)
        result = replace(result, unchecked=tuple(n for n in golden.outputs if n not in reply))
    except Unsupported as refusal:
        return Attempt(golden, replace(result, detail=f"unsupported: {refusal}", cause=DECLINED))
    except Fault as fault:
        verdict = Verdict(Grade.WRONG, str(fault))
    except (TargetError, InputError) as error:
        verdict = Verdict(Grade.ERROR, str(error), getattr(error, "cause", ""))
    result = replace(result, grade=verdict.grade, detail=verdict.detail, size=size_of(golden))
    if verdict.grade is not Grade.EXACT:
        cause = verdict.cause or without_numbers(verdict.detail)
        result = replace(result, cause=cause, mass_lost=verdict.mass_lost, log=target.log())
        result = replace(result, borderline=verdict.borderline)
    return Attempt(golden, result, reply, outputs)


def without_numbers(detail: str) -> str:
    return _PARTICULARS.sub("_", detail.partition("\n")[0])


def size_of(golden: Golden) -> int:
    return sum(array.nbytes for array in (*golden.inputs.values(), *golden.outputs.values()))


def missing_op(target: Target | SavedOutputs, skip: Result) -> Result:
    """`skip`, with the reason that the target lacks its op."""
    detail = "; ".join([f"the target has no {skip.op}", *_unknown(target.ops, known_ops())])
    return replace(skip, detail=detail, cause=MISSING_OP)


def not_taken(options: Iterable[str], remarks: Iterable[str]) -> str:
    return "; ".join([f"the target does not take {', '.join(options)}", *remarks])


def _lacking(target: Target | SavedOutputs, golden: Golden, skip: Result) -> Result | None:
    """`skip`, with the options of this case that the target does not take, if there are any."""
    op, taken = golden.op, target.ops[golden.op.name]
    lacks = tuple(
        f.name for f in op.inputs if f.optional and f.name in golden.inputs and f.name not in taken
    )
    if not lacks:
        return None
    advice = (field.advice for field in op.inputs if field.advice and lacks == (field.name,))
    remarks = *_unknown(taken, [field.name for field in op.inputs]), *advice
    return replace(skip, detail=not_taken(lacks, remarks), lacks=lacks, remarks=remarks)


def _unknown(offered: Iterable[str], known: Container[str]) -> list[str]:
    """Such a name may be a typo, or come from a later kdtr, so it is no error."""
    names = [name for name in offered if name not in known]
    if not names:
        return []
    hint = ": separate names with spaces" * any(re.search(r"\w[,;|]", name) for name in names)
    return [f"it names {', '.join(map(repr, names))}, which this kdtr does not know{hint}"]
