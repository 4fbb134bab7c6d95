"""`-j`: checks several ops at once, each in a worker with a target of its own.

An op is never split. Which of its cases are called twice, which earlier case a failure needs and
its diagnosis all depend on one target having answered its cases in order.
"""

import multiprocessing
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import cast

from kdtr.check.report import Report
from kdtr.check.run import Run, by_op
from kdtr.check.runner import Result
from kdtr.check.saving import Saver
from kdtr.check.selection import Selection
from kdtr.errors import KdtrError
from kdtr.fixtures.bundles import Source
from kdtr.fixtures.prefetch import exit_with_parent

# From a worker: the results of each case as it ends, and then the op's report or an error.
_Message = list[Result] | Report | Exception


class ParallelRun(Run):
    """Takes the workers' results in the order of the cases, so its report is that of a `Run`.

    A case cannot be pickled, so each worker calls `select` to make `selection` again.
    """

    def __init__(
        self,
        selection: Selection,
        report: Report,
        save_to: Path | None,
        jobs: int,
        select: Callable[[], Selection],
    ) -> None:
        super().__init__(selection, report, save_to)
        self._select, self._jobs = select, jobs
        self._unassigned: deque[str] = deque()  # each op goes by the id of its first case
        self._busy: dict[Connection, str] = {}
        self._messages: dict[str, deque[_Message]] = defaultdict(deque)

    @contextmanager
    def _ready(self) -> Iterator[Sequence[Source]]:
        with self._unfinished():
            with self._examining():  # only to learn the target's ops
                self._refuse_strays()
            groups = by_op(self._selection.sources)
            self._unassigned += (g[0].id for g in groups if g[0].op.name in self._report.target_ops)
            with self._workers(min(self._jobs, len(self._unassigned))) as self._idle:
                yield self._selection.sources

    @contextmanager
    def _workers(self, count: int) -> Iterator[list[Connection]]:
        # Not forked, since loading a plug-in may have started CUDA in this process.
        context, workers = multiprocessing.get_context("spawn"), {}
        try:
            for _ in range(count):
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = theirs, self._select, self._report, self._saver
                    (worker := context.Process(target=_work, args=arguments)).start()
                workers[ours] = worker
            yield list(workers)
        finally:
            for connection, worker in workers.items():
                worker.kill()  # its target's watchdog ends the target
                worker.join()
                connection.close()

    def _check_op(self, cases: Sequence[Source], on_case: Callable[[], None]) -> None:
        report, start = self._report, len(self._report.results)
        if report.stopped_early or cases[0].op.name not in report.target_ops:
            return super()._check_op(cases, on_case)  # which then calls no target
        while isinstance(message := self._next(cases[0].id, on_case), list):
            report.results += message  # so that Ctrl-C does not lose them
        if isinstance(message, Exception):
            raise message
        report.results[start:] = message.results
        report.stopped_early, report.not_run = message.stopped_early, message.not_run

    def _next(self, op: str, on_case: Callable[[], None]) -> _Message:
        """That op's next message. Until it comes, the workers are kept busy."""
        while not self._messages[op]:
            while self._idle and self._unassigned:
                worker = self._idle.pop()
                self._busy[worker] = self._unassigned.popleft()
                with suppress(ConnectionError):  # reading reports a worker that is gone
                    worker.send(self._busy[worker])
            for worker in cast(list[Connection], wait(self._busy)):
                try:
                    message = worker.recv()
                except (EOFError, OSError):
                    raise KdtrError(
                        f"the worker for {self._busy[worker].partition('/')[0]} died; "
                        "if it ran out of memory, lower -j"
                    ) from None
                self._messages[self._busy[worker]].append(message)
                if isinstance(message, list):
                    on_case()
                else:
                    del self._busy[worker]
                    self._idle.append(worker)
        return self._messages[op].popleft()


class _OpRun(Run):
    """One op of a run. The parent has prepared the folder of `saver`."""

    def __init__(self, selection: Selection, report: Report, saver: Saver | None) -> None:
        super().__init__(selection, replace(report, results=[]), None)
        self._saver = saver

    def send_to(self, parent: Connection) -> None:
        results, sent = self._report.results, 0

        def on_case() -> None:
            nonlocal sent
            parent.send(results[sent:])
            sent = len(results)

        with self._prefetched() as cases, self._examining():
            self._check_op(cases, on_case)
        parent.send(self._report)


def _work(
    parent: Connection, select: Callable[[], Selection], report: Report, saver: Saver | None
) -> None:
    os.setpgrp()  # so that Ctrl-C reaches only the parent
    exit_with_parent()
    # The parent has read the expected failures, perhaps from a pipe.
    selection = replace(select(), expected_failures=report.expected_failures)
    groups = {cases[0].id: cases for cases in by_op(selection.sources)}
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            cases = groups[parent.recv()]
            try:
                _OpRun(replace(selection, sources=cases), report, saver).send_to(parent)
            except (KdtrError, OSError, MemoryError) as error:
                parent.send(error)
