"""Takes a case through all the calls that its profile asks for, and looks into a failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kdtr.check import kernel_profile, unusual
from kdtr.check.diagnosis import Evidence
from kdtr.check.history import EARLIER_CALL, History, shapes, with_other_contents
from kdtr.check.matching import Answer
from kdtr.check.names import unknown_names
from kdtr.check.runner import Attempt, Result, attempt, missing_op, size_of
from kdtr.check.settings import Settings
from kdtr.check.targets.base import Target
from kdtr.check.targets.process import ProcessTarget
from kdtr.check.targets.saved import SavedOutputs
from kdtr.fixtures.bundles import USERS_OWN, Source
from kdtr.fixtures.op import Case, Golden
from kdtr.fixtures.profiles import mended, unusual_in
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade

# Suite 2's cases up to this size are all called twice. Of the rest, one for each set of options is.
MOST_REPEATED_BYTES = 1 << 17
_KERNELS_ONLY = "what only a kernel owes"


@dataclass(frozen=True)
class Outcome:
    first: Attempt  # the plain call on the case's own inputs
    reported: Attempt  # the call that decided its result
    earlier: Golden | None = None  # a case after which it fails, if it passes alone
    is_repeatable: bool = True  # whether examining it again, after other cases, would fail too
    answer: Answer | None = None  # what to diagnose

    @property
    def result(self) -> Result:
        return self.reported.result


def in_profile(golden: Golden, profile: str) -> Golden | None:
    """The case as that profile has it, or None if it leaves it out."""
    return mended(golden) if profile == "realistic" and golden.about != USERS_OWN else golden


class Examiner:
    """`stored` says that the goldens come from files, which saved outputs must then answer."""

    def __init__(
        self,
        target: Target | SavedOutputs,
        settings: Settings,
        fails: Callable[[Result], bool],
        stored: bool = False,
    ) -> None:
        self.target, self.settings, self.fails = target, settings, fails
        self._keeps_inputs = stored and isinstance(target, SavedOutputs)
        self._history = History(target, fails) if isinstance(target, ProcessTarget) else None
        self._repeated: set[object] = set()
        self._cases: dict[str, dict[tuple[str, str], Case]] = {}
        self._given_up: dict[tuple[str, str], str] = {}
        self._evidence = "", Evidence()  # of the latest op only, since ops run one after another
        self._undiagnosed: dict[str, Answer] = {}

    @property
    def unknown_ops(self) -> tuple[str, ...]:
        return unknown_names("op", self.target.ops, known_ops())

    def check(self, source: Source) -> tuple[Result, Outcome | None] | None:
        """A stored or standard case's result, or None if the profile leaves the case out."""
        if source.op.name not in self.target.ops:
            return missing_op(self.target, Result(source.op.name, source.name, Grade.SKIPPED)), None
        original = source.golden().under(self.settings.rule)
        if (golden := self._adapted(original)) is None:
            return None
        outcome = self.examine(golden, lambda: self._adapted(source.golden()))
        if self.fails(outcome.result) and golden is not original and self._history is None:
            # Nothing says under which profile saved outputs were made.
            other = self.examine(original)
            outcome = other if other.result.also or not self.fails(other.result) else outcome
        if outcome.answer:
            self._undiagnosed[outcome.result.id] = outcome.answer
        return outcome.result, outcome

    def diagnosed(self, results: Sequence[Result]) -> list[Result]:
        """Results of `check` for the latest op. It is best to ask once all its cases have run."""
        found = {
            each.id: self.diagnose(each, self._undiagnosed.pop(each.id, None))
            for each in sorted(results, key=lambda each: each.size)
        }
        return [replace(each, diagnoses=found[each.id].diagnoses) for each in results]

    def diagnose(self, result: Result, answer: Answer | None) -> Result:
        found = self._evidence[1].diagnose(answer, passed=not self.fails(result))
        return replace(result, diagnoses=found)

    def examine(
        self,
        golden: Golden,
        again: Callable[[], Golden | None] | None = None,
    ) -> Outcome:
        """With `again`, which makes the golden anew, state from earlier calls is looked for."""
        op = golden.op
        if excess := self.settings.excess(op, golden.inputs):
            skip = Attempt(
                golden, Result(op.name, golden.name, Grade.SKIPPED, excess, golden.about)
            )
            return Outcome(skip, skip)
        if self._history:
            self._history.before_a_call()
        first = reported = attempt(self.target, golden)
        earlier = second = blamed = None
        if self.fails(first.result) and first.result.borderline:
            pass  # a pass on another try could be luck, so there is nothing to look into
        elif self.fails(first.result):
            blamed = self._history.blame_earlier_case(first) if self._history and again else None
            reported, earlier = blamed or (self._explained(first), None)
        elif first.result.grade is not Grade.SKIPPED:
            reported = (second := self._second_call(golden)) or self._as_a_kernel(first)
        if self._history and again and first.result.grade is not Grade.SKIPPED:
            self._history.add(golden, again)
        # No known bug explains an answer that a layout or stale state has made.
        is_plain = not reported.result.needs.startswith((EARLIER_CALL, _KERNELS_ONLY))
        answer = self._witness(reported.unspoiled or reported) if is_plain else None
        known = [field.name for field in op.inputs]
        parameters = unknown_names("parameter", self.target.ops.get(op.name, ()), known)
        reported = reported.noting(unknown=parameters + first.result.unknown)
        is_repeatable = not (second or blamed or reported.result.borderline)
        return Outcome(first, reported, earlier, is_repeatable, answer)

    def _witness(self, made: Attempt) -> Answer | None:
        if made.outputs is None:
            return None
        if self._evidence[0] != made.result.op:
            self._evidence = made.result.op, Evidence()
        return self._evidence[1].add(made.golden, made.outputs, made.result.grade)

    def _adapted(self, golden: Golden) -> Golden | None:
        if self._keeps_inputs and self.settings.profile == "realistic":
            is_kept = golden.about == USERS_OWN or all(kind.unused for kind in unusual_in(golden))
            return golden if is_kept else None
        return in_profile(golden, self.settings.profile)

    def _explained(self, failure: Attempt) -> Attempt:
        if not isinstance(self.target, SavedOutputs):
            return unusual.retried(failure, partial(attempt, self.target), self.fails)
        if failure.reply is None:
            return failure
        return unusual.guessed(failure, lambda case, reply: attempt(self.target, case, reply.copy))

    def _second_call(self, golden: Golden) -> Attempt | None:
        """A failure on other contents of the same shapes, if there is one."""
        op, kind = golden.op, (golden.op.name, frozenset(golden.inputs))
        is_small = golden.suite > 1 and size_of(golden) <= MOST_REPEATED_BYTES
        if self._history is None or (kind in self._repeated and not is_small):
            return None
        if op.name not in self._cases:
            self._cases[op.name] = {(case.name, case.about): case for case in op.standard_cases()}
        other = with_other_contents(golden, self._cases[op.name].get((golden.name, golden.about)))
        other = other and in_profile(other, self.settings.profile)
        if other is None or shapes(other.inputs) != shapes(golden.inputs):
            return None
        second = attempt(self.target, other)
        if not self.fails(second.result):
            self._repeated.add(kind)
            return None
        second = second.noting(
            detail=f"on a second call, with other contents: {second.result.detail}"
        )
        if second.result.borderline:
            return second
        return self._history.blame_first_call(second) or self._explained(second)

    def _as_a_kernel(self, passed: Attempt) -> Attempt:
        if self.settings.profile != "kernel":
            return passed
        untried = []
        for demand, make in kernel_profile.demands(self.target, passed):
            key = passed.result.op, demand
            if key in self._given_up:
                untried.append(f"{demand}, {self._given_up[key]}")
            elif (made := make()).result.grade is Grade.SKIPPED:
                untried.append(f"{demand}, {made.result.detail}")
            elif self.fails(made.result) and made.result.borderline:
                return made.noting(detail=f"on a further call ({demand}): {made.result.detail}")
            elif self.fails(made.result):
                # Otherwise a port that hangs on this would cost a timeout for every case.
                if self._history and not self._history.target.is_running:
                    self._given_up[key] = "which ended its process in an earlier case"
                needs = f"{_KERNELS_ONLY} ({demand})"
                return replace(made.noting(needs=needs, unusual=True), golden=passed.golden)
        return passed.noting(untried=tuple(untried))
