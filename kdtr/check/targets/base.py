"""What the checker needs from a target, and the ways in which one can fail."""

from collections.abc import Mapping
from typing import Protocol

from kdtr.errors import KdtrError
from kdtr.fixtures.op import Golden

Reply = Mapping[str, object]
_LONGEST_REASON = 1 << 14  # in characters; a report keeps one for every case


class TargetError(KdtrError):
    """The target could not start, crashed, timed out or answered unreadably."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # groups like errors; by default, the message without its numbers


class Fault(KdtrError):
    """The target wrote where it must not, so the case is wrong whatever its outputs are."""


class Unsupported(KdtrError):
    """Raise this in a port to skip a case that is beyond it. The message is the reason."""


FAILURES = {"error": TargetError, "fault": Fault, "unsupported": Unsupported}


class Target(Protocol):
    ops: dict[str, list[str]]  # those that it has, each with the optional arguments that it takes
    builtin: bool  # whether these are kdtr's own kernels, whose padding is judged too
    log: str  # the end of what it printed during the latest call

    def call(self, golden: Golden) -> Reply:
        """Return the outputs by name, as they came. Raises any of the errors above."""


def failure_reply(entry: str, text: str) -> dict[str, str]:
    """The reply for one of `FAILURES`. A port's message may hold what UTF-8 cannot."""
    return {entry: text.encode(errors="backslashreplace").decode()}


def raise_failure(reply: Reply) -> None:
    for entry, failure in FAILURES.items():
        if entry in reply:
            raise failure(str(reply[entry])[:_LONGEST_REASON])
