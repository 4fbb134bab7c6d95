"""The `--outputs` route: results that were made elsewhere, in `DIR/<op>/<case>.<extension>`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from kdtr import formats
from kdtr.check.ragged import to_batch
from kdtr.check.targets.base import TargetError
from kdtr.errors import FormatError, InputError
from kdtr.fixtures.coerce import user_outputs
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.registry import known_ops

_MOST_LISTED = 10
_OF_A_GOLDEN = "meta/", "in/", "tol/"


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
            for name, paths in formats.files_by_stem(folder / op.name).items():
                self._files[f"{op.name}/{name}"] = paths
                self.ops[op.name] = [field.name for field in op.inputs if field.optional]
        if not self.ops:
            raise InputError(
                f"{folder} holds no outputs: they go in {folder}/<op>/<case>, "
                f"ending in {', '.join(formats.EXTENSIONS)}"
            )

    def has(self, golden: Golden) -> bool:
        return golden.id in self._files

    def read(self, golden: Golden) -> Mapping[str, object]:
        paths = self._files.get(golden.id, [])
        if not paths:
            raise TargetError(f"there is no file {self._folder / golden.id}.*", "a missing file")
        if len(paths) > 1:
            names = " and ".join(map(str, paths))
            raise TargetError(f"ambiguous: {names} answer one case; keep one", "several files")
        try:
            found = (entry.removeprefix("out/") for entry in formats.read_only(paths[0], (), ""))
            # Those that are no outputs are only to be listed as unknown.
            others = {name: "" for name in found if not name.startswith(_OF_A_GOLDEN)}
            return others | read_outputs(golden, paths[0], complete=True)
        except (FormatError, OSError) as error:
            raise TargetError(str(error), "an unreadable file") from None

    def log(self) -> str:
        return ""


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
