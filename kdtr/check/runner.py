"""Makes one call of a target on one golden, whichever op it is of, and grades the answer."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import StrEnum, auto
from typing import Any

from kdtr.check.conform import judge_reply
from kdtr.check.targets.base import Fault, Reply, Target, TargetError, Unsupported
from kdtr.errors import InputError
from kdtr.fixtures.compare import deduplicated
from kdtr.fixtures.op import Arrays, Golden, Op
from kdtr.fixtures.pins import lacking, off_pins
from kdtr.fixtures.verdict import Grade, Verdict

# The causes of a skip that bear on the verdict of a run.
MISSING_OP = "the port lacks the op"
DECLINED = "the port declines the case"
NO_VERDICT = "the port cannot be judged"  # so the run cannot pass

# Indices and numbers, other than line numbers. Errors that differ only in these share a cause.
_PARTICULARS = re.compile(r"\[[^\]]*\]|(?<!\.py:)(?<![\w.])-?\d[\w.]*")


class Need(StrEnum):
    """What a failure shows only with."""

    UNUSUAL_INPUT = auto()
    JUNK_IN_UNUSED_SLOTS = auto()
    PERHAPS_UNUSUAL_INPUT = auto()  # saved outputs cannot be asked again
    KERNEL_CHECK = auto()
    SAME_SHAPES_BEFORE = auto()
    CASE_BEFORE = auto()
    CALLS_BEFORE = auto()


EARLIER_CALL = Need.SAME_SHAPES_BEFORE, Need.CASE_BEFORE, Need.CALLS_BEFORE


@dataclass(frozen=True)
class Location:
    """What the failures of one op show of their fault, whether or not a mutant has it."""

    only_when: tuple[str, ...] = ()
    counts: str = ""  # the evidence for those conditions
    where: str = ""
    how: str = ""  # what the wrong values have in common
    copied: str = ""  # the row that was copied in place of the right one
    plain: str = ""  # the shrunk case and its answer
    saved: str = ""  # the command that checks that case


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
    need: Need | None = None
    needed: tuple[str, ...] = ()  # which kinds of unusual input, or which kernel check
    also: str = ""  # a second finding, apart from the first
    after: tuple[str, ...] = ()  # globs of the cases that must run first for it to fail
    borderline: bool = False  # whether other random draws might have passed
    show: str = ""  # the command that draws a failed case beside its saved answer
    lacks: tuple[str, ...] = ()  # the case's options that the target does not take
    trivial: bool = False  # whether it shows next to nothing, as a budget of 0 does
    rules: tuple[str, ...] = ()  # each other `--rule` under which a failure would pass
    pins: tuple[str, ...] = ()  # those of its op, as `--pin` takes them
    dropped: tuple[str, ...] = ()  # the options that a pinned case was made without
    traits: tuple[str, ...] = ()  # the pins that its inputs would meet, with one value each
    location: Location | None = None

    @property
    def id(self) -> str:
        return f"{self.op}/{self.case}"

    @property
    def symptom(self) -> object:
        """The same for failures that look alike."""
        return self.grade, self.cause, self.need, self.needed

    @property
    def unusual(self) -> bool:
        """Whether the realistic profile avoids the failure."""
        return self.need is not None and self.need not in EARLIER_CALL


@dataclass(frozen=True)
class Attempt:
    """A result, with the call that led to it."""

    golden: Golden
    result: Result
    reply: Reply | None = None  # as it came
    outputs: Arrays | None = None  # as the judge saw them
    without_nan: "Attempt | None" = None  # its requests without NaN, to diagnose in its place

    def noting(self, **changes: Any) -> "Attempt":
        return replace(self, result=replace(self.result, **changes))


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


def attempt(target: Target, golden: Golden, call: Callable[[], Reply] | None = None) -> Attempt:
    """`call` replaces the plain call of the target."""
    op, absent = golden.op, lacking(golden.op, target.ops[golden.op.name])
    result = Result(op.name, golden.name, Grade.SKIPPED, about=golden.about)
    given = op.spec.options_in(golden.inputs)
    if lacks := tuple(name for name in given if name in absent):
        return Attempt(golden, replace(result, detail=not_taken(op, lacks), lacks=lacks))
    if broken := off_pins(op, golden.inputs):
        return Attempt(golden, replace(result, detail=f"{broken}: give `kdtr gen` the pins too"))
    reply = outputs = None
    try:
        reply = deduplicated(golden, call() if call else target.call(golden))
        result = replace(result, unknown=unknown_names("output", reply, golden.outputs))
        verdict, outputs = judge_reply(golden, reply, target.builtin)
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
        result = replace(result, cause=cause, mass_lost=verdict.mass_lost, log=target.log)
        result = replace(result, borderline=verdict.borderline)
    return Attempt(golden, result, reply, outputs)


def without_numbers(detail: str) -> str:
    return _PARTICULARS.sub("_", detail.partition("\n")[0])


def size_of(golden: Golden) -> int:
    return sum(array.nbytes for array in (*golden.inputs.values(), *golden.outputs.values()))


def missing_op(op: str, case: str, examples: int = 1) -> Result:
    detail = f"the port has no {op}"
    return Result(op, case, Grade.SKIPPED, detail, examples=examples, cause=MISSING_OP)


def not_taken(op: Op, *lacks: tuple[str, ...]) -> str:
    """Why cases were skipped, given the options of each that the target does not take."""
    names = dict.fromkeys(name for each in lacks for name in each)
    advice = (text for option, text in op.advice.items() if (option,) in lacks)
    return "; ".join([f"the port does not take {', '.join(names)}", *advice])


def unknown_names(kind: str, given: Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    """Such as `output visiblity (nearest: visibility)`, for a typo or a later kdtr's name."""
    return tuple(f"{kind} {name} ({hint(name, known)})" for name in given if name not in known)


def hint(name: str, known: Collection[str]) -> str:
    if re.search(r"\w[,;|]", name):
        return "separate names with spaces"
    longer = [each for each in known if name in each]  # `temp` is short for `temperature`
    (nearest,) = get_close_matches(name, longer or known, n=1, cutoff=0) or ["none"]
    return f"nearest: {nearest}"
