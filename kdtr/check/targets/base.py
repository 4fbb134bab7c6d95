"""What the runner needs from a target, and the ways in which one can fail."""

from collections.abc import Collection, Mapping
from typing import Protocol

from kdtr.errors import KdtrError
from kdtr.fixtures.op import Arrays


class TargetError(KdtrError):
    """The target could not start, crashed, timed out or answered unreadably."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # groups like errors; by default, the message without its numbers


class Fault(KdtrError):
    """The target wrote where it must not, so the case is wrong whatever its outputs are."""


class Unsupported(KdtrError):
    """Raise this in a port to skip a case that is beyond it. The message is the reason."""


class Target(Protocol):
    @property
    def ops(self) -> Mapping[str, Collection[str]]:
        """The ops that the target has, each with the optional arguments that it takes."""

    @property
    def builtin(self) -> bool:
        """Whether these are kdtr's own kernels, whose padding is judged too."""

    def call(self, op: str, inputs: Arrays) -> Mapping[str, object]:
        """Return the outputs by name, as they came. Raises any of the errors above."""

    def log(self) -> str:
        """The end of what the target printed during the latest call."""
