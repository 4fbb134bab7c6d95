"""`--save-outputs`: keeps a run's answers, so that `--outputs` gives the same verdict on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kdtr import formats
from kdtr.check.examiner import Examiner, Outcome
from kdtr.check.record import Record
from kdtr.check.runner import Reply, Result
from kdtr.check.settings import as_argument, command_line
from kdtr.check.targets.route import Route
from kdtr.check.targets.saved import FAILURES, RECORD
from kdtr.errors import InputError
from kdtr.fixtures.bundles import SUFFIX, UNFINISHED, Source, to_bundle
from kdtr.fixtures.verdict import Grade

_FAILED_CASES = "failures"
_ANSWERS = ".safetensors"  # a .kdtr file among the failed goldens would be taken for one


class Saver:
    """Replaces the answers to `sources` in `folder`. Those to other cases stay."""

    def __init__(self, folder: Path, sources: Sequence[Source], route: Route) -> None:
        self._folder, self._sources = folder, sources
        ops = dict.fromkeys(source.op.name for source in sources)
        self._marks = [folder / op / UNFINISHED for op in ops]
        if route.flag == "--outputs" and Path(route.value).resolve() == folder.resolve():
            raise InputError("--save-outputs would replace the --outputs; use another folder")
        for path in folder.glob(f"*/*{SUFFIX}"):
            others = formats.read_only(path, (), "").keys() - {RECORD, *FAILURES}
            if not all(name.startswith("out/") for name in others):
                raise InputError(
                    f"--save-outputs: {path} holds more than outputs; use another folder"
                )
        present = {op: formats.files_by_stem(folder / op) for op in ops}
        for source in sources:
            for path in present[source.op.name].get(source.name, ()):
                if path != self._answer(source):
                    raise InputError(f"--save-outputs: {path} is in the way; use another folder")

    @contextmanager
    def unfinished(self) -> Iterator[None]:
        """Mark the ops' folders until the block ends without an error."""
        for mark in self._marks:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.write_text("`kdtr check --save-outputs` has not finished this folder.\n")
        yield
        for mark in self._marks:
            mark.unlink(missing_ok=True)

    def remove_empty_folders(self) -> None:
        for mark in self._marks:
            with suppress(OSError):
                mark.parent.rmdir()

    def clear(self, source: Source | None = None) -> None:
        """Remove an earlier run's answer to that case, or to all."""
        for each in [source] if source else self._sources:
            self._answer(each).unlink(missing_ok=True)

    def save(self, examiner: Examiner, source: Source, outcome: Outcome) -> str:
        """Returns the `show` command for a failure that has an answer to show."""
        first, reported, settings = outcome.first, outcome.reported, examiner.settings
        ops = tuple(examiner.unknown_ops)  # the hello has no file of its own
        result = replace(outcome.result, unknown=outcome.result.unknown + ops)
        record = Record(result, settings.profile, settings.rule).to_text()
        entries = _failure(first.result) if first.reply is None else _outputs(first.reply)
        _write(answer := self._answer(source), entries | {RECORD: record})
        if not examiner.fails(result) or reported.reply is None or reported.outputs is None:
            return ""
        golden = self._folder / _FAILED_CASES / f"{source.id}{SUFFIX}"
        _write(golden, to_bundle(reported.golden))
        if reported.reply is not first.reply:
            _write(answer := golden.with_suffix(_ANSWERS), _outputs(reported.reply))
        return command_line("show", as_argument(golden), "--actual", as_argument(answer))

    def _answer(self, source: Source) -> Path:
        return self._folder / f"{source.id}{SUFFIX}"


def _outputs(reply: Reply) -> dict[str, object]:
    return {f"out/{name}": value for name, value in reply.items()}


def _failure(result: Result) -> dict[str, object]:
    """The protocol's reply for a call that gave no outputs."""
    entry = {Grade.SKIPPED: "unsupported", Grade.WRONG: "fault"}.get(result.grade, "error")
    return {entry: result.detail.encode(errors="backslashreplace").decode()}


def _write(path: Path, entries: Reply) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    formats.write(path, entries)
