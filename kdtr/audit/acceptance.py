"""Why the accepted length is what it is: each table against the text that followed it."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from kdtr.audit.trace import Request, Step, Table
from kdtr.reference.tree.build import best_first

BUDGETS = 7, 15, 31, 63, 127, 255
OFFSETS = -2, -1, 0, 1, 2  # of the text that a row is held against, from the row's own place
STALE = 9  # stands for the offset of the previous step, which varies
FALSE_ALARM = 1e-4
DEPTHS, RANKS = 64, 8  # what lies beyond is not tallied
_REACH = max(OFFSETS)
_MOST_OPEN = 1024  # requests whose last tables wait for more text
_MOST_TRIALS = 20_000
_ALL_ESTIMATED, _STRIDE = 2_000, 37  # after that many tables, one stands for `_STRIDE` of them


@dataclass
class _Open:
    text: list[int]  # its end, from `_REACH` tokens before the first waiting table's first row
    # Each with its step's start, and what the step before it committed.
    tables: deque[tuple[int, Table, list[int]]] = field(default_factory=deque)


class Acceptance:
    def __init__(self) -> None:
        self.lengths: Counter[int] = Counter()  # of the steps that verified a tree
        self._plain_lengths: Counter[int] = Counter()  # of the others, but for a request's first
        self._nodes = self.tables = 0
        self._open: dict[Request, _Open] = {}
        self._rows = np.zeros(DEPTHS)
        self._hits, self._promised = np.zeros((2, DEPTHS, RANKS))
        self._offset_hits: Counter[int] = Counter()
        self._wins: Counter[int] = Counter()
        self._losses: Counter[int] = Counter()
        self._trials: set[int] = set()
        self._kept, self._weight = np.zeros(1 + len(BUDGETS)), 0

    def add(
        self, step: Step, table: Table | None, last_tokens: list[int], before: list[int]
    ) -> None:
        if step.tokens and step.committed:
            self.lengths[len(step.committed)] += 1
            self._nodes += len(step.tokens)
        elif step.index and step.committed:
            self._plain_lengths[len(step.committed)] += 1
        waiting = self._open.pop(step.request, None)
        if not waiting and table:
            waiting = _Open(([-2] * _REACH + last_tokens)[-_REACH:])
        if waiting:
            waiting.text += step.committed
            if table:
                waiting.tables.append((step.start, (table[0][:DEPTHS], table[1][:DEPTHS]), before))
            self._tally(waiting, finished=False)
            if waiting.tables:
                self._open[step.request] = waiting
        if len(self._open) > _MOST_OPEN:
            self._tally(self._open.pop(next(iter(self._open))), finished=True)

    def finish(self) -> None:
        while self._open:
            self._tally(self._open.popitem()[1], finished=True)

    def _tally(self, waiting: _Open, finished: bool) -> None:
        tables, text = waiting.tables, waiting.text
        while tables and (finished or len(text) >= len(tables[0][1][0]) + 2 * _REACH):
            start, (ids, log_probs), before = tables.popleft()
            if future := text[_REACH : _REACH + len(ids)]:
                rows, width = len(future), min(ids.shape[1], RANKS)
                hits = ids[:rows] == np.array(future)[:, None]
                self._rows[:rows] += 1
                self._hits[:rows, :width] += hits[:, :width]
                self._promised[:rows, :width] += np.exp(log_probs[:rows, :width])
                self._compare_offsets(ids[:, 0].tolist(), text, before)
                self.tables += 1
                if self.tables <= _ALL_ESTIMATED or self.tables % _STRIDE == 0:
                    path = np.where(hits.any(1), hits.argmax(1), -1).tolist()
                    self._estimate((*path, -1), log_probs.tolist(), len(text) - _REACH)
            if tables:
                del text[: tables[0][0] - start]

    def _compare_offsets(self, likeliest: list[int], text: list[int], before: list[int]) -> None:
        text = text[: len(likeliest) + 2 * _REACH]
        likeliest = likeliest[: max(len(text) - 2 * _REACH, 0)]  # rows that every offset can hit
        hits = {by: sum(map(int.__eq__, likeliest, text[_REACH + by :])) for by in OFFSETS}
        hits[STALE] = sum(map(int.__eq__, likeliest, before + text[_REACH:]))
        self._offset_hits.update(hits)
        # A text that loops repeats its trials, which would count as fresh evidence.
        trial = hash((*likeliest, *text))
        if len(self._trials) < _MOST_TRIALS and trial not in self._trials:
            self._trials.add(trial)
            self._wins.update(by for by in hits if hits[by] > hits[0])
            self._losses.update(by for by in hits if hits[by] < hits[0])

    def _estimate(self, path: tuple[int, ...], log_probs: list[list[float]], left: int) -> None:
        """What each tree would have kept, from the ranks of the tokens that followed."""
        candidates = enumerate(islice(best_first(log_probs), max(BUDGETS)))
        places = [place for place, (ranks, _) in candidates if ranks == path[: len(ranks)]]
        chain = next(depth for depth, rank in enumerate(path) if rank)
        drafts = [chain, *(sum(place < budget for place in places) for budget in BUDGETS)]
        weight = 1 if self.tables <= _ALL_ESTIMATED else _STRIDE
        self._kept += weight * np.minimum(np.add(drafts, 1), left)
        self._weight += weight

    def out_of_step(self) -> str:
        """A sign test: a sound table hits the text at its own place at least as often as nearby."""
        chances = {by: _tail(self._wins[by], self._losses[by]) for by in (*OFFSETS, STALE) if by}
        by = min(chances, key=lambda by: (chances[by], self._losses[by] - self._wins[by]))
        if chances[by] * len(chances) > FALSE_ALARM:
            return ""
        due = "the previous step's row d" if by == STALE else f"row d{by:+}"
        return (
            f"the table's rows are out of step: row d predicts the token that {due} should. "
            f"Over the whole trace, that fits the text better in {self._wins[by]} steps, and worse "
            f"in {self._losses[by]} (the chance of a false alarm is at most {FALSE_ALARM:g})"
        )

    def broken_promise(self) -> str:
        """No fault by itself, since a drafter may be overconfident on text unlike its training."""
        hits, promised = self._hits[0, 0], self._promised[0, 0]
        if hits >= promised / 2 or promised - hits < 3 * math.sqrt(promised):
            return ""
        return (
            f"The drafter's first guess was right in {hits:.0f} steps, where its own probabilities "
            f"promise {promised:.0f}. Its inputs may be wrong, or its table stale."
        )

    @property
    def tokens_per_step(self) -> float | None:
        lengths = self.lengths or self._plain_lengths
        return sum(n * count for n, count in lengths.items()) / lengths.total() if lengths else None

    def summary(self) -> dict[str, Any]:
        """`hit_rate` and `promised` are indexed by the table's row, and then by rank."""
        found: dict[str, Any] = {"steps_by_length": dict(sorted(self.lengths.items()))}
        if self.lengths:
            found["mean_nodes"] = self._nodes / self.lengths.total()
        if self.tables:
            rows = self._rows[self._rows > 0, None]
            width = max(int(self._promised.any(0).sum()), 1)
            chain, *trees = (self._kept / self._weight).round(3).tolist()
            found |= {
                "hit_rate": (self._hits[: len(rows), :width] / rows).round(4).tolist(),
                "promised": (self._promised[: len(rows), :width] / rows).round(4).tolist(),
                "hits_by_offset": {by: self._offset_hits[by] for by in OFFSETS},
                "chain": chain,
                "by_budget": dict(zip(BUDGETS, trees, strict=True)),
            }
        return found


def _tail(wins: int, losses: int) -> float:
    """The chance of at least as many wins with a fair coin."""
    count = wins + losses
    whole = math.lgamma(count + 1) - count * math.log(2)
    terms = (
        whole - math.lgamma(n + 1) - math.lgamma(count - n + 1) for n in range(wins, count + 1)
    )
    return sum(map(math.exp, terms))
