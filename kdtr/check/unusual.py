"""Finds out whether a failure needs input that no engine sends, by mending it and trying again."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from kdtr.check.runner import Attempt, Result
from kdtr.fixtures.compare import Array, Marks, only_in, real_slots
from kdtr.fixtures.op import Arrays, Golden, Unusual
from kdtr.fixtures.profiles import mended, some_requests, unusual_in
from kdtr.fixtures.verdict import Grade
from kdtr.spec.values import is_real

READS_UNUSED = "reads unused slots"


def retried(
    failure: Attempt, run: Callable[[Golden], Attempt], fails: Callable[[Result], bool]
) -> Attempt:
    """Poison goes first, so that what it hides is still judged and diagnosed."""
    kinds = unusual_in(failure.golden)
    unused, others = [k for k in kinds if k.unused], [k for k in kinds if not k.unused]
    if unused and (golden := mended(failure.golden, unused)):
        clean = run(golden)
        if _passes(clean, fails):
            needs = f"{_needing(unused)}; it {READS_UNUSED}, and passes with ordinary values there"
            return failure.noting(needs=needs, unusual=True, cause=READS_UNUSED)
        if clean.result.grade is not failure.result.grade or (_nans(failure) > _nans(clean)).any():
            also = (
                f"it {READS_UNUSED}, so the above was found with ordinary values there; "
                f"with {_listed(unused)}: {failure.result.detail}"
            )
            failure = clean.noting(also=also) if fails(clean.result) else failure
    golden = failure.golden
    for kind in others:
        if (golden := mended(golden, [kind])) is None:
            return failure.noting(needs=_needing([kind]), unusual=True)
    if not others or not _passes(run(mended(golden) or golden), fails):
        return failure
    # Several may have been mended, and the failure needs the one whose mending ends it.
    golden = mended(failure.golden, unused)
    for kind in others[:-1]:
        if (golden := golden and mended(golden, [kind])) and _passes(run(golden), fails):
            return failure.noting(needs=_needing([kind]), unusual=True)
    return failure.noting(needs=_needing(others[-1:]), unusual=True)


def guessed(failure: Attempt, judge: Callable[[Golden, Arrays], Attempt]) -> Attempt:
    """For saved outputs, which cannot be asked again. `judge` grades other outputs."""
    golden, outputs, kinds = failure.golden, failure.outputs or {}, unusual_in(failure.golden)
    unused, others = [k for k in kinds if k.unused], [k for k in kinds if not k.unused]
    advice = "to be sure, answer the goldens of `gen --profile realistic`"
    if others:
        failure = failure.noting(needs=f"perhaps {_needing(others)}; {advice}", unusual=True)
    if not unused or not (nans := _nans(failure)).any():
        return failure
    also = f"NaN suggests that it {READS_UNUSED} ({_listed(unused)}); {advice}"
    failure = failure.noting(also=also, cause=f"may have NaN because it {READS_UNUSED}")
    spec, clean = golden.op.spec, np.flatnonzero(nans == 0)
    if clean.size:
        inputs = some_requests(spec, golden.inputs, clean)
        part = golden.op.golden(golden.name, golden.about, inputs)
        unspoiled = judge(part, some_requests(spec, outputs, clean))
        if unspoiled.result.grade is Grade.WRONG:
            failure = replace(failure, unspoiled=unspoiled)
    filled = {n: np.where(marks, golden.outputs[n], outputs[n]) for n, marks in _nan(failure)}
    if (rest := judge(golden, outputs | filled).result).grade is Grade.WRONG:
        return failure.noting(also=f"{also}. Apart from NaN, {rest.detail}")
    return failure


def _passes(made: Attempt, fails: Callable[[Result], bool]) -> bool:
    return made.result.grade is not Grade.SKIPPED and not fails(made.result)


def _listed(kinds: Iterable[Unusual]) -> str:
    return "; ".join(kind.about for kind in kinds)


def _needing(kinds: Iterable[Unusual]) -> str:
    return f"unusual input ({_listed(kinds)})"


def _nan(made: Attempt) -> Iterable[tuple[str, Marks]]:
    """Marks where each real output is NaN and should not be."""
    for name, got in (made.outputs or {}).items():
        if is_real(got):
            yield name, (got != got) & (made.golden.outputs[name] == made.golden.outputs[name])


def _nans(made: Attempt) -> Array:
    """Their number in each request, outside padding."""
    golden, marks = made.golden, dict(_nan(made))
    counts = np.zeros(golden.batch_size, np.int64)
    for field in golden.op.outputs:
        if field.name in marks:
            real = real_slots(golden, field, golden.inputs | golden.outputs)
            found = only_in(real, golden.op.spec.by_request(field, marks[field.name]))
            counts += found.sum(axis=tuple(range(1, found.ndim)))
    return counts
