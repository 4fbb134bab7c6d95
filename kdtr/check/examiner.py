"""Takes a case through all the calls that its profile asks for, and looks into a failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kdtr.check import kernel_profile, unusual
from kdtr.check.diagnosis import Evidence
from kdtr.check.history import History, shapes, with_other_contents
from kdtr.check.matching import Answer
from kdtr.check.names import unknown_names
from kdtr.check.record import Record
from kdtr.check.runner import Attempt, Result, attempt, missing_op, severity, size_of, worse
from kdtr.check.settings import Settings
from kdtr.check.targets.base import Target
from kdtr.check.targets.process import ProcessTarget
from kdtr.check.targets.saved import SavedOutputs
from kdtr.fixtures.bundles import USERS_OWN, Source
from kdtr.fixtures.op import Case, Golden
from kdtr.fixtures.profiles import mended, unusual_in
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade
from kdtr.spec import Call

# Suite 2's cases up to this size are all called twice. Of the rest, one for each set of options is.
MOST_REPEATED_BYTES = 1 << 17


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


def is_trivial(golden: Golden) -> bool:
    """Whether an array is empty, or each tree is only its root."""
    spec, arrays = golden.op.spec, golden.inputs | golden.outputs
    sizes = Call(spec, golden.inputs).sizes
    if ("N" in sizes or "N" in spec.derived) and sizes["N"] == 1:
        return True
    return any(not arrays[f.name].size for f in (*spec.inputs, *spec.outputs) if not f.optional)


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
        self._exercised: set[str] = set()  # the ops of which a case ran that is not trivial

    @property
    def unknown_ops(self) -> tuple[str, ...]:
        return unknown_names("op", self.target.ops, known_ops())

    def check(self, source: Source) -> tuple[Result, Outcome | None] | None:
        """A stored or standard case's result, or None if the profile leaves the case out."""
        if source.op.name not in self.target.ops:
            return missing_op(self.target, Result(source.op.name, source.name, Grade.SKIPPED)), None
        text = self.target.record(source.id) if isinstance(self.target, SavedOutputs) else ""
        record = Record.from_text(text, source.id) if text else None
        is_as_saved = record is not None and record.profile == self.settings.profile
        original = source.golden().under(self.settings.rule)
        if (golden := self._adapted(original, is_as_saved)) is None:
            return None
        outcome = self.examine(golden, lambda: self._adapted(source.golden()))
        if self.fails(outcome.result) and not (golden is original or self._history or is_as_saved):
            # Nothing says under which profile these outputs were made.
            other = self.examine(original)
            outcome = other if other.result.also or not self.fails(other.result) else outcome
        result = outcome.result
        if record:
            result = record.applied_to(result, source.op, self.settings.rule)
        if result.grade is not Grade.SKIPPED and result.op not in self._exercised:
            result = replace(result, trivial=is_trivial(golden))
            if not result.trivial:
                self._exercised.add(result.op)
        outcome = replace(outcome, reported=replace(outcome.reported, result=result))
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
        earlier, is_repeatable = None, True
        if self.fails(first.result) and first.result.borderline:
            pass  # a pass on another try could be luck, so there is nothing to look into
        elif self.fails(first.result):
            if self._history and again and (blamed := self._history.blame_earlier_case(first)):
                reported, earlier = replace(blamed[0], diagnosable=False), blamed[1]
                is_repeatable = False
            else:
                reported = self._explained(first)
        elif first.result.grade is not Grade.SKIPPED:
            reported = self._second_call(first)
            if is_repeatable := not self.fails(reported.result):
                reported = _worse(reported, self._as_a_kernel(first))
        if self._history and again and first.result.grade is not Grade.SKIPPED:
            self._history.add(golden, again)
        answer = self._witness(reported.unspoiled or reported) if reported.diagnosable else None
        known = [field.name for field in op.inputs]
        parameters = unknown_names("parameter", self.target.ops.get(op.name, ()), known)
        reported = reported.noting(unknown=parameters + first.result.unknown)
        is_repeatable = is_repeatable and not reported.result.borderline
        return Outcome(first, reported, earlier, is_repeatable, answer)

    def _witness(self, made: Attempt) -> Answer | None:
        if made.outputs is None:
            return None
        if self._evidence[0] != made.result.op:
            self._evidence = made.result.op, Evidence()
        return self._evidence[1].add(made.golden, made.outputs, made.result.grade)

    def _adapted(self, golden: Golden, is_as_saved: bool = False) -> Golden | None:
        if self._keeps_inputs and not is_as_saved and self.settings.profile == "realistic":
            is_kept = golden.about == USERS_OWN or all(kind.unused for kind in unusual_in(golden))
            return golden if is_kept else None
        return in_profile(golden, self.settings.profile)

    def _explained(self, failure: Attempt) -> Attempt:
        if not isinstance(self.target, SavedOutputs):
            return unusual.retried(failure, partial(attempt, self.target), self.fails)
        if failure.reply is None:
            return failure
        return unusual.guessed(failure, lambda case, reply: attempt(self.target, case, reply.copy))

    def _second_call(self, passed: Attempt) -> Attempt:
        """The worse of `passed` and a call on other contents of the same shapes."""
        golden = passed.golden
        op, kind = golden.op, (golden.op.name, frozenset(golden.inputs))
        is_small = golden.suite > 1 and size_of(golden) <= MOST_REPEATED_BYTES
        if self._history is None or (kind in self._repeated and not is_small):
            return passed
        if op.name not in self._cases:
            self._cases[op.name] = {(case.name, case.about): case for case in op.standard_cases()}
        other = with_other_contents(golden, self._cases[op.name].get((golden.name, golden.about)))
        other = other and in_profile(other, self.settings.profile)
        if other is None or shapes(other.inputs) != shapes(golden.inputs):
            return passed
        second = attempt(self.target, other)
        if second.result.grade is Grade.SKIPPED:
            return passed  # and the next case of this kind is called twice in its place
        second = _after("on a second call, with other contents", second)
        if not self.fails(second.result):
            self._repeated.add(kind)
            return _worse(passed, second)
        if second.result.borderline:
            return second
        if blamed := self._history.blame_first_call(second):
            return replace(blamed, diagnosable=False)
        return self._explained(second)

    def _as_a_kernel(self, passed: Attempt) -> Attempt:
        if self.settings.profile != "kernel":
            return passed
        untried, worst = [], passed
        for demand, make in kernel_profile.demands(self.target, passed):
            key = passed.result.op, demand
            if key in self._given_up:
                untried.append(f"{demand}, {self._given_up[key]}")
            elif (made := make()).result.grade is Grade.SKIPPED:
                untried.append(f"{demand}, {made.result.detail}")
            elif not self.fails(made.result):
                worst = _worse(worst, _after(f"on a further call ({demand})", made))
            elif made.result.borderline:
                return _after(f"on a further call ({demand})", made)
            else:
                # Otherwise a port that hangs on this would cost a timeout for every case.
                if self._history and not self._history.target.is_running:
                    self._given_up[key] = "which ended its process in an earlier case"
                made = made.noting(needs=f"a check of --profile kernel ({demand})", unusual=True)
                return replace(made, golden=passed.golden, diagnosable=False)
        return worst.noting(untried=tuple(untried))


def _after(occasion: str, made: Attempt) -> Attempt:
    return made.noting(detail=f"{occasion}: {made.result.detail}")


def _worse(one: Attempt, other: Attempt) -> Attempt:
    chosen = max(one, other, key=lambda each: severity(each.result))
    return replace(chosen, result=worse(one.result, other.result))
