"""Finds out whether a failure needs input that no engine sends, by trying it again sanitized."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kdtr.check.runner import Attempt, Need, attempt
from kdtr.check.settings import Settings
from kdtr.check.targets.base import Target
from kdtr.check.targets.saved import SavedOutputs
from kdtr.fixtures.compare import Array, Marks, only_in, unpadded_slots
from kdtr.fixtures.op import Golden, Unusual
from kdtr.fixtures.profiles import sanitized, some_requests, unusual_in
from kdtr.fixtures.verdict import Grade
from kdtr.spec.values import is_real

READS_UNUSED = "reads unused slots"


def explained(failure: Attempt, target: Target, settings: Settings) -> Attempt:
    """Junk in unused slots goes first, so that what it hides is still judged and diagnosed."""
    kinds = unusual_in(failure.golden)
    unused, others = [k for k in kinds if k.unused], [k for k in kinds if not k.unused]
    if isinstance(target, SavedOutputs):
        return _guessed(failure, target, unused, others) if failure.reply is not None else failure

    def passes(golden: Golden | None) -> bool:
        return golden is not None and settings.passes(attempt(target, golden).result)

    if unused and (golden := sanitized(failure.golden, unused)):
        clean = attempt(target, golden)
        if settings.passes(clean.result):
            return _needing(failure, Need.JUNK_IN_UNUSED_SLOTS, unused).noting(cause=READS_UNUSED)
        if clean.result.grade is not failure.result.grade or (_nans(failure) > _nans(clean)).any():
            also = (
                f"it {READS_UNUSED}, so the above was found with ordinary values there; "
                f"with {_listed(unused)}: {failure.result.detail}"
            )
            failure = clean.noting(also=also) if settings.fails(clean.result) else failure
    golden = failure.golden
    for kind in others:
        if (golden := sanitized(golden, [kind])) is None:
            return _needing(failure, Need.UNUSUAL_INPUT, [kind])
    if not others or not passes(sanitized(golden) or golden):
        return failure
    # Several kinds may have been sanitized, and the failure needs the one whose removal ends it.
    golden = sanitized(failure.golden, unused)
    for kind in others[:-1]:
        if passes(golden := golden and sanitized(golden, [kind])):
            return _needing(failure, Need.UNUSUAL_INPUT, [kind])
    return _needing(failure, Need.UNUSUAL_INPUT, others[-1:])


def _guessed(
    failure: Attempt, target: Target, unused: list[Unusual], others: list[Unusual]
) -> Attempt:
    """For saved outputs, which cannot be asked again."""
    golden, outputs = failure.golden, failure.outputs or {}
    if others:
        failure = _needing(failure, Need.PERHAPS_UNUSUAL_INPUT, others)
    if not unused or not (nans := _nans(failure)).any():
        return failure
    also = (
        f"NaN suggests that it {READS_UNUSED} ({_listed(unused)}); "
        "to be sure, answer the goldens of `kdtr gen --profile realistic`"
    )
    failure = failure.noting(also=also, cause=f"may have NaN because it {READS_UNUSED}")
    spec, clean = golden.op.spec, np.flatnonzero(nans == 0)
    if clean.size:
        part = golden.op.golden(
            golden.name, golden.about, some_requests(spec, golden.inputs, clean)
        )
        without_nan = attempt(target, part, lambda: some_requests(spec, outputs, clean))
        if without_nan.result.grade is Grade.WRONG:
            failure = replace(failure, without_nan=without_nan)
    filled = {n: np.where(marks, golden.outputs[n], outputs[n]) for n, marks in _nan(failure)}
    if (rest := attempt(target, golden, lambda: outputs | filled).result).grade is Grade.WRONG:
        return failure.noting(also=f"{also}. Apart from NaN, {rest.detail}")
    return failure


def _listed(kinds: Iterable[Unusual]) -> str:
    return "; ".join(kind.about for kind in kinds)


def _needing(failure: Attempt, need: Need, kinds: Iterable[Unusual]) -> Attempt:
    return failure.noting(need=need, needed=tuple(kind.about for kind in kinds))


def _nan(made: Attempt) -> Iterable[tuple[str, Marks]]:
    """Marks where each floating-point output is NaN and should not be."""
    for name, got in (made.outputs or {}).items():
        if is_real(got):
            yield name, (got != got) & (made.golden.outputs[name] == made.golden.outputs[name])


def _nans(made: Attempt) -> Array:
    """Their number in each request, outside padding."""
    golden, marks = made.golden, dict(_nan(made))
    counts = np.zeros(golden.batch_size, np.int64)
    for field in golden.op.outputs:
        if field.name in marks:
            real = unpadded_slots(golden, field, golden.inputs | golden.outputs)
            found = only_in(real, golden.op.spec.by_request(field, marks[field.name]))
            counts += found.sum(axis=tuple(range(1, found.ndim)))
    return counts
