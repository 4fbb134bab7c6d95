"""A seeded Hypothesis sweep over an op's strategies, which shrinks the failures that it finds."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.strategies import SearchStrategy

from kdtr.check.examiner import Examiner, Outcome, is_trivial
from kdtr.check.locate.plain import digest
from kdtr.check.runner import (
    NO_VERDICT,
    Result,
    missing_op,
    not_taken,
    size_of,
    without_numbers,
    worse,
)
from kdtr.errors import InputError
from kdtr.fixtures.op import Arrays, Golden, Op
from kdtr.fixtures.pinned_cases import refuse_impossible
from kdtr.fixtures.pins import lacking
from kdtr.fixtures.profiles import sanitized_inputs
from kdtr.fixtures.strategies import all_strategies
from kdtr.fixtures.verdict import Grade

SHRINK_SECONDS = 30.0
_DIAGNOSED = 3  # inexact passes to diagnose for each strategy; a diagnosis is slow
_MOST_REMEMBERED_BYTES = 1 << 18  # of an example that is kept, in case a later one fails after it

# A draw that gives no example is a miss. A large one takes longer, so it counts as several.
_BYTES_PER_MISS = 1 << 20
_MISSES_PER_TURN = 100  # then the other strategies, which may suit the target better, go on
_MISSES_PER_EXAMPLE = 400  # a strategy that needs more is given up


@dataclass(frozen=True)
class Finding:
    result: Result
    goldens: list[Golden]  # the failure comes last, after any case that it needs
    returned: Arrays | None  # the target's answer to those inputs, unless a later call failed


class _Mismatch(Exception):
    """Tells Hypothesis that an example failed."""


class _EndOfTurn(BaseException):
    """Not an `Exception`, so that Hypothesis lets it through instead of shrinking it."""


@dataclass
class Sweep:
    """One op's sweep, and what its strategies share."""

    examiner: Examiner
    op: Op
    seed: int = 0
    keep_going: bool = False
    on_example: Callable[[], None] = lambda: None
    ran: int = 0
    trivial: int = 0  # of those that ran
    seen: set[int] = field(default_factory=set)  # hashes of inputs
    symptoms: set[object] = field(default_factory=set)  # of the findings so far
    refused: int = 0  # draws outside the limits, the profile or the target's options
    declined: Counter[str] = field(default_factory=Counter)  # draws, by the kind of reason
    reasons: dict[str, str] = field(default_factory=dict)  # the first of each kind
    draws: list[Result] = field(default_factory=list)  # declined ones too, to suggest pins from

    @property
    def lacks(self) -> tuple[str, ...]:
        """The options that the target does not take."""
        return lacking(self.op, self.examiner.target.ops[self.op.name])

    def run(self, examples: int) -> Iterator[Result | Finding]:
        """Run `examples` from the op's strategies, up to the first failure or past them all.

        Gives results that count each strategy's examples by grade, the smallest failure that was
        found for each cause, and a skip of no examples for each thing that the target doesn't take.
        """
        if self.op.name not in self.examiner.target.ops:
            yield missing_op(self.op.name, "stress", examples)
            return
        refuse_impossible(self.op, self.lacks)
        with _temporary_hypothesis_home():
            searches = [_Search(self, *x) for x in all_strategies(self.op, self.lacks).items()]
            yield from map(self._confirm, self._take_turns(searches, examples))
        for search in searches:
            yield from search.tallies.values()
        skip = Result(self.op.name, "stress", Grade.SKIPPED, examples=0)
        if self.lacks:
            yield replace(skip, detail=not_taken(self.op, self.lacks))
        for kind, count in self.declined.items():
            yield replace(skip, detail=f"{self.reasons[kind]} ({count:,} of the draws)")
        refused = self.declined.total() + self.refused
        if not self.symptoms and self.ran < min(examples, refused):
            detail = (
                f"only {self.ran:,} of {examples:,} examples ran, since the port does not take "
                f"{refused:,} other draws; `kdtr check` judges the cases that it takes, and "
                "suggests values for --pin"
            )
            yield replace(skip, detail=detail, cause=NO_VERDICT)

    def _take_turns(self, searches: list["_Search"], examples: int) -> Iterator[Outcome]:
        """Each strategy gets an equal share of the examples that the earlier turns have left."""
        while searches:
            for done, search in enumerate(searches):
                if self.ran >= examples:
                    return
                search.take_turn(-((self.ran - examples) // (len(searches) - done)))
                if search.smallest:
                    yield search.smallest
                    if not self.keep_going:
                        return
            searches = [search for search in searches if not search.is_spent]

    def _confirm(self, failure: Outcome) -> Finding:
        """Retry a failure, and name it by its inputs' hash so that saving it replaces no other."""
        golden, result, fails = failure.first.golden, failure.result, self.examiner.settings.fails
        name = f"{golden.name}-{digest(golden)}"
        if failure.is_repeatable:
            if fails(self.examiner.examine(golden).result):
                location = self.examiner.located(result, failure.deciding).location
                result = self.examiner.diagnosed(replace(result, location=location), failure.answer)
            else:
                flaky = f"{result.detail} (flaky: it passed on a second try)"
                result = replace(result, detail=flaky)
        # A folder's cases run in the order of their file names, in which this one comes first.
        before = [replace(failure.earlier, name=f"{name}-earlier")] if failure.earlier else []
        result = replace(result, case=name, after=tuple(each.id for each in before))
        returned = failure.first.outputs if fails(failure.first.result) else None
        return Finding(result, [*before, replace(golden, name=name)], returned)


@dataclass
class _Search:
    """One strategy's part in a sweep."""

    sweep: Sweep
    name: str
    strategy: SearchStrategy[Arrays]
    tallies: dict[object, Result] = field(default_factory=dict)
    turns: int = 0
    ran: int = 0
    inexact: int = 0
    misses: int = 0
    most_misses: int = 0  # at which this turn ends
    is_spent: bool = False
    smallest: Outcome | None = None  # of this turn's failures
    deadline: float = 0.0

    def take_turn(self, examples: int) -> None:
        """Run that many new examples, unless one fails or too many draws miss."""

        @hypothesis.seed(f"{self.sweep.seed}:{self.sweep.op.name}/{self.name}{'+' * self.turns}")
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(self.strategy)
        def attempt(inputs: Arrays) -> None:
            # Raised in one place, since Hypothesis tells failures apart by their place.
            if self._fails(inputs):
                raise _Mismatch

        goal, self.turns = self.ran + examples, self.turns + 1
        self.smallest, self.most_misses = None, self.misses + _MISSES_PER_TURN
        try:
            with suppress(_Mismatch, _EndOfTurn, Unsatisfiable):
                attempt()
        except Flaky:
            if self.smallest is None:  # then the strategy is at fault, not the target
                raise
        is_exhausted = self.ran < goal and self.misses < self.most_misses and not self.smallest
        self.is_spent = is_exhausted or self.misses >= _MISSES_PER_EXAMPLE * (self.ran + 1)

    def _miss(self, inputs: Arrays) -> NoReturn:
        self.misses += 1 + sum(array.nbytes for array in inputs.values()) // _BYTES_PER_MISS
        if self.misses >= self.most_misses and not self.smallest:
            raise _EndOfTurn
        hypothesis.reject()

    def _golden(self, drawn: Arrays) -> Golden | None:
        """The draw without the options that the target lacks, if the run's settings allow that."""
        settings, op = self.sweep.examiner.settings, self.sweep.op
        kept = self.sweep.op.spec.without(self.sweep.lacks, drawn)
        is_cut = len(kept) < len(drawn)
        # Without an option such as `window`, the op may read slots that the draw filled with NaN.
        kinds = [k for k in op.unusual if settings.profile == "realistic" or (is_cut and k.unused)]
        about = f"Found by the {self.name} strategy with seed {self.sweep.seed}."
        try:
            inputs = sanitized_inputs(op, kept, kinds)
            if inputs is None or settings.excess(op, inputs):
                return None
            golden = op.golden(f"stress-{self.name}", about, inputs)
            return None if op.pins and golden.reads_unused else golden
        except InputError:
            if not is_cut and not op.pins:
                raise
            return None  # the rest needs such an option, as an fp8 cache needs its scales

    def _fails(self, drawn: Arrays | None) -> bool:
        sweep, examiner = self.sweep, self.sweep.examiner
        if self.smallest and time.monotonic() >= self.deadline:
            raise _EndOfTurn
        if drawn is None:
            sweep.refused += 1
            self._miss({})
        golden = self._golden(drawn := sweep.op.typed(drawn))
        if golden is None:
            sweep.refused += 1
            self._miss(drawn)
        if self.smallest:
            return self._shrink(self.smallest, examiner.examine(golden))
        key = hash(tuple((n, a.shape, hash(a.tobytes())) for n, a in golden.inputs.items()))
        trivial, is_choosy = is_trivial(golden), sweep.declined or sweep.refused
        # A target that takes nothing else must not make up its count with trivial examples.
        is_filler = trivial and is_choosy and 2 * sweep.trivial >= sweep.ran
        if is_filler or key in sweep.seen:
            self._miss(drawn)
        sweep.seen.add(key)
        kept = golden if size_of(golden) <= _MOST_REMEMBERED_BYTES else None
        outcome = examiner.examine(golden, lambda: kept)
        sweep.draws.append(result := outcome.result)
        if result.grade is Grade.SKIPPED:
            sweep.declined[kind := without_numbers(result.detail)] += 1
            sweep.reasons.setdefault(kind, result.detail)
            self._miss(drawn)
        self.ran += 1
        sweep.ran += 1
        sweep.trivial += trivial
        if examiner.settings.fails(result) and result.symptom not in sweep.symptoms:
            sweep.symptoms.add(result.symptom)
            self.smallest = outcome
            self.deadline = time.monotonic() + SHRINK_SECONDS
            if not outcome.is_repeatable:
                raise _EndOfTurn
            return True
        if result.grade in (Grade.OPTIMAL, Grade.VALID) and not examiner.settings.fails(result):
            self.inexact += 1
            if self.inexact <= _DIAGNOSED:
                result = examiner.diagnosed(result, outcome.answer)
        self._count(result)
        return False

    def _shrink(self, smallest: Outcome, outcome: Outcome) -> bool:
        """A failure must not shrink into one that needs other input, or that has been found."""
        result, known = outcome.result, smallest.result
        same = (result.need, result.needed) == (known.need, known.needed) and outcome.is_repeatable
        same = same and (result.symptom == known.symptom or not self.sweep.keep_going)
        failed = same and self.sweep.examiner.settings.fails(result)
        if failed and result.size <= known.size:
            self.smallest = outcome
        return failed

    def _count(self, result: Result) -> None:
        fails = self.sweep.examiner.settings.fails(result)
        key = result.symptom if fails else (result.grade, result.diagnoses)
        tally = self.tallies.get(key) or replace(result, examples=0)
        both = replace(worse(tally, result), about="", trivial=tally.trivial and result.trivial)
        self.tallies[key] = replace(both, examples=tally.examples + 1)
        self.sweep.on_example()


@contextmanager
def _temporary_hypothesis_home() -> Iterator[None]:
    """Even without a database, Hypothesis keeps caches in the working folder."""
    with tempfile.TemporaryDirectory(prefix="kdtr-") as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
