"""Whether a mutant gives the same answer as a target, on one case."""

from collections.abc import Callable
from functools import cached_property, partial

import ml_dtypes
import numpy as np

from kdtr.check.mutation import answer
from kdtr.fixtures.compare import Array, Marks, differing_bytes, only_in, unpadded_slots
from kdtr.fixtures.mutant import Mutant
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.profiles import some_requests
from kdtr.fixtures.verdict import Grade, Verdict
from kdtr.spec import Field, Role
from kdtr.spec.values import is_real

# Two ports with the same mistake round differently, so they may differ by this relative error,
NEAR = 2.0**-14
NEAR_IN_ULPS = 4  # or by this many units in the last place of a 16-bit type


class Answer:
    """A target's conformed outputs on one golden, and their grade."""

    def __init__(self, golden: Golden, outputs: Arrays, grade: Grade) -> None:
        self.golden, self.outputs, self.grade = golden, outputs, grade
        self.size = sum(array.size for array in (golden.inputs | golden.outputs).values())
        self._matches: dict[str, bool] = {}

    def matches(self, mutant: Mutant) -> bool:
        """Whether the mutant gives this answer, apart from padding and left-out outputs."""
        if mutant.name not in self._matches:
            self._matches[mutant.name] = self._is_like(mutant)
        return self._matches[mutant.name]

    def _is_like(self, mutant: Mutant) -> bool:
        if (chance := self.golden.op.chance) is None or self.grade is Grade.EXACT:
            test = mutant.explains if self.grade.rank > Grade.OPTIMAL.rank else None
            is_explained = bool(test and test(self.golden, self.outputs))
            return is_explained or any(each.matches(mutant) for each in self._comparisons)
        whole = answer(mutant, self.golden)
        return chance.resembles(self.golden, self.outputs, {n: whole[n] for n in self.outputs})

    def verdict_on(self, mutant: Mutant) -> Verdict:
        """The mutant's verdict if it left out what the target does."""
        whole = answer(mutant, self.golden)
        theirs = {name: whole[name] for name in self.outputs}
        return self.golden.op.judge(self.golden, theirs, False)

    @cached_property
    def _comparisons(self) -> list["_Comparison"]:
        """A port may break ties its own way, so mutants are also tried on its own choices."""
        if self.grade is Grade.EXACT:
            return []
        if self.grade is Grade.VALID and (untied := self.golden.op.untied):
            return [_Comparison(self.golden, self.outputs, untied)]
        goldens = [self.golden]
        if self.grade is Grade.WRONG:
            own = self.golden.op.rebase(self.golden, self.outputs)
            if differing(self.golden, own.outputs, self.golden.outputs).any():
                goldens.append(own)
        return [_Comparison(golden, self.outputs) for golden in goldens]


class _Comparison:
    """`view` gives what is compared of an answer, the target's or a mutant's."""

    def __init__(
        self,
        golden: Golden,
        outputs: Arrays,
        view: Callable[[Golden, Arrays], Arrays] = lambda golden, outputs: outputs,
    ) -> None:
        self.view, outputs = view, view(golden, outputs)
        # Where the main output shows a bug, a by-product such as `lse` may show it in many ways.
        extras = {f.name for f in golden.op.outputs if f.optional and f.role is Role.APPROXIMATE}
        main = {name: array for name, array in outputs.items() if name not in extras}
        if differing(golden, main, golden.outputs).any():
            outputs = main
        self.golden, self.outputs = golden, outputs
        self.faulty = np.flatnonzero(differing(golden, outputs, golden.outputs))
        # One request rules most mutants out, for a fraction of the cost.
        self.probe = _one_request(golden, outputs, self.faulty[0]) if self.faulty.size else None

    def matches(self, mutant: Mutant) -> bool:
        if not self.faulty.size:
            return False
        if self.probe and not mutant.whole_batch:
            request, answered = self.probe
            theirs = self.view(request, answer(mutant, request))
            if differing(request, answered, theirs, near=True).any():
                return False
        golden, whole = self.golden, self.view(self.golden, answer(mutant, self.golden))
        theirs = {name: whole[name] for name in self.outputs}
        if differing(golden, self.outputs, theirs, near=True).any():
            return False
        # Being near a mutant says nothing where the mutant is as near to the golden.
        roughly = bool(differing(golden, self.outputs, theirs).any())
        return bool(differing(golden, theirs, golden.outputs, near=roughly).any())


def _one_request(golden: Golden, outputs: Arrays, b: int) -> tuple[Golden, Arrays] | None:
    """The golden and `outputs` of request `b` alone, unless the batch cannot be split."""
    spec = golden.op.spec
    is_shared = any(spec.batch_axis(f) is None for f in spec.outputs) or spec.batch in golden.inputs
    if is_shared or golden.batch_size == 1:
        return None
    cut = partial(some_requests, spec, requests=np.array([b]))
    parts = cut(golden.inputs), cut(golden.outputs), cut(golden.tolerances)
    return Golden(golden.op, golden.name, golden.about, *parts), cut(outputs)


def differing(golden: Golden, got: Arrays, other: Arrays, near: bool = False) -> Marks:
    """Marks the requests in which `got` is not `other`, and all if an output that they share is."""
    lengths = golden.inputs | golden.outputs | other
    requests = np.zeros(1, np.bool_)
    for field in golden.op.outputs:
        if field.name in got and field.name in other:
            marks = _unlike(golden, field, got[field.name], other[field.name], near)
            marks = golden.op.spec.by_request(field, marks)
            marks = only_in(unpadded_slots(golden, field, lengths), marks)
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
