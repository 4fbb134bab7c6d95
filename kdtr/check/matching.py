"""Whether a mutant gives the same answer as a target, on one case."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import ml_dtypes
import numpy as np

from kdtr.check.mutation import answer
from kdtr.errors import InputError
from kdtr.fixtures.compare import Array, Marks, differing_bytes, only_in, unpadded_slots
from kdtr.fixtures.mutant import Mutant
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.profiles import some_requests
from kdtr.fixtures.verdict import Grade
from kdtr.spec import Field, Role
from kdtr.spec.values import is_real

# Two ports with the same mistake round differently, so they may differ by this relative error,
NEAR = 2.0**-14
NEAR_IN_ULPS = 4  # or by this many units in the last place of a 16-bit type


@dataclass(eq=False)
class Answer:
    """A target's conformed outputs on one golden, and their grade."""

    golden: Golden
    outputs: Arrays
    grade: Grade
    kin: object = None  # the same for answers that a single bug is likely to cause
    symptom: object = None
    borderline: bool = False
    is_unusual: bool = False  # it fails only with input that no engine sends
    is_probe: bool = False  # its case was made from another, to locate a fault

    def __post_init__(self) -> None:
        golden = self.golden
        if self.grade is Grade.EXACT:  # only the names count, so the target's arrays can go
            self.outputs = {name: golden.outputs[name] for name in self.outputs}
        self.size = sum(array.size for array in (golden.inputs | golden.outputs).values())
        self._known: dict[tuple[str, str], bool] = {}

    @property
    def is_flawed(self) -> bool:
        return self.golden.op.pass_line.rank < self.grade.rank < Grade.ERROR.rank

    @property
    def shows_fault(self) -> bool:
        """Whether single entries are off, so that few mutants can give this answer."""
        if self.golden.op.chance:
            return not self.borderline
        return any(each.faulty.size for each in self._comparisons)

    def matches(self, mutant: Mutant) -> bool:
        """Whether the mutant gives this answer, apart from padding and left-out outputs."""
        return self._ask(self._matches, mutant)

    def is_accounted_for(self, mutant: Mutant) -> bool:
        """As `matches`, but a fault may be too faint to tell the mutant from the golden."""
        return self.matches(mutant) or self._ask(self._is_close, mutant)

    def is_failed_by(self, mutant: Mutant) -> bool:
        """Whether the mutant has a fault here too, if not the very same."""
        return self.is_accounted_for(mutant) or self._ask(self._differs, mutant)

    def refutes(self, mutant: Mutant, kin: object) -> bool:
        """Whether the mutant, a suspect for answers of that `kin`, has a fault that this lacks."""
        test = self._differs if kin == self.kin and self.is_flawed else self._is_worse
        has_fault = self._ask(test, mutant, if_illegal=not self.is_flawed)
        return has_fault and not self.is_accounted_for(mutant)

    def _ask(
        self, test: Callable[[Mutant], bool], mutant: Mutant, if_illegal: bool = False
    ) -> bool:
        """An edit of the inputs may be illegal here, and then it accounts for no answer."""
        try:
            if (key := (test.__name__, mutant.name)) not in self._known:
                self._known[key] = test(mutant)
        except InputError:
            return if_illegal
        return self._known[key]

    def _matches(self, mutant: Mutant) -> bool:
        if not self.is_flawed:
            return False
        if chance := self.golden.op.chance:
            return chance.resembles(self.golden, self.outputs, self._theirs(mutant))
        test = mutant.explains if self.grade.rank > Grade.OPTIMAL.rank else None
        is_explained = bool(test and test(self.golden, self.outputs))
        return is_explained or any(each.matches(mutant) for each in self._comparisons)

    def _is_close(self, mutant: Mutant) -> bool:
        if self.golden.op.chance:
            verdict = self.golden.op.judge(self.golden, self._theirs(mutant), False)
            return self.borderline and verdict.grade is self.grade
        return not differing(self.golden, self.outputs, self._theirs(mutant)).any()

    def _differs(self, mutant: Mutant) -> bool:
        return self._grade_of(mutant).rank > self._harmless(mutant).rank

    def _is_worse(self, mutant: Mutant) -> bool:
        return self._grade_of(mutant).rank > max(self.grade.rank, self._harmless(mutant).rank)

    def _harmless(self, mutant: Mutant) -> Grade:
        """The worst grade that does not show the mutant's own mistake."""
        is_bug = mutant.grade.rank > Grade.OPTIMAL.rank
        return Grade.OPTIMAL if is_bug else self.golden.op.pass_line

    def _grade_of(self, mutant: Mutant) -> Grade:
        """Luck may get a target past a borderline case."""
        verdict = self.golden.op.judge(self.golden, self._theirs(mutant), False)
        return Grade.EXACT if verdict.borderline else verdict.grade

    def _theirs(self, mutant: Mutant) -> Arrays:
        """The mutant's answer if it left out what the target does."""
        whole = answer(mutant, self.golden)
        return {name: whole[name] for name in self.outputs}

    @cached_property
    def own(self) -> Golden | None:
        """The golden that follows from the target's own choices, if those are not at fault."""
        if self.grade is not Grade.WRONG:
            return None
        own = self.golden.op.rebase(self.golden, self.outputs)
        is_other = own is not self.golden and differing(own, own.outputs, self.golden.outputs).any()
        return own if is_other and differing(own, self.outputs, own.outputs).any() else None

    @cached_property
    def _comparisons(self) -> list["_Comparison"]:
        """A port may round or break ties its own way, which must not hide its bug."""
        golden = self.golden
        found = [_Comparison(each, self.outputs) for each in (golden, self.own) if each]
        if (untied := golden.op.untied) and self.grade.rank > Grade.OPTIMAL.rank and not self.own:
            view = untied(golden, self.outputs)
            if not any(np.isnan(each).any() for each in view.values()):
                found.append(_Comparison(golden, self.outputs, untied))
        return found


class _Comparison:
    """`view` gives what is compared of an answer, the target's or a mutant's."""

    def __init__(
        self,
        golden: Golden,
        outputs: Arrays,
        view: Callable[[Golden, Arrays], Arrays] = lambda golden, outputs: outputs,
    ) -> None:
        self.view, outputs = view, view(golden, outputs)
        self.right = view(golden, golden.outputs)
        # Where the main output shows a bug, a by-product such as `lse` may show it in many ways.
        extras = {f.name for f in golden.op.outputs if f.optional and f.role is Role.APPROXIMATE}
        main = {name: array for name, array in outputs.items() if name not in extras}
        if differing(golden, main, self.right).any():
            outputs = main
        self.golden, self.outputs = golden, outputs
        self.faulty = np.flatnonzero(differing(golden, outputs, self.right))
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
        return bool(differing(golden, theirs, self.right, near=roughly).any())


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
            marks = unlike(golden, field, got[field.name], other[field.name], near)
            marks = golden.op.spec.by_request(field, marks)
            marks = only_in(unpadded_slots(golden, field, lengths), marks)
            requests = requests | marks.any(axis=tuple(range(1, marks.ndim)))
    return requests


def unlike(golden: Golden, field: Field, got: Array, other: Array, near: bool = False) -> Marks:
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
