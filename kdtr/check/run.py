"""Takes the selected cases to a report, for `kdtr check` and for `pytest_cases`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from weakref import WeakValueDictionary

from kdtr.check.causes import group_by_cause
from kdtr.check.examiner import Examiner
from kdtr.check.locate.plain import describe_plain, digest
from kdtr.check.matching import Answer
from kdtr.check.report import Report
from kdtr.check.rounding import regraded
from kdtr.check.runner import Attempt, Location, Result, missing_op
from kdtr.check.saving import Saver
from kdtr.check.selection import Selection
from kdtr.check.targets.saved import SavedOutputs
from kdtr.errors import KdtrError
from kdtr.fixtures.bundles import SUFFIX, Source, find_bundles, same_arrays, write_goldens
from kdtr.fixtures.pinned_cases import refuse_impossible
from kdtr.fixtures.pins import lacking
from kdtr.fixtures.prefetch import prefetched

FAILURES_FOLDER = Path("kdtr-failures")  # for plain cases, and by default those of `stress`


class _CutShort(Exception):
    """Leaves the folder of `--save-outputs` marked as unfinished."""


def by_op(sources: Sequence[Source]) -> list[list[Source]]:
    return [list(cases) for _, cases in groupby(sources, lambda source: source.op.name)]


class Run:
    def __init__(self, selection: Selection, report: Report, save_to: Path | None) -> None:
        self._selection, self._report = selection, report
        self._saver = save_to and Saver(save_to, selection.sources, report)
        self._answers = WeakValueDictionary[str, Answer]()  # while the examiner keeps them
        report.expected_failures = selection.expected_failures
        report.unmatched = selection.unmatched

    @contextmanager
    def started(self) -> Iterator[None]:
        with self._unfinished(), self._examining():
            self._refuse_strays()
            yield

    def _unfinished(self) -> AbstractContextManager[None]:
        return self._saver.unfinished() if self._saver else nullcontext()

    def _refuse_strays(self) -> None:
        if isinstance(target := self._examiner.target, SavedOutputs):
            target.refuse_strays(self._selection.known_ids(), self._selection.folder)

    @contextmanager
    def _examining(self) -> Iterator[None]:
        with self._report.settings.open_target() as target:
            self._report.target_ops = list(target.ops)
            ops = {each.op.name: each.op for each in self._selection.sources if each.around}
            for name, op in ops.items():
                if name in target.ops:
                    refuse_impossible(op, lacking(op, target.ops[name]))
            self._examiner = Examiner(target, self._report.settings)
            yield

    def check(self, source: Source, save: bool = True) -> Result | None:
        """The case's result, with the commands to look at it again, if the profile has the case."""
        if saver := save and self._saver:
            saver.clear(source)
        if source.op.name not in self._report.target_ops:
            return missing_op(source.op.name, source.name)
        if not (outcome := self._examiner.check(source, self._selection.folder is not None)):
            return None
        if outcome.answer:
            self._answers[source.id] = outcome.answer
        show = saver.save(source, outcome) if saver else ""
        return self._with_replay(replace(outcome.result, show=show))

    def _with_replay(self, result: Result) -> Result:
        selection, settings = self._selection, self._report.settings
        if not settings.fails(result):
            return result
        return replace(result, replay=settings.replay(result, selection.folder, selection.seed))

    def diagnosed(self, result: Result) -> Result:
        return self._examiner.diagnosed(result, self._answers.pop(result.id, None))

    def _located(self, results: list[Result]) -> list[Result]:
        """One op's results. The plain case goes with the failure that a report shows."""
        failures = replace(self._report, results=results).failures
        # A fault that an engine would meet may also be why the unusual cases fail.
        failures = [each for each in failures if not each.need] or failures
        located: dict[str, Location] = {}
        for group in group_by_cause(failures):
            found = self._examiner.located(lead := group.results[0])
            located |= {each.id: replace(found.location, copied="") for each in group.results}
            plain = describe_plain(found.plain) if found.plain else ""
            saved = self._save(found.plain) if found.plain and found.is_shrunk else ""
            located[lead.id] = replace(found.location, plain=plain, saved=saved)
        return [replace(each, location=located.get(each.id)) for each in results]

    def _save(self, plain: Attempt) -> str:
        """The command that checks the saved case, or why it was not saved."""
        golden = replace(plain.golden, name=f"plain-{digest(plain.golden)}")
        path = FAILURES_FOLDER / f"{golden.id}{SUFFIX}"
        try:
            if not os.path.lexists(path):
                write_goldens(FAILURES_FOLDER, [golden])
            elif not same_arrays(find_bundles(path)[0].golden().inputs, golden.inputs):
                return f"no, since {path} holds another case"
        except (OSError, KdtrError) as error:
            return f"no: {error}"
        return self._report.settings.replay(
            replace(plain.result, case=golden.name), FAILURES_FOLDER
        )

    def check_all(
        self, on_case: Callable[[], None], on_op: Callable[[Sequence[Result]], None]
    ) -> None:
        """Fill the report, an op at a time, since a diagnosis needs all of an op's results."""
        results = self._report.results
        with suppress(_CutShort), self._ready() as sources:
            if self._saver:  # only now, so that a target that cannot start costs no file
                self._saver.clear(*sources)
            for cases in by_op(sources):
                start = len(results)
                try:
                    self._check_op(cases, on_case)
                finally:
                    on_op(results[start:])
            if self._report.not_run:
                raise _CutShort
        if self._saver:
            self._saver.remove_empty_folders()

    def _prefetched(self) -> AbstractContextManager[Sequence[Source]]:
        sources = self._selection.sources
        return nullcontext(sources) if self._selection.folder else prefetched(sources)

    @contextmanager
    def _ready(self) -> Iterator[Sequence[Source]]:
        with self._prefetched() as sources, self.started():
            yield sources

    def _check_op(self, cases: Sequence[Source], on_case: Callable[[], None]) -> None:
        """What this adds to the report must be in its results, which `-j` takes from a worker."""
        report, results = self._report, self._report.results
        start = len(results)
        try:
            for source in cases:
                if report.stopped_early and source.op.name in report.target_ops:
                    report.not_run += 1
                elif result := self.check(source):
                    results.append(result)
                    report.stopped_early |= report.exit_first and report.is_failure(result)
                on_case()
            graded = regraded(results[start:])
            results[start:] = self._located(list(map(self._with_replay, graded)))
        finally:  # so that Ctrl-C loses no result
            for i in sorted(range(start, len(results)), key=lambda i: results[i].unusual):
                results[i] = self.diagnosed(results[i])
