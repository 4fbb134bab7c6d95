"""`--save-outputs`: keeps a run's answers, so that `--outputs` gives the same verdict on them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from kdtr import formats
from kdtr.check.examiner import Outcome
from kdtr.check.report import Report
from kdtr.check.settings import as_argument, command_line
from kdtr.check.targets.base import FAILURES, Reply, failure_reply
from kdtr.check.targets.saved import FAILED_CASES, RECORD, Record
from kdtr.errors import InputError
from kdtr.fixtures.bundles import SUFFIX, Source, marked_unfinished, to_bundle
from kdtr.fixtures.verdict import Grade

_ANSWERS = ".safetensors"  # a .kdtr file among the failed goldens would be taken for one
_ENTRY_FOR = {Grade.SKIPPED: "unsupported", Grade.WRONG: "fault", Grade.ERROR: "error"}


class Saver:
    """Replaces the answers to `sources` in `folder`. Those to other cases stay."""

    def __init__(self, folder: Path, sources: Sequence[Source], report: Report) -> None:
        self._folder, self._report, outputs = folder, report, report.settings.outputs
        self._homes = {source.op.name: folder / source.op.name for source in sources}
        if outputs and Path(outputs).resolve() == folder.resolve():
            raise InputError("--save-outputs would replace the --outputs; use another folder")
        for path in folder.glob(f"*/*{SUFFIX}"):
            others = formats.read_only(path, (), "").keys() - {RECORD, *FAILURES}
            if not all(name.startswith("out/") for name in others):
                raise InputError(
                    f"--save-outputs: {path} holds more than outputs; use another folder"
                )
        present = {op: formats.files_by_stem(home) for op, home in self._homes.items()}
        for source in sources:
            for path in present[source.op.name].get(source.name, ()):
                if path != self._answer(source):
                    raise InputError(f"--save-outputs: {path} is in the way; use another folder")

    def unfinished(self) -> AbstractContextManager[None]:
        return marked_unfinished(self._homes.values(), "kdtr check --save-outputs")

    def remove_empty_folders(self) -> None:
        for home in self._homes.values():
            with suppress(OSError):
                home.rmdir()

    def clear(self, *sources: Source) -> None:
        """Remove an earlier run's answers to these cases."""
        for source in sources:
            self._answer(source).unlink(missing_ok=True)

    def save(self, source: Source, outcome: Outcome) -> str:
        """Returns the `show` command for a failure that has an answer to show."""
        first, deciding, settings = outcome.first, outcome.deciding, self._report.settings
        # The hello has no file of its own, so each answer keeps its unknown ops.
        result = replace(outcome.result, unknown=outcome.result.unknown + self._report.unknown_ops)
        record = {RECORD: Record(result, settings.profile, settings.rule).to_text()}
        answer = self._answer(source)
        if first.reply is None:
            record |= failure_reply(_ENTRY_FOR[first.result.grade], first.result.detail)
        _write(answer, _outputs(first.reply or {}) | record)
        if not settings.fails(result) or deciding.reply is None or deciding.outputs is None:
            return ""
        golden = self._folder / FAILED_CASES / f"{source.id}{SUFFIX}"
        _write(golden, to_bundle(replace(deciding.golden, has_companion=False)))
        if deciding.reply is not first.reply:
            _write(answer := golden.with_suffix(_ANSWERS), _outputs(deciding.reply))
        return command_line("show", as_argument(golden), "--actual", as_argument(answer))

    def _answer(self, source: Source) -> Path:
        return self._folder / f"{source.id}{SUFFIX}"


def _outputs(reply: Reply) -> dict[str, object]:
    return {f"out/{name}": value for name, value in reply.items()}


def _write(path: Path, entries: Reply) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    formats.write(path, entries)
