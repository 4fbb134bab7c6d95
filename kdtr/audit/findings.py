"""What an audit finds, and what it could not judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from kdtr.audit.trace import RequestId


class Stage(Enum):
    """In the order in which a fault spreads within one step."""

    RANKS = "ranks"
    POSITIONS = "positions"
    COMMIT = "commit"
    DRAFT = "draft"
    TREE = "tree"
    VERIFY = "verify"
    PICK = "pick"
    WALK = "walk"
    OUTPUT = "output"


class Fault(NamedTuple):
    """What one check finds in one step."""

    node: int | None
    detail: str
    sound_until: int = 0  # it is no fault in a request whose whole text is no longer than this
    others: Sequence[int] = ()  # nodes that are wrong in the same way


@dataclass(frozen=True)
class Finding:
    stage: Stage
    request: RequestId
    step: int  # `Step.index` of the step in which the fault shows
    node: int | None
    detail: str


@dataclass(frozen=True)
class Unchecked:
    stage: Stage
    needs: str  # the keys or flags with which the stage would be judged
