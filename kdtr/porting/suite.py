"""The goldens as tests in a port's own pytest suite."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdtr.check.formatting import describe_result, printable
from kdtr.check.report import Report
from kdtr.check.runner import run_case
from kdtr.check.selection import read_expected_failures, select, unmatched, whole_suite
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
    expected_failures: StrPath | None = None,
    seed: int | None = None,
    suite: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> type:
    """A class with one test for each case. Give it a name that starts with `Test`.

    The arguments are those of `kdtr check`; `command` is `--exec`, and `folder` is DIR.
    """
    import pytest

    route = Route.choose(impl, command, outputs)
    settings = Settings(
        route, require=require, timeout=timeout, rule=rule, max_mass_lost=max_mass_lost
    )
    ops, cases = ([each] if isinstance(each, str) else each for each in (ops, cases))
    refuse_unknown("ops", ops, list(known_ops()))
    home = None if folder is None else Path(folder)
    every_case = whole_suite(home, seed)
    sources = select(every_case, ops, cases, home, suite)
    if idle := [op for op in ops if all(source.op.name != op for source in sources)]:
        raise InputError(f"no case of {idle[0]} is selected")
    entries = read_expected_failures(Path(expected_failures)) if expected_failures else []
    if stale := unmatched(entries, every_case):
        raise InputError(f"stale expected failure {stale[0]}: it matches no case")
    report = Report(
        route.value, settings.pass_line, expected_failures=entries, max_mass_lost=max_mass_lost
    )

    class Cases:
        stack = ExitStack()
        target: Any

        @classmethod
        def setup_class(cls) -> None:
            cls.target = cls.stack.enter_context(route.open(timeout))

        @classmethod
        def teardown_class(cls) -> None:
            cls.stack.close()

        @pytest.mark.parametrize("case", sources, ids=[source.id for source in sources])
        def test_case(self, case: Source) -> None:
            if case.op.name in ops and case.op.name not in self.target.ops:
                pytest.fail(f"ops names {case.op.name}, but the target has none", pytrace=False)
            result = run_case(self.target, case.golden().under(rule), diagnose=True)
            if result.grade is Grade.SKIPPED:
                pytest.skip(result.detail)
            if report.fails(result):
                if report.is_expected(result):
                    pytest.xfail(printable(result.detail))
                replay = settings.replay([result.id], home, seed)
                text = describe_result(replace(result, replay=replay))
                pytest.fail(printable(text), pytrace=False)
            if report.is_expected(result):
                pytest.fail(printable(f"stale expected failure: {result.id} passed"), pytrace=False)

    return Cases
