"""What a whole run amounts to: the pass line, the exit status and the JSON report."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kdtr import __version__
from kdtr.check.runner import Result
from kdtr.files import atomic_write
from kdtr.fixtures.verdict import Grade

__all__ = ["FAILED", "PASSED", "PASS_LINES", "UNJUDGED", "Report"]

PASSED, FAILED, UNJUDGED = 0, 1, 2
PASS_LINES = ("exact", "optimal", "valid")  # best first


@dataclass
class Report:
    target: str
    require: str
    named_ops: Sequence[str] = ()  # these must run, because the user asked for them by name
    results: list[Result] = field(default_factory=list)
    error: str = ""  # why the run did not finish

    def fails(self, result: Result) -> bool:
        accepted = PASS_LINES[: PASS_LINES.index(self.require) + 1]
        return result.grade is not Grade.SKIPPED and result.grade not in accepted

    @property
    def ran(self) -> list[Result]:
        return [result for result in self.results if result.grade is not Grade.SKIPPED]

    @property
    def ops_not_run(self) -> list[str]:
        ran = {result.op for result in self.ran}
        return [op for op in self.named_ops if op not in ran]

    @property
    def status(self) -> int:
        if self.error or not self.results:
            return UNJUDGED
        if self.ops_not_run or any(map(self.fails, self.results)):
            return FAILED
        return PASSED if self.ran else UNJUDGED

    def write_json(self, path: Path) -> None:
        content = {
            "passed": self.status == PASSED,
            "status": self.status,
            "error": self.error,
            "version": __version__,
            "target": self.target,
            "require": self.require,
            "counts": {
                grade: sum(result.examples for result in self.results if result.grade is grade)
                for grade in Grade
            },
            "ops_not_run": self.ops_not_run,
            "cases": [{"id": result.id, **asdict(result)} for result in self.results],
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")
