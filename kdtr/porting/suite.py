"""The goldens as tests in a port's own pytest suite."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from kdtr.check.formatting import describe_result, printable
from kdtr.check.report import FAILED, Report
from kdtr.check.run import Run
from kdtr.check.runner import NO_VERDICT, Result
from kdtr.check.selection import select
from kdtr.check.settings import Settings, refuse_unknown
from kdtr.errors import InputError
from kdtr.files import StrPath
from kdtr.fixtures.bundles import Source
from kdtr.fixtures.registry import known_ops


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
    pin: Mapping[str, Any] | Sequence[str] = (),
    strict: bool = False,
    save_outputs: StrPath | None = None,
    expected_failures: StrPath | None = None,
    seed: int | None = None,
    suite: int | None = None,
    timeout: float = Settings.timeout,
) -> type:
    """A class with one test for each case. Give it a name that starts with `Test`.

    The arguments are those of `kdtr check`; `command` is `--exec`, and `folder` is DIR.
    `limit` is a mapping such as `{"N": 128}`, or strings such as `"N=128"`. So is `pin`:
    `{"q": "bfloat16", "page_size": [16, 64]}`, or `"page_size=16,64"`.
    """
    import pytest

    if isinstance(limit, Mapping):
        limit = [f"{name}={most}" for name, most in limit.items()]
    if isinstance(pin, Mapping):
        listed = {
            n: x if isinstance(x, Collection) and type(x) is not str else [x]
            for n, x in pin.items()
        }
        pin = [f"{name}={','.join(map(str, values))}" for name, values in listed.items()]
    limit, pin, ops, cases = ([x] if isinstance(x, str) else x for x in (limit, pin, ops, cases))
    impl, outputs = (None if each is None else str(each) for each in (impl, outputs))
    given: dict[str, Any] = locals() | {"limit": tuple(limit), "pin": tuple(pin)}
    settings = Settings(**{each.name: given[each.name] for each in fields(Settings)})
    refuse_unknown("ops", ops, list(known_ops()))
    selection = select(
        _path(folder), seed, ops, cases, suite, settings.pin, _path(expected_failures)
    )
    sources = selection.sources
    last_of = {source.op.name: source for source in sources}
    if idle := [op for op in ops if op not in last_of]:
        raise InputError(f"no case of {idle[0]} is selected")
    if selection.unmatched:
        raise InputError(f"stale expected failure {selection.unmatched[0]}: it matches no case")
    report = Report(settings)
    run = Run(selection, report, _path(save_outputs))
    stack, results = ExitStack(), dict[str, Result | None]()

    def fail(messages: Iterable[str]) -> None:
        if text := "\n".join(messages):
            pytest.fail(printable(text), pytrace=False)

    def sample(group: Iterable[Source]) -> Report:
        """Results of `group`, up to one that was judged and is not trivial.

        `-k` or xdist may have kept its other cases from this process, so they are run here.
        """
        seen = replace(report, results=[])
        for source in sorted(group, key=lambda each: each.id not in results):
            if source.id not in results:
                results[source.id] = run.check(source, save=False)
            if result := results[source.id]:
                seen.results.append(result)
                if replace(report, results=[result]).judged and not result.trivial:
                    break
        return seen

    class Cases:
        @classmethod
        def setup_class(cls) -> None:
            results.clear()
            stack.enter_context(run.started())

        @classmethod
        def teardown_class(cls) -> None:
            stack.close()

        @pytest.mark.parametrize("case", sources, ids=[source.id for source in sources])
        def test_case(self, case: Source) -> None:
            op = case.op.name
            if op in ops and op not in report.target_ops:
                fail([f"ops names {op}, but the port has none"])
            result = results[case.id] = run.check(case)
            # pytest passes a run of skips, so the last test of an op, and of all, must not.
            if case is last_of[op]:
                own = sample(source for source in sources if source.op.name == op)
                fail(own.no_verdict.values())
                if op in ops and not own.ran:
                    fail([f"ops names {op}, but no case of it ran"])
            if case is sources[-1] and not sample(sources).judged:
                fail(["nothing was judged: every case was skipped"])
            if result is None:
                pytest.skip(
                    "the pins leave it out"
                    if pin and profile != "realistic"
                    else "the realistic profile leaves it out"
                )
            for name in result.unknown + report.unknown_ops:
                warnings.warn(printable(f"{op}: unknown {name}"), stacklevel=1)
            alone = replace(report, results=[result])
            if alone.failures:
                fail([describe_result(run.diagnosed(result))])
            is_blocking = result.cause == NO_VERDICT
            fail(each.message for each in alone.problems if is_blocking or each.status == FAILED)
            if alone.excused:
                pytest.xfail(printable(result.detail))
            if not alone.ran:
                pytest.skip(result.detail)

    return Cases


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
