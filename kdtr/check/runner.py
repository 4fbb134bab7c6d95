"""Runs one golden on one target, knowing neither which op nor which target it has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kdtr.check.targets.base import Fault, Target, TargetError
from kdtr.errors import InputError
from kdtr.fixtures.coerce import cast, describe_misfit, to_numpy
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.verdict import Grade, Verdict

__all__ = ["Result", "run_case"]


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

    @property
    def id(self) -> str:
        return f"{self.op}/{self.case}"


def run_case(target: Target, golden: Golden) -> Result:
    result = Result(golden.op.name, golden.name, Grade.SKIPPED, about=golden.about)
    if lacking := _lacking(target, golden):
        return replace(result, detail=lacking)
    try:
        reply = target.call(golden.op.name, golden.inputs)
        verdict = _judge(golden, reply, target.builtin)
        left_out = tuple(field.name for field in golden.op.outputs if field.name not in reply)
        result = replace(result, unchecked=left_out)
    except Fault as fault:
        verdict = Verdict(Grade.WRONG, str(fault))
    except (TargetError, InputError) as error:
        verdict = Verdict(Grade.ERROR, str(error))
    log = "" if verdict.grade is Grade.EXACT else target.log()
    return replace(result, grade=verdict.grade, detail=verdict.detail, log=log)


def _lacking(target: Target, golden: Golden) -> str:
    """Why the target cannot take this case, if it cannot."""
    op = golden.op
    if op.name not in target.ops:
        return f"the target has no {op.name}"
    names = [
        field.name
        for field in op.inputs
        if field.optional and field.name in golden.inputs and field.name not in target.ops[op.name]
    ]
    return f"the target does not take {', '.join(names)}" if names else ""


def _judge(golden: Golden, reply: Mapping[str, object], builtin: bool) -> Verdict:
    """The built-in kernels must give every output, padding included."""
    missing = [
        field.name
        for field in golden.op.outputs
        if field.name not in reply and (builtin or not field.optional)
    ]
    if missing:
        raise TargetError(f"did not return {', '.join(missing)}")
    outputs, misfit = _conform(golden, reply)
    verdict = golden.op.judge(golden, outputs, builtin)
    if misfit and verdict.grade is not Grade.EXACT:
        raise TargetError(misfit)
    return verdict


def _conform(golden: Golden, reply: Mapping[str, object]) -> tuple[Arrays, str]:
    """The outputs in the op's types, and a description of the first value that did not fit.

    Such a value is harmless in padding, and only the judge knows where that is. So it is replaced
    by one that is surely wrong, which the judge passes only in a slot that it does not look at.
    """
    layout = golden.op.output_layout(golden.inputs)
    outputs, misfit = {}, ""
    for field in golden.op.outputs:
        if field.name not in reply:
            continue
        array = to_numpy(field.name, reply[field.name])
        shape, dtype = layout[field.name]
        if array.shape != shape:
            found = list(array.shape)
            raise TargetError(f"{field.name} has shape {found}, but should be {list(shape)}")
        if field.approximate:
            # A tolerance judges the value as it came, so it need not fit the op's type.
            outputs[field.name], _ = cast(replace(field, dtype=np.float64), array)
            continue
        field = field.settled(golden.inputs)
        outputs[field.name], misfits = cast(field, array)
        if misfits.any():
            misfit = misfit or describe_misfit(field, array, misfits)
            wrong = ~golden.outputs[field.name] if dtype.kind in "iub" else np.nan
            outputs[field.name] = np.where(misfits, wrong, outputs[field.name]).astype(dtype)
    return outputs, misfit
