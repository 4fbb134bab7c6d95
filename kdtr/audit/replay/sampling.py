"""Whether sampled tokens have the model's distribution: a test by betting (docs/appendix.md).

Each bet is on a set of tokens that is known before the token is. The drafter's table gives some.
The tree's nodes give none, because they may have been drawn, and then they sway a lossless rule.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kdtr.audit.replay.target import Floats
from kdtr.audit.trace import Request
from kdtr.reference.filters import filtered

RISK = 2.5e-4  # the chance that one test by betting fails a sound engine. A run has four at most
RANKS, DRAFT_RANKS, TAILS = (1, 2, 5), (1, 3, 8), (1e-8, 1e-5, 1e-3, 1e-2, 0.1, 0.3)
NAMES = (
    *(f"in the model's top {rank}" for rank in RANKS),
    *(f"in the drafter's top {rank}" for rank in DRAFT_RANKS),
    *(f"among the least likely tokens, which hold {tail:g} of the probability" for tail in TAILS),
    "as likely or unlikely as the token before, as when both use one random number",
    "in the same half of the ids as the token before, as when both use one random number",
)
_SIZES = 16 * 0.6 ** np.arange(13)
BETS = np.concatenate([_SIZES, -_SIZES])  # each is a shift of a set's log-odds


class Draw(NamedTuple):
    chances: Floats  # of each set of NAMES
    hits: Floats
    slack: float  # how far rounding may move a set's log-odds


class Bias(NamedTuple):
    group: int  # the one with which the evidence was enough
    detail: str


def cutoffs(logits: Floats, request: Request, tolerance: float) -> tuple[float, float]:
    """No sound engine keeps a token far below the first logit. Each keeps those from the second."""
    if request.greedy:
        return float(logits.max()), np.inf
    if not request.top_k and request.top_p == 1 and not request.min_p:
        return -np.inf, -np.inf
    rows, temperature, p = logits.astype(np.float64), request.temperature, request.top_p
    odds = np.exp(min(tolerance / temperature, 30))
    more, fewer = (p * each / (1 - p + p * each) for each in (odds, 1 / odds))
    if np.isinf(rows).any():  # a server shows too few tokens to place top_p
        more = 1
    wide = filtered(
        rows, temperature, request.top_k, more, request.min_p / odds, joint_filters=True
    )
    narrow = filtered(rows, temperature, request.top_k, fewer, request.min_p * odds)
    best_cut = rows[narrow == -np.inf].max(initial=-np.inf)
    return wide[wide > -np.inf].min(), max(narrow[narrow > -np.inf].min(), best_cut + tolerance)


class Sets:
    """Chances are among the tokens from `cutoff` up, and a token below it is not counted."""

    def __init__(
        self, logits: Floats, cutoff: float, temperature: float, drafted: list[int], noise: float
    ) -> None:
        self._logits, self._drafted, self._slack = logits, drafted, noise / temperature
        self._cutoff = max(cutoff, -1e30)
        ranked = np.sort(logits[logits >= self._cutoff]).astype(np.float64)
        self._levels = self._chances = np.empty(0)
        if len(ranked) < 2:
            return
        shares = np.exp((ranked - ranked[-1]) / temperature)
        below = np.concatenate([[0], shares.cumsum()]) / shares.sum()
        ends = [*(max(len(ranked) - rank, 0) for rank in RANKS), *below.searchsorted(TAILS) - 1]
        ends.append(np.abs(below[:-1] - 0.5).argmin())
        self._levels = ranked[ends]
        under = below[ranked.searchsorted(self._levels)]
        own = logits[drafted].astype(np.float64)
        own = np.exp((own - ranked[-1]) / temperature) * (own >= cutoff) / shares.sum()
        by_draft = [own[:rank].sum() for rank in DRAFT_RANKS]
        by_id = np.where(logits >= self._cutoff, np.exp((logits - ranked[-1]) / temperature), 0)
        by_id = by_id.cumsum(dtype=np.float64) / by_id.sum(dtype=np.float64)
        self._middle = np.abs(by_id - 0.5).argmin()
        low_ids = by_id[self._middle]
        self._chances = np.array(
            [*1 - under[: len(RANKS)], *by_draft, *under[len(RANKS) :], low_ids]
        )

    def draw(self, token: int | None) -> Draw | None:
        if token is None or self._logits[token] < self._cutoff or not self._levels.size:
            return None
        under = self._logits[token] < self._levels
        by_draft = [token in self._drafted[:rank] for rank in DRAFT_RANKS]
        hits = np.array(
            [*~under[: len(RANKS)], *by_draft, *under[len(RANKS) :], token <= self._middle], float
        )
        return Draw(self._chances.clip(0, 1), hits, self._slack)


def following(draw: Draw, before: Draw | None) -> Draw:
    """The last two sets are halves. Bet on those in which the token before lay."""
    other = np.zeros(len(NAMES), bool)
    other[-2:] = before is not None and before.hits[-2:] == 0
    chances, hits = (np.where(other, 1 - each, each) for each in (draw.chances, draw.hits))
    return Draw(chances, hits, draw.slack)


def _shifted(chances: Floats, shift: Floats | float) -> Floats:
    raised = chances * np.exp(np.clip(shift, -30, 30))
    return np.asarray(raised / (1 - chances + raised))


def _log_factors(draws: Sequence[Draw]) -> Floats:
    """[draws, sets, bets]: what each bet multiplies the wealth by. Its mean is at most 1."""
    chances, hits, slack = (np.array(each) for each in zip(*draws, strict=True))
    worst = _shifted(chances[..., None], slack[:, None, None] * np.sign(BETS))
    return np.asarray(hits[..., None] * BETS - np.log1p(worst * np.expm1(BETS)))


def bias(groups: Sequence[Sequence[Draw]]) -> Bias | None:
    """The draws of a group may share random numbers, so each takes an equal part of the stake."""
    wealth = np.full((len(NAMES), len(BETS)), -np.log(len(NAMES) * len(BETS)))
    first = None
    for index, group in enumerate(groups):
        wealth += np.logaddexp.reduce(_log_factors(group)) - np.log(len(group))
        if first is None and np.logaddexp.reduce(wealth, axis=None) >= -np.log(RISK):
            first = index
    if first is None:
        return None
    best = wealth.max(axis=1)  # a plain bias also makes neighbours alike, so it is told first
    worst = (best[:-2] if best[:-2].max() > 0 else best).argmax()
    draws = [draw for group in groups for draw in group]
    seen, due = sum(d.hits[worst] for d in draws), sum(d.chances[worst] for d in draws)
    counts = f"{seen:.0f} of {len(draws)} are {NAMES[worst]}, where about {due:.1f} should be"
    return Bias(first, counts)


def least_bias(draws: Sequence[Draw]) -> float | None:
    """The gain in the likeliest token's mean probability that 9 runs of 10 would show."""
    chances = np.array([draw.chances[0] for draw in draws])
    missed = _log_factors([Draw(d.chances[:1], np.zeros(1), d.slack) for d in draws]).sum((0, 1))
    for shift in 0.02 * 1.05 ** np.arange(130):
        biased = _shifted(chances, shift)
        hits = biased.sum() - 1.28 * np.sqrt((biased * (1 - biased)).sum())
        if np.logaddexp.reduce(missed + hits * BETS) >= np.log(len(NAMES) * len(BETS) / RISK):
            return float((biased - chances).mean())
    return None
