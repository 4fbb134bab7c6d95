"""What a run found on one case, kept beside its answer.

The answer alone can't show a second call, a call of the kernel profile or the reason for a skip.
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from kdtr.check.runner import Result, worse
from kdtr.errors import FormatError
from kdtr.fixtures.op import Op
from kdtr.fixtures.verdict import Grade


@dataclass(frozen=True)
class Record:
    result: Result
    profile: str
    rule: str

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str, case_id: str) -> "Record":
        try:
            content = json.loads(text)
            saved: dict[str, Any] = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in content["result"].items()
                if name in Result.__dataclass_fields__  # another version may have saved more
            }
            saved["grade"] = Grade(saved["grade"])
            return cls(Result(**saved), content["profile"], content["rule"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise FormatError(
                f"the saved verdict of {case_id} is unreadable: run --save-outputs again"
            ) from None

    def applied_to(self, fresh: Result, op: Op, rule: str) -> Result:
        """The worse of this run's result and `fresh`, which is that of the answer judged anew."""
        live = replace(self.result, op=fresh.op, case=fresh.case)
        if fresh.grade is Grade.SKIPPED and live.grade is not Grade.SKIPPED:
            return fresh  # by a --limit that the live run did not have
        if rule != self.rule and op.judges_by_rule and live.grade in (Grade.OPTIMAL, Grade.VALID):
            return worse(fresh, replace(live, grade=Grade.EXACT, mass_lost=None))
        return worse(live, fresh)
