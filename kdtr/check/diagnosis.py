"""Names the known mistakes and harmless variations that give the same answer as a target."""

from collections.abc import Iterator
from time import monotonic

import ml_dtypes
import numpy as np

from kdtr.check.mutation import answer
from kdtr.fixtures.compare import Array, Marks, differing_bytes
from kdtr.fixtures.op import Arrays, Field, Golden
from kdtr.fixtures.verdict import Grade
from kdtr.spec.values import is_real

# Every mutant answers the case, so past this many elements of inputs and outputs none is tried.
MOST_ELEMENTS = 2**22
MOST_REQUESTS = 2**12  # mutants loop over them in Python, however small each is
MOST_SECONDS = 10  # on one case, after which no further mutant is started
# How near two ports with the same mistake are taken to be, as a share of a value's size.
NEAR = 2.0**-14
NEAR_IN_STEPS = 4  # of a 16-bit type


def diagnose(golden: Golden, outputs: Arrays) -> list[str]:
    """Every explanation of the conformed `outputs`, the most specific first.

    A mutant explains them if it gives the same answer, apart from padding and left-out outputs.
    Several may do so on one small case, so trust those that hold across many.
    """
    if sum(array.size for array in (golden.inputs | golden.outputs).values()) > MOST_ELEMENTS:
        return []
    if _requests(golden) > MOST_REQUESTS:
        return []
    deadline = monotonic() + MOST_SECONDS
    grade = golden.op.judge(golden, outputs, False).grade
    if grade in (Grade.EXACT, Grade.ERROR):
        return []
    with np.errstate(all="ignore"):
        found = list(_matches(golden, outputs, grade, deadline))
        if not found and grade is Grade.WRONG:
            # A port with a tie rule of its own makes the known mistakes on a tree of its own.
            own = golden.op.rebase(golden, outputs)
            if _differing(golden, own.outputs, golden.outputs).any():
                found = list(_matches(own, outputs, grade, deadline))
    return list(dict.fromkeys(words for _, words in sorted(found, key=lambda match: match[0])))


def _requests(golden: Golden) -> int:
    batched = (field.name for field in golden.op.inputs if field.axes.split()[:1] == ["B"])
    return max((len(golden.inputs[name]) for name in batched if name in golden.inputs), default=1)


def _matches(
    golden: Golden, outputs: Arrays, grade: Grade, deadline: float
) -> Iterator[tuple[tuple[bool, int, int], str]]:
    """Each matching mutant's words, after a key that puts the most specific first.

    That is one with the very same bits, then the mildest grade, and then the one that supposes
    the fewest faults in outputs that the target left out.
    """
    faulty = np.flatnonzero(_differing(golden, outputs, golden.outputs))
    if not faulty.size:
        return
    # One request rules most mutants out, for a fraction of the cost.
    probe, probed = _one_request(golden, outputs, int(faulty[0]))
    is_batch = len(next(iter(outputs.values()))) > 1
    for mutant in golden.op.mutants():
        if monotonic() > deadline:
            return
        if mutant.grade.rank < grade.rank:  # so that a failure is never called harmless
            continue
        screened = is_batch and not mutant.whole_batch
        if screened and _differing(probe, probed, answer(mutant, probe), near=True).any():
            continue
        whole = answer(mutant, golden)
        theirs = {name: whole[name] for name in outputs}
        if _differing(golden, outputs, theirs, near=True).any():
            continue
        roughly = bool(_differing(golden, outputs, theirs).any())
        # Being near a mutant says nothing where the mutant is as near to the golden.
        if _differing(golden, theirs, golden.outputs, near=roughly).any():
            left_out = ({name: whole[name]} for name in whole.keys() - outputs.keys())
            unseen = sum(bool(_differing(golden, each, golden.outputs).any()) for each in left_out)
            yield (roughly, mutant.grade.rank, unseen), mutant.diagnosis


def _one_request(golden: Golden, outputs: Arrays, b: int) -> tuple[Golden, Arrays]:
    fields = *golden.op.inputs, *golden.op.outputs
    batched = {field.name for field in fields if field.axes.split()[:1] == ["B"]}

    def cut(arrays: Arrays) -> Arrays:
        return {name: a[b : b + 1] if name in batched else a for name, a in arrays.items()}

    parts = {name: cut(getattr(golden, name)) for name in ("inputs", "outputs", "tolerances")}
    return Golden(golden.op, golden.name, golden.about, **parts), cut(outputs)


def _differing(golden: Golden, got: Arrays, other: Arrays, near: bool = False) -> Marks:
    """Marks the requests in which `got` is not `other`. Here NaN is the same as NaN."""
    lengths = golden.inputs | golden.outputs | other
    requests = np.zeros(len(next(iter(other.values()))), np.bool_)
    for field in golden.op.outputs:
        if field.name in got and field.name in other:
            marks = _unlike(golden, field, got[field.name], other[field.name], near)
            if field.length in lengths:
                marks[np.arange(marks.shape[1]) >= lengths[field.length][:, None]] = False
            requests |= marks.any(axis=tuple(range(1, marks.ndim)))
    return requests


def _unlike(golden: Golden, field: Field, got: Array, other: Array, near: bool) -> Marks:
    if field.opaque:
        return differing_bytes(got, other)
    if not is_real(other):
        return np.asarray(got != other)
    got, other = got.astype(np.float64, copy=False), other.astype(np.float64, copy=False)
    same = (got == other) | (np.isnan(got) & np.isnan(other))
    if field.approximate:
        same |= np.abs(got - other) <= _tolerance(golden, field, other, near)
    elif near:
        same |= np.abs(got - other) <= NEAR * np.fmin(np.abs(got), np.abs(other))
    else:
        same &= (np.signbit(got) == np.signbit(other)) | (got != 0)
    return np.asarray(~same)


def _tolerance(golden: Golden, field: Field, other: Array, near: bool) -> Array:
    """The golden's tolerance fits its own values, so it grows where a mutant's are far off."""
    tolerance, want = golden.tolerances[field.name], golden.outputs[field.name]
    if not near:
        return tolerance
    step = float(ml_dtypes.finfo(want.dtype).eps)  # type: ignore[no-untyped-call, unused-ignore]
    size = np.where(np.isfinite(other), np.abs(other), 0).max(axis=-1, keepdims=True, initial=0)
    rounding = max(NEAR, NEAR_IN_STEPS * step) * size
    wider: Array = tolerance + np.fmin(rounding, np.abs(other - want.astype(np.float64)) / 4)
    return wider
