"""The `--outputs` route: results that were made elsewhere, in `DIR/<op>/<case>.<extension>`."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr import formats
from kdtr.check.ragged import to_batch
from kdtr.check.runner import Need, Result, worse
from kdtr.check.targets.base import FAILURES, Reply, TargetError, raise_failure
from kdtr.errors import FormatError, InputError, KdtrError
from kdtr.fixtures.bundles import UNFINISHED
from kdtr.fixtures.coerce import user_outputs
from kdtr.fixtures.compare import Marks, first_marked
from kdtr.fixtures.folders import refuse_broken_link, walk
from kdtr.fixtures.op import Arrays, Golden, Op
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade
from kdtr.spec.values import is_real

RECORD = "meta/verdict"  # what `--save-outputs` adds to an answer
FAILED_CASES = "failures"  # the folder in which it keeps the goldens that failed
# The causes of an error that says nothing of the port, since its answer could not be read.
UNREAD = _MISSING, _AMBIGUOUS, _UNREADABLE = "a missing file", "several files", "an unreadable file"
_MOST_LISTED = 10
_SLIVER = 1 / 16  # of a tolerance, by which goldens from two machines may differ
_OF_A_GOLDEN = "meta/", "in/", "tol/"


class NoAnswers(KdtrError):
    """The folder holds something other than a port's answers, which ends the run."""


@dataclass(frozen=True)
class Record:
    """What a run found on one case. The answer alone can't show a second call or a kernel check."""

    result: Result
    profile: str
    rule: str

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "Record":
        content = json.loads(text)
        saved: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in content["result"].items()
            if name in Result.__dataclass_fields__  # another version may have saved more
        }
        saved |= {"grade": Grade(saved["grade"]), "need": saved["need"] and Need(saved["need"])}
        return cls(Result(**saved), content["profile"], content["rule"])

    def applied_to(self, fresh: Result, op: Op, rule: str) -> Result:
        """The worse of this run's result and `fresh`, which is that of the answer judged anew."""
        live = replace(self.result, op=fresh.op, case=fresh.case)
        if fresh.grade is Grade.SKIPPED and live.grade is not Grade.SKIPPED:
            return fresh  # by a --limit that the live run did not have
        if rule != self.rule and op.judges_by_rule and live.grade in (Grade.OPTIMAL, Grade.VALID):
            return worse(fresh, replace(live, grade=Grade.EXACT, mass_lost=None))
        return worse(live, fresh)


class SavedOutputs:
    """A folder has an op if it holds any file of it. It then needs a file for each of its cases."""

    builtin = False
    log = ""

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
                self.ops[op.name] = op.spec.options
            for name, paths in formats.files_by_stem(home).items():
                self._files[f"{op.name}/{name}"] = paths
        if not self.ops:
            raise InputError(
                f"{folder} holds no outputs: they go in {folder}/<op>/<case>, "
                f"ending in {', '.join(formats.EXTENSIONS)}"
            )

    def refuse_strays(self, known: Collection[str], goldens: Path | None) -> None:
        """An answer under a name that no case has would go unjudged, and so might its whole op."""
        homes = [path for case in known for path in self._files.get(case, ())]
        if goldens and not self._folder.resolve().is_relative_to(goldens.resolve()):
            homes.append(goldens)
        expected = {path.resolve() for path in (*homes, self._folder / FAILED_CASES)}
        for path in walk(self._folder):
            is_hidden = any(part.startswith(".") for part in path.relative_to(self._folder).parts)
            real = path.resolve()
            if not is_hidden and expected.isdisjoint([real, *real.parents]) and _is_answer(path):
                raise NoAnswers(
                    f"--outputs: {path} answers no case of {goldens or 'the standard suite'}: "
                    f"move it out, or to {self._folder}/<op>/<case> as `kdtr check --list` has it"
                )

    def record(self, case_id: str) -> Record | None:
        """What `--save-outputs` left with the case's answer, if anything."""
        text = None
        with suppress(LookupError, FormatError, OSError):  # `call` reports it
            text = formats.read_only(self._files[case_id][0], [RECORD], "").get(RECORD)
        try:
            return None if text is None else Record.from_text(str(text))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise FormatError(
                f"the saved verdict of {case_id} is unreadable: run --save-outputs again"
            ) from None

    def call(self, golden: Golden) -> Reply:
        if (mark := self._folder / golden.op.name / UNFINISHED).exists():
            raise NoAnswers(
                f"{self._folder} is unfinished: the run that wrote it was stopped, or is still "
                f"going; run it again, and it will remove {mark}"
            )
        paths = self._files.get(golden.id, [])
        if not paths:
            raise TargetError(f"there is no file {self._folder / golden.id}.*", _MISSING)
        if len(paths) > 1:
            names = " and ".join(map(str, paths))
            raise TargetError(f"ambiguous: {names} answer one case; keep one", _AMBIGUOUS)
        try:
            entries = formats.read_only(paths[0], FAILURES, "")
            raise_failure({name: text for name, text in entries.items() if isinstance(text, str)})
            _refuse_golden(golden, paths[0], entries)
            found = (entry.removeprefix("out/") for entry in entries)
            # Those that are no outputs are only to be listed as unknown.
            others = {name: "" for name in found if not name.startswith(_OF_A_GOLDEN)}
            return others | read_outputs(golden, paths[0], complete=True)
        except (FormatError, OSError) as error:
            raise TargetError(str(error), _UNREADABLE) from None


def _is_answer(path: Path) -> bool:
    """Reports and settings are JSON too, so a file of that format must name an output."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in (*formats.READABLE, ".npy")
    outputs = {field.name for op in known_ops().values() for field in op.outputs}
    with suppress(FormatError), formats.listed(path) as entries:
        return any(name.removeprefix("out/") in outputs for name in entries)
    return False


def _refuse_golden(golden: Golden, path: Path, entries: Collection[str]) -> None:
    """An answer may repeat its case's other entries, but then not with the expected outputs."""
    kinds = {entry.partition("/")[0] for entry in entries}
    is_marked = "tol" in kinds or ("in" in kinds and "meta/about" in entries)
    if is_marked and all(f"out/{name}" in entries for name in golden.outputs):
        found = read_outputs(golden, path)
        if all(_is_expected(golden, name, found.get(name)) for name in golden.outputs):
            raise NoAnswers(
                f"--outputs: {path} is a golden, not a port's answer; save only the port's outputs"
            )


def _is_expected(golden: Golden, name: str, found: NDArray[Any] | None) -> bool:
    """By value, since a format may widen the type and another machine may change the last bits."""
    want = golden.outputs[name]
    last_bit = float(np.spacing(np.ones((), want.dtype))) if is_real(want) else 0
    tolerance = np.broadcast_to(golden.tolerances.get(name, 0), want.shape)

    @np.errstate(invalid="ignore")  # a signalling NaN warns when it is widened
    def differing(*arrays: NDArray[Any]) -> Marks:
        got, want, tolerance = (each.astype(np.float64) for each in arrays)
        return ~np.isclose(got, want, last_bit, tolerance * _SLIVER, equal_nan=True)

    if found is None or found.shape != want.shape:
        return False
    return first_marked(differing, found, want, tolerance) is None


def read_outputs(golden: Golden, path: Path, *, complete: bool = False) -> Arrays:
    """A file's outputs, padded. With `complete`, it must have all that are not optional."""
    entries = formats.read_only(path, golden.outputs, "out/", ragged=True)
    fields = {field.name: field for field in golden.op.outputs}
    missing = golden.op.missing_from([entry.removeprefix("out/") for entry in entries])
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
