"""The files that `--json` and `--junit` write. A slip on the command line must cost no other."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from kdtr.files import atomic_write

__all__ = [
    "JSON_REPORT",
    "JSON_REPORT_OR_DASH",
    "JUNIT_REPORT",
    "json_bytes",
    "refuse_overlap",
    "write_report",
]


class ReportFile(click.Path):
    """Replaces a file only if that has the format's extension, or starts as a report does."""

    def __init__(self, suffix: str, opening: bytes, allow_dash: bool = False) -> None:
        super().__init__(dir_okay=False, readable=False, allow_dash=allow_dash, path_type=Path)
        self._suffix, self._opening = suffix, opening

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).startswith("-") and not (self.allow_dash and value == "-"):
            self.fail(f"it needs a file's name, not {value}", param, ctx)
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if value != "-" and path.is_file() and path.resolve().suffix.lower() != self._suffix:
            with path.open("rb") as file:
                if file.read(len(self._opening)) not in (b"", self._opening):
                    why = f"{path} is not a report, and would be replaced by one"
                    self.fail(f"{why}: name another file, such as report{self._suffix}", param, ctx)
        return path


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


def json_bytes(report: object) -> bytes:
    return json.dumps(report, indent=2).encode() + b"\n"


def write_report(path: Path, content: bytes, final: bool = True) -> None:
    """A pipe or a device would keep every report, so it gets only the final one."""
    if final or _is_replaced(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)


def _is_replaced(path: Path) -> bool:
    return path.is_file() or not path.exists()
