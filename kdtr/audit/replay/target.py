"""What a replay asks of a target model, be it a local one or a server's."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kdtr.audit.rounding import Precision

Path = tuple[int, ...]
Floats = NDArray[np.floating]

LIKELY = 8  # a row's noise is measured on this many of its best tokens, and on the logged ones


class Scores(NamedTuple):
    log_probs: Floats  # [n, V]. A server gives -inf for tokens that are neither likely nor wanted
    normalizers: Floats | None  # [n], the logits less the log-probs. A server doesn't show them
    floors: Floats | None = None  # [n]: a server shows every token from this log-prob up


class Target(Protocol):
    vocabulary: int
    has_experts: bool  # or may have
    takes_masks: bool

    def exact(self, prefix: list[int], paths: Sequence[Path], wanted: set[int]) -> Scores:
        """The distribution after `prefix` and each path, which is not empty."""

    def rounded(
        self, prefix: list[int], paths: Sequence[Path], exact: Scores, precision: Precision
    ) -> Floats:
        """The log-probs that a sound engine might give instead, if it has that `precision`."""

    def flipped(
        self, prefix: list[int], paths: Sequence[Path], exact: Scores, precision: Precision
    ) -> Floats:
        """The log-probs if rounding flipped every expert that it can."""

    def masked(
        self, prefix: list[int], tokens: list[int], positions: list[int], seen: list[list[int]]
    ) -> Scores:
        """If `takes_masks`: each of `tokens` attends to the prefix and to the tokens in `seen`."""


def names_experts(names: Iterable[str]) -> bool:
    """Whether these names of weights or settings are those of a mixture of experts."""
    return any("expert" in name or "moe" in name for name in names)


def leaves(paths: Sequence[Path]) -> dict[Path, list[int]]:
    """The paths that no other one extends. Each has the indices of those that are read from it."""
    found: dict[Path, list[int]] = {}
    leaf: Path = ()
    for index in sorted(range(len(paths)), key=paths.__getitem__, reverse=True):
        if leaf[: len(paths[index])] != paths[index]:
            leaf = paths[index]
        found.setdefault(leaf, []).append(index)
    return found


def as_tree(
    paths: Sequence[Path], start: int
) -> tuple[list[int], list[int], list[list[int]], list[int]]:
    """The nodes of paths from position `start` on, as `masked` takes them, and each path's last."""
    nodes = sorted({path[:end] for path in paths for end in range(1, len(path) + 1)})
    slots = {path: slot for slot, path in enumerate(nodes)}
    seen: list[list[int]] = []
    for slot, path in enumerate(nodes):
        seen.append([*(seen[slots[path[:-1]]] if path[:-1] else ()), slot])
    positions = [start + len(path) - 1 for path in nodes]
    return [path[-1] for path in nodes], positions, seen, [slots[path] for path in paths]
