"""The goldens as tests in a port's own pytest suite."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from kdtr.check.examiner import Examiner
from kdtr.check.formatting import describe_result, printable
from kdtr.check.report import Report, describe_declined, gaps_of
from kdtr.check.run import Run
from kdtr.check.runner import Result
from kdtr.check.selection import select
from kdtr.check.settings import Settings, refuse_unknown
from kdtr.check.targets.route import DEFAULT_TIMEOUT, Route
from kdtr.errors import InputError
from kdtr.files import StrPath
from kdtr.fixtures.bundles import Source
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade


def pytest_cases(
    *,
    impl: StrPath | None = None,
    command: str | None = None,
    outputs: StrPath | None = None,
    folder: StrPath | None = None,
    ops: Sequence[str] = (),
    cases: Sequence[str] = (),
    require: str | None = None,
    rule: str = Settings.rule,
    max_mass_lost: float | None = None,
    profile: str = Settings.profile,
    limit: Mapping[str, int] | Sequence[str] = (),
    strict: bool = False,
    save_outputs: StrPath | None = None,
    expected_failures: StrPath | None = None,
    seed: int | None = None,
    suite: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> type:
    """A class with one test for each case. Give it a name that starts with `Test`.

    The arguments are those of `kdtr check`; `command` is `--exec`, and `folder` is DIR.
    `limit` is a mapping such as `{"N": 128}`, or strings such as `"N=128"`.
    """
    import pytest

    route = Route.choose(impl, command, outputs)
    if isinstance(limit, Mapping):
        limit = [f"{name}={most}" for name, most in limit.items()]
    limit, ops, cases = ([each] if isinstance(each, str) else each for each in (limit, ops, cases))
    settings = Settings(
        route,
        require=require,
        timeout=timeout,
        rule=rule,
        max_mass_lost=max_mass_lost,
        profile=profile,
        limit=tuple(limit),
        strict=strict,
    )
    refuse_unknown("ops", ops, list(known_ops()))
    selection = select(_path(folder), seed, ops, cases, suite, _path(expected_failures))
    sources = selection.sources
    last_of = {source.op.name: source for source in sources}
    if idle := [op for op in ops if op not in last_of]:
        raise InputError(f"no case of {idle[0]} is selected")
    if selection.unmatched:
        raise InputError(f"stale expected failure {selection.unmatched[0]}: it matches no case")
    report = Report(route.value, settings.pass_line, max_mass_lost=max_mass_lost)
    run = Run(selection, settings, report, _path(save_outputs))

    class Cases:
        stack = ExitStack()
        examiner: Examiner
        results: dict[str, Result | None]

        @classmethod
        def setup_class(cls) -> None:
            cls.examiner, cls.results = cls.stack.enter_context(run.started()), {}

        @classmethod
        def teardown_class(cls) -> None:
            cls.stack.close()

        def sample(self, group: Sequence[Source]) -> Report:
            """Results of `group`, up to one that is not trivial.

            `-k` or xdist may have kept its other cases from this process, so they are run here.
            """
            found = []
            for source in sorted(group, key=lambda each: each.id not in self.results):
                if source.id not in self.results:
                    self.results[source.id], _ = self.examiner.check(source) or (None, None)
                if result := self.results[source.id]:
                    found.append(result)
                    if result.grade is not Grade.SKIPPED and not result.trivial:
                        break
            return replace(report, results=found)

        def fail_if_unjudged(self, case: Source) -> None:
            """pytest passes a run of skips, so the last test of an op, and of all, must not."""
            if case is last_of[op := case.op.name]:
                seen = self.sample([source for source in sources if source.op.name == op])
                if seen.ops_declined:
                    pytest.fail(describe_declined(op), pytrace=False)
                if op in ops and not seen.ran:
                    pytest.fail(f"ops names {op}, but no case of it ran", pytrace=False)
            if case is sources[-1] and not self.sample(sources).ran:
                pytest.fail("nothing was judged: every case was skipped", pytrace=False)

        @pytest.mark.parametrize("case", sources, ids=[source.id for source in sources])
        def test_case(self, case: Source) -> None:
            if case.op.name in ops and case.op.name not in self.examiner.target.ops:
                pytest.fail(f"ops names {case.op.name}, but the target has none", pytrace=False)
            result = self.results[case.id] = run.check(self.examiner, case)
            self.fail_if_unjudged(case)
            if result is None:
                pytest.skip("the realistic profile leaves it out")
            gaps = [f"{kind}: {each}" for kind, each in gaps_of(result)]
            gaps += [f"unknown {each}" for each in self.examiner.unknown_ops]
            if strict and gaps and not report.fails(result):
                pytest.fail(printable("\n".join(["strict, but this has:", *gaps])), pytrace=False)
            for name in result.unknown + self.examiner.unknown_ops:
                warnings.warn(printable(f"{result.op}: unknown {name}"), stacklevel=1)
            if result.grade is Grade.SKIPPED:
                pytest.skip(result.detail)
            if report.fails(result):
                if report.is_expected(result):
                    pytest.xfail(printable(result.detail))
                (result,) = self.examiner.diagnosed([result])
                pytest.fail(printable(describe_result(result)), pytrace=False)
            if report.is_expected(result):
                pytest.fail(printable(f"stale expected failure: {result.id} passed"), pytrace=False)

    return Cases


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
