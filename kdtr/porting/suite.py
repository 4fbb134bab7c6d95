"""The goldens as tests in a port's own pytest suite."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from kdtr.check.examiner import Examiner
from kdtr.check.formatting import describe_result, printable
from kdtr.check.report import Report, gaps_of
from kdtr.check.saving import checked, refuse_as_destination
from kdtr.check.selection import ops_named, read_expected_failures, select, unmatched, whole_suite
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
    saved = None if save_outputs is None else Path(save_outputs)
    if saved:
        refuse_as_destination(saved, route)
    refuse_unknown("ops", ops, list(known_ops()))
    home = None if folder is None else Path(folder)
    every_case = whole_suite(home, seed, () if expected_failures else ops_named(ops, cases))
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
        examiner: Examiner

        @classmethod
        def setup_class(cls) -> None:
            target = cls.stack.enter_context(route.open(timeout))
            cls.examiner = Examiner(target, settings, report.fails, stored=home is not None)

        @classmethod
        def teardown_class(cls) -> None:
            cls.stack.close()

        @pytest.mark.parametrize("case", sources, ids=[source.id for source in sources])
        def test_case(self, case: Source) -> None:
            if case.op.name in ops and case.op.name not in self.examiner.target.ops:
                pytest.fail(f"ops names {case.op.name}, but the target has none", pytrace=False)
            result = checked(self.examiner, case, home, seed, saved)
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
