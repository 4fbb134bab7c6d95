"""The `--outputs` route: results that were made elsewhere, in `DIR/<op>/<case>.<extension>`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr import formats
from kdtr.check.ragged import to_batch
from kdtr.check.targets.base import Fault, TargetError, Unsupported
from kdtr.errors import FormatError, InputError, KdtrError
from kdtr.fixtures.bundles import UNFINISHED
from kdtr.fixtures.coerce import user_outputs
from kdtr.fixtures.folders import refuse_broken_link
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.registry import known_ops

RECORD = "meta/verdict"  # what `--save-outputs` adds to an answer
FAILURES = {"error": TargetError, "fault": Fault, "unsupported": Unsupported}
_MOST_LISTED = 10
_OF_A_GOLDEN = "meta/", "in/", "tol/"


class NoAnswers(KdtrError):
    """The folder holds something other than a port's answers, which ends the run."""


class SavedOutputs:
    """A folder has an op if it holds any file of it. It then needs a file for each of its cases."""

    builtin = False

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise InputError(f"--outputs: there is no folder {folder}")
        self._folder = folder
        self._files: dict[str, list[Path]] = {}
        self.ops: dict[str, list[str]] = {}
        for op in known_ops().values():
            refuse_broken_link(home := folder / op.name)
            # A file that kdtr cannot read counts too, or its op would go unjudged.
            if home.is_dir() and any(not path.name.startswith(".") for path in home.iterdir()):
                self.ops[op.name] = [field.name for field in op.inputs if field.optional]
            for name, paths in formats.files_by_stem(home).items():
                self._files[f"{op.name}/{name}"] = paths
        if not self.ops:
            raise InputError(
                f"{folder} holds no outputs: they go in {folder}/<op>/<case>, "
                f"ending in {', '.join(formats.EXTENSIONS)}"
            )

    def record(self, case_id: str) -> str:
        """The text that `--save-outputs` left with the case's answer, if any."""
        for path in self._files.get(case_id, ()):
            with suppress(FormatError, OSError):  # `read` reports it
                return str(formats.read_only(path, [RECORD], "").get(RECORD) or "")
        return ""

    def read(self, golden: Golden) -> Mapping[str, object]:
        if (mark := self._folder / golden.op.name / UNFINISHED).exists():
            raise NoAnswers(
                f"{self._folder} is unfinished: the run that wrote it was stopped, or is still "
                f"going; run it again, and it will remove {mark}"
            )
        paths = self._files.get(golden.id, [])
        if not paths:
            raise TargetError(f"there is no file {self._folder / golden.id}.*", "a missing file")
        if len(paths) > 1:
            names = " and ".join(map(str, paths))
            raise TargetError(f"ambiguous: {names} answer one case; keep one", "several files")
        try:
            entries = formats.read_only(paths[0], FAILURES, "")
            for entry, failure in FAILURES.items():
                if isinstance(text := entries.get(entry), str):
                    raise failure(text)
            _refuse_golden(golden, paths[0], entries)
            found = (entry.removeprefix("out/") for entry in entries)
            # Those that are no outputs are only to be listed as unknown.
            others = {name: "" for name in found if not name.startswith(_OF_A_GOLDEN)}
            return others | read_outputs(golden, paths[0], complete=True)
        except (FormatError, OSError) as error:
            raise TargetError(str(error), "an unreadable file") from None

    def log(self) -> str:
        return ""


def _refuse_golden(golden: Golden, path: Path, entries: Collection[str]) -> None:
    """An answer may repeat its case's other entries, but then not with the expected outputs."""
    whole = "meta/op", "meta/case", "meta/about", *(f"in/{name}" for name in golden.inputs)
    if all(entry in entries for entry in (*whole, *(f"out/{name}" for name in golden.outputs))):
        found = read_outputs(golden, path)
        if not any(_differ(found.get(name), want) for name, want in golden.outputs.items()):
            raise NoAnswers(
                f"--outputs: {path} is a golden, not a port's answer; save only the port's outputs"
            )


@np.errstate(invalid="ignore")  # a signalling NaN warns when it is widened
def _differ(found: NDArray[Any] | None, want: NDArray[Any]) -> bool:
    """By value, since another format may have widened the type."""
    return found is None or not np.array_equal(
        found.astype(np.float64), want.astype(np.float64), equal_nan=True
    )


def read_outputs(golden: Golden, path: Path, *, complete: bool = False) -> Arrays:
    """A file's outputs, padded. With `complete`, it must have all that are not optional."""
    entries = formats.read_only(path, golden.outputs, "out/", ragged=True)
    fields = {field.name: field for field in golden.op.outputs}
    found = {entry.removeprefix("out/") for entry in entries}
    missing = [name for name, field in fields.items() if field.is_missing_from(found)]
    if complete and missing:
        listed = ", ".join(list(entries)[:_MOST_LISTED]) + ", ..." * (len(entries) > _MOST_LISTED)
        raise TargetError(
            f"{path} has no {', '.join(missing)} (its entries are: {listed or 'none'}); "
            "name each entry after its output, at the top level or under out/",
            "a file that lacks an output",
        )

    def padded(entry: str, value: object) -> NDArray[Any]:
        name = entry.removeprefix("out/")
        shape = golden.outputs[name].shape
        if isinstance(value, list) and shape and len(value) != shape[0]:
            raise InputError(f"{name} has {len(value)} rows, but should have {shape[0]}")
        return to_batch(golden.op.spec, fields[name], value, shape)

    lists = {name: padded(name, rows) for name, rows in entries.items() if isinstance(rows, list)}
    outputs = user_outputs(golden, entries | lists)
    return {name: padded(name, array) for name, array in outputs.items()}
