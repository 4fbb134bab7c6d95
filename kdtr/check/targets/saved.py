"""The `--outputs` route: results that were made elsewhere, in `DIR/<op>/<case>.<extension>`."""

from collections.abc import Mapping
from pathlib import Path

from kdtr import formats
from kdtr.check.targets.base import TargetError
from kdtr.errors import FormatError, InputError
from kdtr.fixtures.coerce import user_outputs
from kdtr.fixtures.op import Golden
from kdtr.fixtures.registry import OPS

__all__ = ["SavedOutputs"]


class SavedOutputs:
    """Has each op that it holds a file of, and then owes a file for every case of that op."""

    builtin = False

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise InputError(f"--outputs: there is no folder {folder}")
        self._folder = folder
        self._files: dict[str, list[Path]] = {}
        self.ops: dict[str, list[str]] = {}
        for op in OPS.values():
            for path in sorted((folder / op.name).glob("*")):
                if path.suffix.lower() in formats.EXTENSIONS:
                    self._files.setdefault(f"{op.name}/{path.stem}", []).append(path)
                    self.ops[op.name] = [field.name for field in op.inputs if field.optional]
        if not self.ops:
            raise InputError(
                f"{folder} holds no outputs: they go in {folder}/<op>/<case>, "
                f"ending in {', '.join(formats.EXTENSIONS)}"
            )

    def read(self, golden: Golden) -> Mapping[str, object]:
        paths = self._files.get(golden.id, [])
        if not paths:
            raise TargetError(f"there is no file {self._folder / golden.id}.*", "a missing file")
        if len(paths) > 1:
            names = " and ".join(map(str, paths))
            raise TargetError(f"ambiguous: {names} answer one case; keep one", "several files")
        try:
            return user_outputs(golden, formats.read_only(paths[0], golden.outputs, "out/"))
        except (FormatError, OSError) as error:
            raise TargetError(str(error), "an unreadable file") from None

    def log(self) -> str:
        return ""
