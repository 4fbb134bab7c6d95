"""Names the known mistakes and harmless variations that give the same answer as a target."""

from collections.abc import Iterator
from time import monotonic

import ml_dtypes
import numpy as np

from kdtr.check.mutation import answer
from kdtr.fixtures.compare import Array, Marks, differing_bytes, only_in, real_slots
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.verdict import Grade
from kdtr.spec import Field, Role
from kdtr.spec.values import is_real

# Every mutant answers the case, so past this many elements of inputs and outputs none is tried.
MOST_ELEMENTS = 2**22
MOST_REQUESTS = 2**12  # mutants loop over them in Python, however small each is
MOST_SECONDS = 10  # on one case, after which no further mutant is started
# Two ports with the same mistake round differently, so they may differ by this relative error,
NEAR = 2.0**-14
NEAR_IN_ULPS = 4  # or by this many units in the last place of a 16-bit type


def diagnose(golden: Golden, outputs: Arrays) -> list[str]:
    """Every explanation of the conformed `outputs`, the most specific first.

    A mutant explains them if it gives the same answer, apart from padding and left-out outputs.
    Several may do so on one small case, so trust those that hold across many.
    """
    if sum(array.size for array in (golden.inputs | golden.outputs).values()) > MOST_ELEMENTS:
        return []
    if golden.batch_size > MOST_REQUESTS:
        return []
    deadline = monotonic() + MOST_SECONDS
    grade = golden.op.judge(golden, outputs, False).grade
    if grade in (Grade.EXACT, Grade.ERROR):
        return []
    with np.errstate(all="ignore"):
        found = list(_matches(golden, outputs, grade, deadline))
        if not found and grade is Grade.WRONG:
            # A port may break ties its own way, so try the mutants again on its own choices.
            own = golden.op.rebase(golden, outputs)
            if _differing(golden, own.outputs, golden.outputs).any():
                found = list(_matches(own, outputs, grade, deadline))
    return list(dict.fromkeys(words for _, words in sorted(found, key=lambda match: match[0])))


def _matches(
    golden: Golden, outputs: Arrays, grade: Grade, deadline: float
) -> Iterator[tuple[tuple[bool, int, int], str]]:
    """Each matching mutant's diagnosis, after a sort key that puts the most specific first.

    A bit-exact match comes first, then the mildest grade, and then the mutant with the fewest
    faults in outputs that the target left out.
    """
    faulty = np.flatnonzero(_differing(golden, outputs, golden.outputs))
    if not faulty.size:
        return
    # One request rules most mutants out, for a fraction of the cost.
    probe = _one_request(golden, outputs, int(faulty[0]))
    for mutant in golden.op.mutants():
        if monotonic() > deadline:
            return
        if mutant.grade.rank < grade.rank:  # so that a failure is never called harmless
            continue
        if probe and not mutant.whole_batch:
            request, answered = probe
            if _differing(request, answered, answer(mutant, request), near=True).any():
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


def _one_request(golden: Golden, outputs: Arrays, b: int) -> tuple[Golden, Arrays] | None:
    """The golden and `outputs` of request `b` alone, unless the batch cannot be split."""
    spec = golden.op.spec
    axes = {field.name: spec.batch_axis(field) for field in (*spec.inputs, *spec.outputs)}
    is_shared = any(axes[name] is None for name in golden.outputs) or spec.batch in golden.inputs
    if is_shared or golden.batch_size == 1:
        return None

    def cut(arrays: Arrays) -> Arrays:
        return {n: a if axes[n] is None else a.take([b], axes[n]) for n, a in arrays.items()}

    parts = cut(golden.inputs), cut(golden.outputs), cut(golden.tolerances)
    return Golden(golden.op, golden.name, golden.about, *parts), cut(outputs)


def _differing(golden: Golden, got: Arrays, other: Arrays, near: bool = False) -> Marks:
    """Marks the requests in which `got` is not `other`, and all if an output that they share is."""
    lengths = golden.inputs | golden.outputs | other
    requests = np.zeros(1, np.bool_)
    for field in golden.op.outputs:
        if field.name in got and field.name in other:
            marks = _unlike(golden, field, got[field.name], other[field.name], near)
            marks = golden.op.spec.by_request(field, marks)
            marks = only_in(real_slots(golden, field, lengths), marks)
            requests = requests | marks.any(axis=tuple(range(1, marks.ndim)))
    return requests


def _unlike(golden: Golden, field: Field, got: Array, other: Array, near: bool) -> Marks:
    if field.role is Role.BYTES:
        return differing_bytes(got, other)
    if not is_real(other):
        return np.asarray(got != other)
    got, other = got.astype(np.float64, copy=False), other.astype(np.float64, copy=False)
    same = (got == other) | (np.isnan(got) & np.isnan(other))
    if field.role is Role.APPROXIMATE:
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
    rounding = max(NEAR, NEAR_IN_ULPS * step) * size
    wider: Array = tolerance + np.fmin(rounding, np.abs(other - want.astype(np.float64)) / 4)
    return wider
