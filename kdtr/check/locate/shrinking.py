"""Makes a failing case plain, by changing one thing at a time for as long as it still fails.

The calls that pass are evidence too: each shows a parameter that matters, and its threshold.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from itertools import cycle, islice, product
from time import monotonic
from typing import Any

import numpy as np

from kdtr.check.locate.conditions import Condition
from kdtr.check.locate.declared import sizes_of
from kdtr.check.locate.facts import Kind, facts_of
from kdtr.check.rounding import retried
from kdtr.check.runner import Attempt, attempt
from kdtr.check.settings import Settings
from kdtr.check.targets.process import ProcessTarget
from kdtr.fixtures.compare import Array, differing_bytes
from kdtr.fixtures.op import Arrays, Case, Golden
from kdtr.fixtures.params import Params
from kdtr.fixtures.profiles import sanitized_inputs
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.verdict import Grade
from kdtr.spec import Call, Field, OpSpec, Role
from kdtr.spec.values import is_real

ABOUT = "A failing case, made plain by `kdtr check`."
_EVERY_SIZE = 8  # up to here each size is tried, since some go together only in whole groups
_DRAWS = 12  # against each condition
_REFUTING_SECONDS = 1.5  # which shrinking leaves


class _OutOfTime(Exception):
    pass


class Shrinker:
    def __init__(
        self, target: ProcessTarget, settings: Settings, start: Attempt, deadline: float
    ) -> None:
        self._end, self._target, self._settings = deadline, target, settings
        self._deadline = max(deadline - _REFUTING_SECONDS, (monotonic() + deadline) / 2)
        self._best, self._start, self._op = start, start.result, start.golden.op
        self.calls: list[tuple[str, Attempt]] = []  # each with the name of what it changed
        self._tried: dict[int, Attempt] = {}
        is_standard = not (start.golden.is_users_own or self._op.pins)
        self._cases = {case.name: case for case in self._op.standard_cases() if is_standard}

    @property
    def _inputs(self) -> Arrays:
        return self._best.golden.inputs

    def shrink(self) -> Attempt | None:
        """The plainest failure that was found in time. None if the failure does not repeat."""
        start = self._best
        with suppress(_OutOfTime):
            tries = (self._try("", self._inputs.copy, as_it_is) for as_it_is in (False, True))
            if not any(tries):
                return None
            if (case := self._cases.get(start.golden.name)) and case.params:
                self._shrink_parameters(case.params)
            outlines = []  # a cut that is undone to make a case realistic gives other values only
            while (outline := _outline(self._inputs)) not in outlines:
                outlines.append(outline)
                self._shrink_arrays()
            if not self._op.chance:
                self._raise_scalars()
                self._simplify_values()
        return None if self._best is start else self._best

    def refute(self, condition: Condition, failed: Sequence[str]) -> None:
        """Look for a failure that breaks the condition, among new draws of the failed cases."""
        self._deadline, best = self._end, self._best
        name, value = condition.subject, condition.contrary
        if value is None and condition.kind is not Kind.GIVEN:
            return

        def draw(case: Case | None, seed: int) -> Arrays:
            inputs = best.golden.inputs
            if case and (p := case.params):
                p = p.without([name]) if value is None else p.around({name: value})
                inputs = self._op.typed(p.legal().inputs(Rng(seed)))
            elif case:
                inputs = self._op.typed(case.make(Rng(seed)))
            if value is None:
                return _without(inputs, name)
            if name in sizes_of(self._op.spec, inputs):
                return _resized(self._op.spec, inputs, name, False, value)
            return _clipped(inputs, name, value) if name in inputs else inputs

        cases = islice(cycle([self._cases.get(each) for each in failed]), _DRAWS)
        with suppress(_OutOfTime):
            for seed, case in enumerate(cases, 1):
                fails = self._try("", partial(draw, case, seed))
                if fails and not condition.holds(facts_of(self._best.golden)):
                    break

    def _shrink_parameters(self, params: Params) -> None:
        """A row of parameters gives a sound case at any size, as cutting arrays cannot."""
        options = {f.name: f.metadata["of"] for f in fields(params) if "option" in f.metadata}

        def change(name: str, value: Any) -> bool:
            nonlocal params
            other = replace(params, **{name: value})
            # Its values are drawn anew, so a pass confirms nothing about a size.
            edited = "" if type(value) is int else options.get(name) or name
            is_kept = self._try(edited, lambda: self._op.typed(other.legal().inputs(Rng(0))))
            params = other.legal() if is_kept else params
            return is_kept

        for each in sorted(fields(params)[1:], key=lambda each: type(each.default) is int):
            if type(value := getattr(params, each.name)) is int is type(each.default):
                _lower(value, partial(change, each.name))
            elif value != each.default:
                change(each.name, each.default)

    def _shrink_arrays(self) -> None:
        spec = self._op.spec
        for field in spec.inputs:
            if field.optional and field.name in self._inputs:
                self._try(field.name, partial(_without, self._inputs, field.name))
        if self._op.chance:  # its drafts were drawn from its arrays, so those stay whole
            return
        for name in sizes_of(spec, self._inputs) | _further_axes(spec, self._inputs):
            for from_end in False, True:
                inputs = self._inputs
                size = (sizes_of(spec, inputs) | _further_axes(spec, inputs))[name]
                if not (from_end and name in inputs):
                    cut = partial(_resized, spec, inputs, name, from_end)
                    _lower(size, lambda n: self._try(name, partial(cut, n)))  # noqa: B023
        for field in spec.inputs:
            if (array := self._inputs.get(field.name)) is None:
                continue
            if field.indexes:
                self._try("", partial(_compacted, spec, self._inputs, field))
            elif field.axes == spec.batch and array.dtype.kind == "i" and array.size:
                clip = partial(_clipped, self._inputs, field.name)
                _lower(int(array.max()), lambda n: self._try(field.name, partial(clip, n)))  # noqa: B023
            if field.other_types and array.dtype != field.dtype and is_real(array):
                self._try(field.name, partial(_retyped, spec, self._inputs, field))

    def _raise_scalars(self) -> None:
        """The fault may be in how the least value is handled, which no smaller case can show."""
        best = self._best
        for name, size in sizes_of(self._op.spec, self._inputs).items():
            if name in self._inputs and size <= 1:
                raised = {name: np.array(size + 1, self._inputs[name].dtype)}
                self._try(name, (self._inputs | raised).copy)
                self._best = best

    def _simplify_values(self) -> None:
        """Few digits, for sums by hand, and bytes that show where each came from."""
        start = 1
        moved = {each.name for each in self._op.outputs if each.role is Role.BYTES}
        for name, array in self._inputs.items():
            if not is_real(array):
                continue
            options: list[Array]
            if moved:
                options = [np.arange(start, start + array.size).reshape(array.shape)]
                start += 10 ** len(str(array.size))
            else:
                options = [np.round(array.astype(np.float64) * n) / n + 0.0 for n in (1, 2, 8, 64)]
                # New ties and zeros would hide part of the sums, or fail for reasons of their own.
                options = [each for each in options if _distinct(each) == _distinct(array)]
                options[:0] = [np.ones(())] * (array.ndim == 0)
            for values in options:
                other = self._inputs | {name: np.asarray(values).astype(array.dtype)}
                if self._try(name, other.copy):
                    break

    def _try(self, edited: str, make: Callable[[], Arrays], as_it_is: bool = False) -> bool:
        """Whether the case fails as before, in which event the search goes on from it."""
        if monotonic() >= self._deadline:
            raise _OutOfTime
        op, is_first = self._op, not self._tried
        # What is unusual may fail for a reason of its own, so an edit must not bring any in.
        kept = [each for each in op.unusual if not is_first and each.holds(self._inputs)]
        try:
            inputs: Arrays | None = make()
            if not as_it_is and inputs is not None:
                inputs = sanitized_inputs(op, inputs, (k for k in op.unusual if k not in kept))
            if inputs is None or self._settings.excess(op, inputs):
                return False
            key = hash(tuple((n, a.shape, a.dtype, a.tobytes()) for n, a in inputs.items()))
            golden = None if key in self._tried else op.golden("plain", ABOUT, inputs)
        except Exception:  # the values do not go together, as a generator or the reference finds
            return False
        if golden:
            had_race = _has_race(self._best.golden, self._best.outputs)
            if golden.reads_unused or _has_race(golden) > had_race:
                return False
            call = partial(self._target.call, timeout=max(self._deadline - monotonic(), 0.5))
            made = attempt(self._target, golden, partial(call, golden))
            made = retried(made, self._target, call)
            if made.result.grade is Grade.ERROR and monotonic() >= self._deadline:
                raise _OutOfTime
            if _has_race(golden, made.outputs) > had_race:
                return False
            self._tried[key] = made
        made = self._tried[key]
        result, start = made.result, self._start
        is_same = result.grade is start.grade and self._settings.fails(result)
        is_same &= result.cause == start.cause or result.grade is not Grade.ERROR
        if golden or not self._settings.fails(result):
            self.calls.append((edited, made))
        if is_kept := is_same and not result.borderline and (bool(golden) or made is self._best):
            self._best = made
        return is_kept


def _lower(size: int, fails: Callable[[int], bool]) -> None:
    """Find a small size that fails. It ends on one just above a size that does not."""
    low = min(size, _EVERY_SIZE + 1)
    if any(map(fails, range(1, low))):
        return
    # Doubling keeps the calls small, and most thresholds lie at a power of two.
    while (power := 1 << (low - 1).bit_length()) < size and not fails(power):
        low = power + 1
    size, middle = min(size, power), low
    while low < size:
        if fails(middle):
            size = middle
        else:
            low = middle + 1
        middle = (low + size) // 2


def _outline(inputs: Arrays) -> dict[str, object]:
    """What shrinking lowers."""
    return {n: (a.shape, a.dtype, is_real(a) or a.max(initial=0)) for n, a in inputs.items()}


def _has_race(golden: Golden, answered: Arrays | None = None) -> bool:
    """Whether two indices name an entry of a pool that is written, which the reference allows."""
    inputs, spec = golden.inputs, golden.op.spec
    for index, pool in product(spec.inputs, spec.outputs):
        axes = _axes(pool, inputs)
        if index.indexes in axes and {index.name, pool.name} <= inputs.keys():
            is_written = differing_bytes(golden.outputs[pool.name], inputs[pool.name])
            if answered and pool.name in answered:
                is_written |= differing_bytes(answered[pool.name], inputs[pool.name])
            written = np.nonzero(is_written)[axes.index(index.indexes)]
            named, counts = np.unique(inputs[index.name], return_counts=True)
            if np.isin(named[counts > 1], written).any():
                return True
    return False


def _distinct(array: Array) -> int:
    return len(np.unique(np.append(array.astype(np.float64), 0)))


def _without(inputs: Arrays, name: str) -> Arrays:
    return {each: array for each, array in inputs.items() if each != name}


def _clipped(inputs: Arrays, name: str, most: int) -> Arrays:
    return inputs | {name: np.minimum(inputs[name], most)}


def _retyped(spec: OpSpec, inputs: Arrays, field: Field) -> Arrays:
    """The field in its first type, and with it the fields that have its type."""
    owner = field.typed_by or field.name
    is_own = inputs[field.name].dtype != inputs[owner].dtype
    names = (each.name for each in spec.inputs if owner in (each.name, each.typed_by))
    dtype = inputs[owner].dtype if is_own else field.dtype
    return inputs | {name: inputs[name].astype(dtype) for name in names if name in inputs}


def _further_axes(spec: OpSpec, inputs: Arrays) -> dict[str, int]:
    """The sizes of the axes for which a field has "..."."""
    return {
        axis: size
        for field in spec.inputs
        if field.axes.endswith("...") and field.name in inputs
        for axis, size in zip(_axes(field, inputs), inputs[field.name].shape, strict=True)
        if axis not in field.axes.split()
    }


def _axes(field: Field, inputs: Arrays) -> list[str]:
    return field.settled(inputs).axes.split()


def _resized(spec: OpSpec, inputs: Arrays, name: str, from_end: bool, size: int) -> Arrays:
    """With a smaller axis or scalar, and with all that follows from it cut to fit."""
    sizes = Call(spec, inputs).sizes
    for each in spec.derived.keys() - inputs.keys():
        sizes.pop(each, None)
    sizes[name] = size
    inputs = dict(inputs)
    for each, limit in spec.limits.items():
        if limit.within and each in inputs:
            inputs = _clipped(inputs, each, sizes[limit.within])
    if name in inputs:
        inputs[name] = np.array(size, inputs[name].dtype)
    derived = {each: sizes[each] for each in spec.derived}
    kept = {each: np.s_[:n] for each, n in derived.items()}
    return _taken(spec, inputs, kept | {name: np.s_[-size:] if from_end else np.s_[:size]})


def _compacted(spec: OpSpec, inputs: Arrays, field: Field) -> Arrays:
    """Without the entries of a pool that no index names."""
    indices, size = inputs[field.name], Call(spec, inputs).sizes[field.indexes]
    is_inside = (indices >= 0) & (indices < size)
    used = np.unique(indices[is_inside])
    renumbered = np.where(is_inside, np.searchsorted(used, indices), indices).astype(indices.dtype)
    return _taken(spec, inputs, {field.indexes: used}) | {field.name: renumbered}


def _taken(spec: OpSpec, inputs: Arrays, kept: Mapping[str, slice | Array]) -> Arrays:
    taken = {}
    for field in (each for each in spec.inputs if each.name in inputs):
        array = inputs[field.name]
        index = tuple(kept.get(axis, slice(None)) for axis in _axes(field, inputs))
        taken[field.name] = np.array(array[index], order="C")
    return taken
