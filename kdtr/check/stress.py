"""A seeded Hypothesis sweep over an op's strategies, which shrinks the failures that it finds."""

import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.strategies import SearchStrategy

from kdtr.check.examiner import Examiner, Outcome
from kdtr.check.runner import Result, missing_op, size_of
from kdtr.container import encode
from kdtr.fixtures.op import Arrays, Golden, Op
from kdtr.fixtures.profiles import mended_inputs
from kdtr.fixtures.strategies import all_strategies
from kdtr.fixtures.verdict import Grade

SHRINK_SECONDS = 30.0
_DIAGNOSED = 3  # inexact passes to diagnose for each strategy; a diagnosis is slow
_MOST_REMEMBERED_BYTES = 1 << 18  # of an example that is kept, in case a later one fails after it


@dataclass(frozen=True)
class Finding:
    result: Result
    goldens: list[Golden]  # the failure comes last, after any case that it needs
    returned: Arrays | None  # the target's answer to those inputs, unless a later call failed


class _Mismatch(Exception):
    """Tells Hypothesis that an example failed."""


class _StopShrinking(BaseException):
    """Not an `Exception`, so that Hypothesis lets it through instead of shrinking on."""


@dataclass(frozen=True)
class Stress:
    examiner: Examiner
    seed: int = 0
    keep_going: bool = False
    shrink_seconds: float = SHRINK_SECONDS
    on_example: Callable[[], None] = lambda: None

    def sweep(self, op: Op, examples: int) -> Iterator[Result | Finding]:
        """Spread `examples` over the op's strategies, up to the first failure or past them all.

        Gives results that count each strategy's examples by grade and by reason for a skip, and
        the smallest failure that was found for each cause.
        """
        if op.name not in self.examiner.target.ops:
            skip = Result(op.name, "stress", Grade.SKIPPED, examples=examples)
            yield missing_op(self.examiner.target, skip)
            return
        with _temporary_hypothesis_home():
            strategies = all_strategies(op)
        causes: set[object] = set()
        left, lap = examples, 0
        # A later lap makes up for the examples that a failure or a refused draw cut short.
        while left > 0 and strategies:
            for done, (name, strategy) in enumerate(lapped := list(strategies.items())):
                if left <= 0:
                    return
                # A strategy that runs out of distinct examples leaves its share to the rest.
                search = _Search(self, op, name, causes)
                with _temporary_hypothesis_home():
                    search.run(strategy, -(-left // (len(lapped) - done)), lap)
                left -= (ran := sum(result.examples for result in search.tallies.values()))
                yield from search.tallies.values()
                if search.smallest:
                    yield self._confirm(search.smallest)
                    left -= 1
                    if not self.keep_going:
                        return
                elif not (ran and (search.refused or causes or lap)):
                    del strategies[name]
            lap += 1

    def _confirm(self, failure: Outcome) -> Finding:
        """Retry a failure, and name it by its inputs' hash so that saving it replaces no other."""
        golden, result = failure.first.golden, failure.result
        name = f"{golden.name}-{hashlib.sha256(encode(golden.inputs)).hexdigest()[:8]}"
        if failure.is_repeatable:
            if self.examiner.fails(self.examiner.examine(golden).result):
                result = self.examiner.diagnose(result, failure.answer)
            else:
                flaky = f"{result.detail} (flaky: it passed on a second try)"
                result = replace(result, detail=flaky)
        # A folder's cases run in the order of their file names, in which this one comes first.
        before = [replace(failure.earlier, name=f"{name}-earlier")] if failure.earlier else []
        result = replace(result, case=name, after=tuple(each.id for each in before))
        returned = failure.first.outputs if self.examiner.fails(failure.first.result) else None
        return Finding(result, [*before, replace(golden, name=name)], returned)


@dataclass
class _Search:
    """One strategy's share of a sweep."""

    stress: Stress
    op: Op
    strategy_name: str
    causes: set[object]  # of the sweep's findings so far
    tallies: dict[object, Result] = field(default_factory=dict)
    inexact: int = 0
    refused: bool = False  # whether a draw was outside the profile or the limits
    smallest: Outcome | None = None
    deadline: float = 0.0

    def run(self, strategy: SearchStrategy[Arrays], examples: int, lap: int) -> None:
        @hypothesis.seed(f"{self.stress.seed}:{self.op.name}/{self.strategy_name}{'+' * lap}")
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(strategy)
        def attempt(inputs: Arrays) -> None:
            # Raised in one place, since Hypothesis tells failures apart by their place.
            if self._fails(inputs):
                raise _Mismatch

        try:
            with suppress(_Mismatch, _StopShrinking, Unsatisfiable):
                attempt()
        except Flaky:
            if self.smallest is None:  # then the strategy is at fault, not the target
                raise

    def _golden(self, drawn: Arrays) -> Golden:
        settings, op = self.stress.examiner.settings, self.op
        typed = op.typed(drawn)
        inputs = mended_inputs(op, typed) if settings.profile == "realistic" else typed
        if inputs is None or settings.excess(op, inputs):
            self.refused = True
            hypothesis.reject()
        about = f"Found by the {self.strategy_name} strategy with seed {self.stress.seed}."
        return op.golden(f"stress-{self.strategy_name}", about, inputs)

    def _fails(self, inputs: Arrays) -> bool:
        if self.smallest and time.monotonic() >= self.deadline:
            raise _StopShrinking
        examiner, golden = self.stress.examiner, self._golden(inputs)
        if self.smallest:
            return self._shrink(self.smallest, examiner.examine(golden))
        kept = golden if size_of(golden) <= _MOST_REMEMBERED_BYTES else None
        outcome = examiner.examine(golden, lambda: kept)
        result = outcome.result
        if examiner.fails(result) and _cause(result) not in self.causes:
            self.causes.add(_cause(result))
            self.smallest = outcome
            self.deadline = time.monotonic() + self.stress.shrink_seconds
            if not outcome.is_repeatable:
                raise _StopShrinking
            return True
        if result.grade in (Grade.OPTIMAL, Grade.VALID) and not examiner.fails(result):
            self.inexact += 1
            if self.inexact <= _DIAGNOSED:
                result = examiner.diagnose(result, outcome.answer)
        self._count(result)
        return False

    def _shrink(self, smallest: Outcome, outcome: Outcome) -> bool:
        """A failure must not shrink into one that needs other input, or that has been found."""
        result, known = outcome.result, smallest.result
        same = _cause(result) == _cause(known) if self.stress.keep_going else True
        same = same and result.needs == known.needs and outcome.is_repeatable
        failed = same and self.stress.examiner.fails(result)
        if failed and result.size <= known.size:
            self.smallest = outcome
        return failed

    def _count(self, result: Result) -> None:
        key: object = result.detail if result.grade is Grade.SKIPPED else result.diagnoses
        if self.stress.examiner.fails(result):
            key = _cause(result)
        tally = self.tallies.get((result.grade, key)) or replace(result, about="", examples=0)
        if (result.mass_lost or 0) > (tally.mass_lost or 0):
            tally = replace(tally, mass_lost=result.mass_lost, detail=result.detail)
        lists: dict[str, Any] = {
            name: tuple(dict.fromkeys(getattr(tally, name) + getattr(result, name)))
            for name in ("unchecked", "unknown", "untried")
        }
        self.tallies[result.grade, key] = replace(tally, examples=tally.examples + 1, **lists)
        self.stress.on_example()


def _cause(result: Result) -> object:
    return result.grade, result.cause, result.needs


@contextmanager
def _temporary_hypothesis_home() -> Iterator[None]:
    """Even without a database, Hypothesis keeps caches in the working folder."""
    with tempfile.TemporaryDirectory(prefix="kdtr-") as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
