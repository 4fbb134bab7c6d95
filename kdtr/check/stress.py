"""A seeded Hypothesis sweep over an op's strategies, which shrinks the first failure."""

import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky
from hypothesis.strategies import SearchStrategy

from kdtr.check.runner import Result, missing_op, run_case
from kdtr.check.targets.base import Target
from kdtr.container import encode
from kdtr.fixtures.op import Arrays, Golden, Op
from kdtr.fixtures.strategies import all_strategies
from kdtr.fixtures.verdict import Grade

SHRINK_SECONDS = 30.0
_DIAGNOSED = 3  # inexact passes to diagnose for each strategy; a diagnosis is slow

Finding = tuple[Result, Golden]


class _Mismatch(Exception):
    """Tells Hypothesis that an example failed."""


class _OutOfTime(BaseException):
    """Not an `Exception`, so that Hypothesis lets it through instead of shrinking on."""


@dataclass(frozen=True)
class Stress:
    target: Target
    fails: Callable[[Result], bool]
    seed: int = 0
    shrink_seconds: float = SHRINK_SECONDS
    on_example: Callable[[], None] = lambda: None

    def sweep(self, op: Op, examples: int) -> tuple[list[Result], Finding | None]:
        """Spread `examples` over the op's strategies, and stop at the first failure.

        Returns results that count each strategy's examples by grade and by reason for a skip,
        and the smallest failure that was found.
        """
        if op.name not in self.target.ops:
            reason = missing_op(self.target, op.name)
            return [Result(op.name, "stress", Grade.SKIPPED, reason, examples=examples)], None
        results: list[Result] = []
        with _temporary_hypothesis_home():
            strategies = all_strategies(op)
            for done, (name, strategy) in enumerate(strategies.items()):
                # A strategy that runs out of distinct examples leaves its share to the rest.
                left = examples - sum(result.examples for result in results)
                if left <= 0:
                    break
                search = _Search(self, op, name)
                search.run(strategy, -(-left // (len(strategies) - done)))
                results += search.tallies.values()
                if search.smallest:
                    return results, self._confirm(*search.smallest, search.first)
        return results, None

    def _confirm(self, result: Result, golden: Golden, first: Golden | None) -> Finding:
        """Retry a failure, and name it by its inputs' hash so that saving it replaces no other."""
        again = run_case(self.target, golden, diagnose=True)
        diagnoses = again.diagnoses
        if not self.fails(again):
            result = replace(result, detail=f"{result.detail} (flaky: it passed on a second try)")
        elif diagnoses and first is not None and first is not golden:
            # Many bugs agree on a tiny case, and few of them on the large one too.
            large = run_case(self.target, first, diagnose=True).diagnoses
            diagnoses = tuple(each for each in diagnoses if each in large) or diagnoses
        name = f"{golden.name}-{hashlib.sha256(encode(golden.inputs)).hexdigest()[:8]}"
        return replace(result, case=name, diagnoses=diagnoses), replace(golden, name=name)


@dataclass
class _Search:
    """One strategy's share of a sweep."""

    stress: Stress
    op: Op
    strategy_name: str
    tallies: dict[object, Result] = field(default_factory=dict)
    inexact: int = 0
    first: Golden | None = None  # the failure before shrinking
    smallest: Finding | None = None
    deadline: float = 0.0

    def run(self, strategy: SearchStrategy[Arrays], examples: int) -> None:
        @hypothesis.seed(f"{self.stress.seed}:{self.op.name}/{self.strategy_name}")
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
            self._attempt(inputs)

        try:
            with suppress(_Mismatch, _OutOfTime):
                attempt()
        except Flaky:
            if self.smallest is None:  # then the strategy is at fault, not the target
                raise

    def _attempt(self, inputs: Arrays) -> None:
        if self.smallest and time.monotonic() >= self.deadline:
            raise _OutOfTime
        about = f"Found by the {self.strategy_name} strategy with seed {self.stress.seed}."
        golden = self.op.golden(f"stress-{self.strategy_name}", about, inputs)
        diagnose = self.smallest is None and self.inexact < _DIAGNOSED
        result = run_case(self.stress.target, golden, diagnose=diagnose)
        if self.stress.fails(result):
            if self.smallest is None:
                self.first = golden
                self.deadline = time.monotonic() + self.stress.shrink_seconds
            if self.smallest is None or result.size <= self.smallest[0].size:
                self.smallest = result, golden
            raise _Mismatch
        if self.smallest is None:  # attempts at shrinking are not examples
            self._count(result)

    def _count(self, result: Result) -> None:
        self.inexact += result.grade in (Grade.OPTIMAL, Grade.VALID)
        key = result.grade, result.diagnoses, result.detail if result.grade is Grade.SKIPPED else ""
        tally = self.tallies.get(key) or replace(result, about="", examples=0)
        if (result.mass_lost or 0) > (tally.mass_lost or 0):
            tally = replace(tally, mass_lost=result.mass_lost, detail=result.detail)
        unchecked = tuple(dict.fromkeys(tally.unchecked + result.unchecked))
        self.tallies[key] = replace(tally, examples=tally.examples + 1, unchecked=unchecked)
        self.stress.on_example()


@contextmanager
def _temporary_hypothesis_home() -> Iterator[None]:
    """Even without a database, Hypothesis keeps caches in the working folder."""
    with tempfile.TemporaryDirectory(prefix="kdtr-") as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
