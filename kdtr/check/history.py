"""Catches state that outlives a call, and finds the earlier call that a failure needs."""

import glob
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from kdtr.check.runner import Attempt, Need, Result, attempt
from kdtr.check.targets.process import ProcessTarget
from kdtr.errors import InputError
from kdtr.fixtures.bundles import same_arrays
from kdtr.fixtures.compare import deduplicated
from kdtr.fixtures.op import Arrays, Case, Golden
from kdtr.fixtures.profiles import some_requests
from kdtr.fixtures.rng import Rng


def shapes(inputs: Arrays) -> frozenset[object]:
    return frozenset((name, array.shape, array.dtype) for name, array in inputs.items())


def with_other_contents(golden: Golden, case: Case | None) -> Golden | None:
    """The same shapes and scalars: the case drawn again if it can be, with its requests rotated.

    Another draw alone often leaves each request its settings, such as its temperature.
    """
    op, inputs = golden.op, golden.inputs
    drawn = op.typed(case.make(Rng(0, "again"))) if case else inputs
    drawn = drawn if shapes(drawn) == shapes(inputs) else inputs
    rotated = some_requests(op.spec, drawn, np.roll(np.arange(golden.batch_size), 1))
    return None if same_arrays(rotated, inputs) else _on(golden, rotated)


def with_other_scalar(golden: Golden, name: str) -> Iterator[Golden]:
    """The same arguments but for that scalar, with each of a few other values that is legal."""
    value = golden.inputs[name]
    old = value.item()
    others = {"b": [not old], "f": [old / 2, old * 2]}.get(value.dtype.kind, [old // 2, old + 1])
    for new in (each for each in others if each != old):
        try:
            with np.errstate(over="ignore"):
                changed = np.array(new).astype(value.dtype)
            yield _on(golden, golden.inputs | {name: changed})
        except InputError:  # out of range, or a size that does not go with the arrays
            continue


def _on(golden: Golden, inputs: Arrays) -> Golden:
    other = golden.op.golden(golden.name, golden.about, inputs)
    return replace(other, outputs=deduplicated(golden, other.outputs))


@dataclass(frozen=True)
class _Call:
    op: str
    shapes: frozenset[object]
    golden: Callable[[], Golden | None]  # made again when needed, since goldens can be large


@dataclass
class History:
    """The cases that the target's process has answered."""

    target: ProcessTarget
    fails: Callable[[Result], bool]
    calls: list[_Call] = field(default_factory=list)
    # A fresh process can take seconds, so each cause is looked into as seldom as is safe.
    _smallest: dict[object, int] = field(default_factory=dict)
    _stateful: set[object] = field(default_factory=set)

    def add(self, golden: Golden, again: Callable[[], Golden | None]) -> None:
        self.calls.append(_Call(golden.op.name, shapes(golden.inputs), again))

    def blame_first_call(self, failure: Attempt) -> Attempt | None:
        """For a failed second call: the failure, marked, if it passes without the first."""
        kind = failure.result.op, failure.result.cause
        if kind not in self._stateful and self._fails_afresh(failure.golden):
            return None
        self._stateful.add(kind)
        return failure.noting(need=Need.SAME_SHAPES_BEFORE)

    def blame_earlier_case(self, failure: Attempt) -> tuple[Attempt, Golden | None] | None:
        """If the failure passes alone: it, marked, and an earlier case after which it fails."""
        golden, result = failure.golden, failure.result
        kind, ours = (result.op, result.cause), [c for c in self.calls if c.op == result.op]
        alike = [call for call in ours if call.shapes == shapes(golden.inputs)]
        suspects = dict.fromkeys([*alike[:1], *alike[-1:], *ours[:1], *self.calls[-1:]])
        # A report shows a cause's smallest case, so its replay above all must fail.
        is_smallest = alike and result.size < self._smallest.get(kind, 0)
        if not suspects or not (
            kind in self._stateful or kind not in self._smallest or is_smallest
        ):
            return None
        self._smallest[kind] = result.size
        if self._fails_afresh(golden):
            return None
        self._stateful.add(kind)
        for suspect in suspects:
            if (earlier := suspect.golden()) and self._fails_afresh(earlier, golden):
                self.calls.append(suspect)
                after = (glob.escape(earlier.id),)
                return failure.noting(need=Need.CASE_BEFORE, after=after), earlier
        return failure.noting(need=Need.CALLS_BEFORE, after=(f"{result.op}/*",)), None

    def _fails_afresh(self, *goldens: Golden) -> bool:
        """Whether the last of these fails, in a new process."""
        self.target.stop()
        self.calls.clear()
        return self.fails([attempt(self.target, each).result for each in goldens][-1])
