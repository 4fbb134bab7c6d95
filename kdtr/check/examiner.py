"""Takes a case through all the calls that its profile asks for, and looks into a failure."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from kdtr.check import kernel_profile, unusual
from kdtr.check.history import History, shapes, with_other_contents, with_other_scalar
from kdtr.check.locate import Found, Locator
from kdtr.check.matching import Answer
from kdtr.check.rounding import retried
from kdtr.check.runner import (
    NO_VERDICT,
    Attempt,
    Need,
    Result,
    attempt,
    severity,
    size_of,
    unknown_names,
    worse,
)
from kdtr.check.settings import RULES, Settings
from kdtr.check.targets.base import Target
from kdtr.check.targets.process import ProcessTarget
from kdtr.check.targets.saved import SavedOutputs
from kdtr.errors import InputError
from kdtr.fixtures.bundles import Source
from kdtr.fixtures.op import Golden
from kdtr.fixtures.pins import as_texts, lacking, off_pins, pinned, values_in
from kdtr.fixtures.profiles import sanitized, unusual_in
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade
from kdtr.spec import Call

# Suite 2's cases up to this size are all called twice. Of the rest, one for each set of options is.
MOST_REPEATED_BYTES = 1 << 17
# For each set of options, so many cases are searched for one whose answer a scalar changes.
SCALAR_TRIES = 3
_UNSANITIZED = (
    "the answer fails, but perhaps only because this golden has input that no engine sends; "
    "answer the goldens of `kdtr gen --profile realistic`"
)


@dataclass(frozen=True)
class Outcome:
    result: Result
    first: Attempt  # the plain call on the case's own inputs
    deciding: Attempt  # the call that decided the result
    earlier: Golden | None = None  # a case after which it fails, if it passes alone
    is_repeatable: bool = True  # whether examining it again, after other cases, would fail too
    answer: Answer | None = None  # what to diagnose


def in_profile(golden: Golden | None, profile: str) -> Golden | None:
    """The case as that profile has it, or None if it leaves it out."""
    if golden is None or profile != "realistic" or golden.is_users_own:
        return golden
    clean, op = sanitized(golden), golden.op
    return None if clean and off_pins(op, clean.inputs) > off_pins(op, golden.inputs) else clean


def is_trivial(golden: Golden) -> bool:
    """Whether an array is empty, or each tree is only its root."""
    spec, arrays = golden.op.spec, golden.inputs | golden.outputs
    sizes = Call(spec, golden.inputs).sizes
    if ("N" in sizes or "N" in spec.derived) and sizes["N"] == 1:
        return True
    return any(not arrays[f.name].size for f in (*spec.inputs, *spec.outputs) if not f.optional)


class Examiner:
    def __init__(self, target: Target, settings: Settings) -> None:
        self.target, self.settings, self._fails = target, settings, settings.fails
        self._history = History(target, self._fails) if isinstance(target, ProcessTarget) else None
        self._repeated: set[object] = set()
        self._scalar_tries = Counter[object]()
        self._cases = cache(lambda op: {c.name: c for c in known_ops()[op].standard_cases()})
        self._given_up: set[tuple[str, str]] = set()
        self._latest: tuple[str, Locator] | None = None  # ops run one after another

    def check(self, source: Source, is_stored: bool) -> Outcome | None:
        """None if the profile or the pins leave the case out."""
        settings, profile, target = self.settings, self.settings.profile, self.target
        op = pinned(source.op, settings.pin)
        record = target.record(source.id) if isinstance(target, SavedOutputs) else None
        if record and (saved := record.result.pins) != as_texts(op.pins):
            flags = " ".join(f"--pin {each}" for each in saved) or "no --pin"
            raise InputError(f"the answer to {source.id} was saved with {flags}: pass the same")
        dropped = lacking(op, target.ops[op.name]) if source.around else ()
        dropped = record.result.dropped if record else dropped

        def made() -> Golden | None:
            golden = source.made(dropped)
            return golden and replace(golden, op=op.under(settings.rule))

        if not (original := made()) or not (golden := in_profile(original, profile)):
            return None
        outcome = self.examine(golden, lambda: in_profile(made(), profile))
        outcome = replace(outcome, result=replace(outcome.result, dropped=dropped))
        if not isinstance(target, SavedOutputs):
            return outcome
        may_be_unsanitized = golden is not original and not (record and record.profile == profile)
        if may_be_unsanitized and self._fails(outcome.result):
            other = self.examine(original)
            if is_stored or other.result.also or not self._fails(other.result):
                outcome = other
        result = outcome.result
        if record:
            result = record.applied_to(result, source.op, self.settings.rule)
        is_in_doubt = may_be_unsanitized and is_stored and self._fails(result)
        if is_in_doubt and not all(kind.unused for kind in unusual_in(original)):
            skip = Result(result.op, result.case, Grade.SKIPPED, _UNSANITIZED, cause=NO_VERDICT)
            return replace(outcome, result=skip, answer=None)
        return replace(outcome, result=result)

    def diagnosed(self, result: Result, answer: Answer | None) -> Result:
        """For a result of the latest op. It is best to ask once all its cases have run."""
        evidence = self._locator(result.op).evidence
        if answer is None or answer.grade is not result.grade:
            answer = evidence.smallest(result.symptom)
        found = evidence.diagnose(answer, passed=not self._fails(result))
        return replace(result, diagnoses=found)

    def located(self, failure: Result, shrunk: Attempt | None = None) -> Found:
        """For a failure of the latest op, and all of its kin."""
        return self._locator(failure.op).locate(failure, shrunk)

    def examine(self, golden: Golden, again: Callable[[], Golden | None] | None = None) -> Outcome:
        """With `again`, which makes the golden anew, state from earlier calls is looked for."""
        op, history = golden.op, self._history
        if excess := self.settings.excess(op, golden.inputs):
            skip = Result(op.name, golden.name, Grade.SKIPPED, excess, golden.about)
            skip = replace(skip, pins=as_texts(op.pins))
            return Outcome(skip, Attempt(golden, skip), Attempt(golden, skip))
        if history and not history.target.is_running:
            history.calls.clear()
        first = made = attempt(self.target, golden)
        earlier, is_repeatable = None, True
        if self.settings.passes(first.result):
            made = self._second_call(first)
            if history and not self._fails(made.result):
                made = self._stale_scalar(golden, history) or made
            if is_repeatable := not self._fails(made.result):
                made = _worse(made, self._as_a_kernel(first))
        # If a failure is borderline, a pass on another try could be luck and would explain nothing.
        elif self._fails(first.result) and not first.result.borderline:
            if history and again and (blamed := history.blame_earlier_case(first)):
                (made, earlier), is_repeatable = blamed, False
            else:
                made = unusual.explained(first, self.target, self.settings)
        if history:
            made = retried(made, self.target, self.target.call)
        if history and again and first.result.grade is not Grade.SKIPPED:
            history.add(golden, again)
        known = [*(field.name for field in op.inputs), *op.spec.type_options]
        unknown = unknown_names("parameter", self.target.ops[op.name], known) + first.result.unknown
        result = replace(made.result, unknown=unknown, trivial=is_trivial(golden))
        result = replace(result, rules=self._rules_passed(made), pins=as_texts(op.pins))
        traits = {name: [x] for name, x in values_in(op.spec, golden.inputs).items()}
        result = replace(result, traits=as_texts(traits))
        is_repeatable = is_repeatable and not result.borderline
        answer = self._locator(op.name).add(made)
        return Outcome(result, first, made, earlier, is_repeatable, answer)

    def _locator(self, op: str) -> Locator:
        if self._latest is None or self._latest[0] != op:
            self._latest = op, Locator(self.target, self.settings)
        return self._latest[1]

    def _rules_passed(self, made: Attempt) -> tuple[str, ...]:
        """Each `--rule` under which a failure would pass."""
        op, result = known_ops().get(made.result.op), made.result
        if not (op and made.outputs and result.grade is Grade.VALID and self._fails(result)):
            return ()
        rules = []
        for rule in RULES if op.judges_by_rule else ():
            golden = replace(made.golden, op=replace(op, pins=made.golden.op.pins).under(rule))
            if not self._fails(attempt(self.target, golden, lambda: made.reply or {}).result):
                rules.append(rule)
        return tuple(rules)

    def _second_call(self, passed: Attempt) -> Attempt:
        """The worse of `passed` and a call on other contents of the same shapes."""
        golden = passed.golden
        op, kind = golden.op, (golden.op.name, frozenset(golden.inputs))
        is_small = golden.suite > 1 and size_of(golden) <= MOST_REPEATED_BYTES
        if self._history is None or (kind in self._repeated and not is_small):
            return passed
        # A user's own case may have a standard one's name.
        case = None if op.pins or golden.is_users_own else self._cases(op.name).get(golden.name)
        other = with_other_contents(golden, case)
        other = other and in_profile(other, self.settings.profile)
        if other is None or shapes(other.inputs) != shapes(golden.inputs):
            return passed
        second = attempt(self.target, other)
        if second.result.grade is Grade.SKIPPED:
            return passed  # and the next case of this kind is called twice in its place
        second = _after("with other contents of the same shapes", second)
        if not self._fails(second.result):
            self._repeated.add(kind)
            return _worse(passed, second)
        if second.result.borderline:
            return second
        if blamed := self._history.blame_first_call(second):
            return blamed.noting(detail=f"on a second call, {blamed.result.detail}")
        return unusual.explained(second, self.target, self.settings)

    def _stale_scalar(self, golden: Golden, history: History) -> Attempt | None:
        """A call with another value of one scalar that fails, but passes in a fresh process.

        One changes at a time, since a port may key its plans by all but one. A value that fails in
        a fresh process too is no part of the selected cases, and the port may not be built for it.
        """
        for name in (name for name, array in golden.inputs.items() if array.ndim == 0):
            key = golden.op.name, name
            kind = key, frozenset(golden.inputs)
            if key in self._given_up or self._scalar_tries[kind] >= SCALAR_TRIES:
                continue
            self._scalar_tries[kind] += 1
            if (other := self._changed_by(name, golden)) is None:
                continue
            made = attempt(self.target, other)
            if made.result.grade is not Grade.SKIPPED:
                self._scalar_tries[kind] = SCALAR_TRIES
            if self._fails(made.result):
                if blamed := history.blame_first_call(made):
                    return _after(f"on a further call, with {name} {other.inputs[name]}", blamed)
                self._given_up.add(key)
        return None

    def _changed_by(self, scalar: str, golden: Golden) -> Golden | None:
        """The case with another value that the run allows, for which the old answer fails."""
        for other in with_other_scalar(golden, scalar):
            is_allowed = not self.settings.excess(other.op, other.inputs)
            if is_allowed and in_profile(other, self.settings.profile) is other:
                stale = attempt(self.target, other, lambda: golden.outputs)
                if self._fails(stale.result):
                    return other
        return None

    def _as_a_kernel(self, passed: Attempt) -> Attempt:
        if self.settings.profile != "kernel":
            return passed
        untried, worst = [], passed
        for demand, make in kernel_profile.demands(self.target, passed):
            key = passed.result.op, demand
            if key in self._given_up:
                untried.append(f"{demand}, which ended the port's process in an earlier case")
            elif (made := make()).result.grade is Grade.SKIPPED:
                untried.append(f"{demand}, {made.result.detail}")
            elif not self._fails(made.result):
                worst = _worse(worst, _after(f"on a further call ({demand})", made))
            elif made.result.borderline:
                return _after(f"on a further call ({demand})", made)
            else:
                # Otherwise a port that hangs on this would cost a timeout for every case.
                if self._history and not self._history.target.is_running:
                    self._given_up.add(key)
                made = made.noting(need=Need.KERNEL_CHECK, needed=(demand,))
                return replace(made, golden=passed.golden)
        return worst.noting(untried=tuple(untried))


def _after(occasion: str, made: Attempt) -> Attempt:
    return made.noting(detail=f"{occasion}: {made.result.detail}")


def _worse(one: Attempt, other: Attempt) -> Attempt:
    chosen = max(one, other, key=lambda each: severity(each.result))
    return replace(chosen, result=worse(one.result, other.result))
