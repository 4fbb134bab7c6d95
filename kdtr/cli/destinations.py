"""Where commands write. A slip on the command line must cost no file of the user's."""

import errno
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from kdtr.files import atomic_write

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(?:dev|proc/self)/fd/(\d+)")


class GoldenFolder(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "" or str(value).startswith("-"):
            self.fail(f"it needs a folder's name, not {value!r}", param, ctx)
        for parent in Path(value).parents:
            if parent.is_file():
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(parent))
        return super().convert(value, param, ctx)


class ReportFile(click.Path):
    """Replaces a file only if that has the format's extension, or starts as a report does."""

    def __init__(self, suffix: str, opening: bytes, allow_dash: bool = False) -> None:
        super().__init__(dir_okay=False, readable=False, allow_dash=allow_dash, path_type=Path)
        self._suffix, self._opening = suffix, opening

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" and self.allow_dash:
            return Path(value)
        if str(value).startswith("-") or str(value).endswith(os.sep):
            self.fail(f"it needs a file's name, not {value}", param, ctx)
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if _DESCRIPTOR.fullmatch(str(path)) and not path.exists():
            self.fail(f"{path} is not open", param, ctx)
        if _is_replaced(path) and path.exists() and path.resolve().suffix.lower() != self._suffix:
            with path.open("rb") as file:
                if file.read(len(self._opening)) not in (b"", self._opening):
                    why = f"{path} is not a report, and would be replaced by one"
                    self.fail(f"{why}: name another file, such as report{self._suffix}", param, ctx)
        return path


GOLDEN_FOLDER = GoldenFolder(file_okay=False, path_type=Path)
_JSON = ".json", b'{\n  "'
JSON_REPORT, JSON_REPORT_OR_DASH = ReportFile(*_JSON), ReportFile(*_JSON, allow_dash=True)
JUNIT_REPORT = ReportFile(".xml", b"<?xml")


def refuse_overlap(reports: Mapping[str, Path | None], inputs: Mapping[Path, str]) -> None:
    """`reports` are by flag, and `inputs` say what each of the run's own files is."""
    taken = {os.path.realpath(path): what for path, what in inputs.items()}
    for flag, path in reports.items():
        if path and _is_replaced(path):
            if what := taken.get(os.path.realpath(path)):
                raise click.UsageError(f"{flag} would replace {path}, which is {what}")
            taken[os.path.realpath(path)] = f"the report of {flag}"


def write_report(path: Path, content: bytes, final: bool = True) -> None:
    """A stream would keep every report, so it gets only the final one."""
    if not (final or _is_replaced(path)):
        return
    if named := _DESCRIPTOR.fullmatch(str(path)):
        # Through the descriptor itself, since it may lead to a log that is being written.
        sys.stdout.flush()
        descriptor = int(named[2]) if named[2] else {"out": 1, "err": 2}[named[1]]
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)


def _is_replaced(path: Path) -> bool:
    return not _DESCRIPTOR.fullmatch(str(path)) and (path.is_file() or not path.exists())
