"""Takes the selected cases to a report, for `kdtr check` and for `pytest_cases`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from kdtr.check.examiner import Examiner
from kdtr.check.report import Report
from kdtr.check.runner import Result
from kdtr.check.saving import Saver
from kdtr.check.selection import Selection
from kdtr.check.settings import Settings
from kdtr.fixtures.bundles import Source
from kdtr.fixtures.prefetch import prefetched


class Run:
    def __init__(
        self, selection: Selection, settings: Settings, report: Report, save_to: Path | None
    ) -> None:
        self._selection, self._settings, self._report = selection, settings, report
        self._saver = save_to and Saver(save_to, selection.sources, settings.route)
        report.expected_failures = selection.expected_failures
        report.unmatched = selection.unmatched

    @contextmanager
    def started(self) -> Iterator[Examiner]:
        settings, stored = self._settings, self._selection.folder is not None
        with (
            self._saver.unfinished() if self._saver else nullcontext(),
            settings.route.open(settings.timeout) as target,
        ):
            examiner = Examiner(target, settings, self._report.fails, stored)
            self._report.target_ops = list(target.ops)
            self._report.unknown_ops = examiner.unknown_ops
            yield examiner

    def check(self, examiner: Examiner, source: Source) -> Result | None:
        """The case's result, with the commands to look at it again, if the profile has the case."""
        if self._saver:
            self._saver.clear(source)
        result, outcome = examiner.check(source) or (None, None)
        if result is None or outcome is None:
            return result
        show = self._saver.save(examiner, source, outcome) if self._saver else ""
        replay = self._settings.replay(result, self._selection.folder, self._selection.seed)
        return replace(result, show=show, replay=replay * examiner.fails(result))

    def check_all(
        self, on_case: Callable[[], None], on_op: Callable[[Sequence[Result]], None]
    ) -> None:
        """Fill the report, an op at a time."""
        sources, saver = self._selection.sources, self._saver
        with (
            nullcontext(sources) if self._selection.folder else prefetched(sources) as ready,
            self.started() as examiner,
        ):
            if saver:  # only now, so that a target that cannot start costs no file
                saver.clear()
            for _, cases in groupby(ready, lambda source: source.op.name):
                with self._one_op(examiner, on_op) as results:
                    for source in cases:
                        if result := self.check(examiner, source):
                            results.append(result)
                        on_case()
        if saver:
            saver.remove_empty_folders()

    @contextmanager
    def _one_op(
        self, examiner: Examiner, on_op: Callable[[Sequence[Result]], None]
    ) -> Iterator[list[Result]]:
        """Collects an op's results, since a diagnosis needs them all. Ctrl-C loses none of them."""
        results: list[Result] = []
        try:
            try:
                yield results
            finally:
                results = examiner.diagnosed(results)
        finally:
            self._report.results += results
            on_op(results)
