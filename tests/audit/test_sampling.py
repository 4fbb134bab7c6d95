"""Both errors of the test of sampled tokens, by simulation. Run this file for finer figures."""

import numpy as np
import pytest

from kdtr.audit.replay import sampling
from kdtr.audit.trace import Request


def simulated(length, runs):
    """The stated least bias, and how many runs fail with no bias and with that one."""
    rng = np.random.default_rng(0)
    rows = rng.normal(0, 3, (length, 50))
    sets = [sampling.Sets(row, -np.inf, 1.0, list(row.argsort()[-3:]), 0.0) for row in rows]
    least = sampling.least_bias([each.draw(0) for each in sets])
    is_best = rows == rows.max(1, keepdims=True)

    def best_chance(shift):
        weights = np.exp(rows + shift * is_best)
        return (weights[is_best] / weights.sum(1)).mean()

    shift = next(s for s in np.arange(0, 9, 0.005) if best_chance(s) - best_chance(0) >= least)

    def fails(shift):
        tokens = (rows + shift * is_best + rng.gumbel(size=rows.shape)).argmax(1)
        draws = list(map(sampling.Sets.draw, sets, tokens))
        return bool(sampling.bias([[d] for d in map(sampling.following, draws, [None, *draws])]))

    return least, *(sum(fails(s) for _ in range(n)) for s, n in zip((0, shift), runs, strict=True))


def test_the_stated_bias_is_found_and_no_bias_is_not():
    least, false_alarms, found = simulated(100, (60, 60))
    assert (0.1 < least < 0.35, false_alarms) == (True, 0)
    assert 48 <= found < 60


@pytest.mark.parametrize("slack", [0, 0.1])
def test_no_bet_gains_on_average_within_the_slack(slack):
    chances = np.geomspace(1e-9, 0.999, len(sampling.NAMES))
    draws = [sampling.Draw(chances, np.full(len(chances), hit), slack) for hit in (0.0, 1.0)]
    miss, hit = np.exp(sampling._log_factors(draws))
    for shift in (-slack, 0, slack):
        true = 1 / (1 + (1 / chances[:, None] - 1) * np.exp(-shift))
        assert ((1 - true) * miss + true * hit).max() <= 1 + 1e-9


@pytest.mark.parametrize(
    ("settings", "cutoffs"),
    [
        ({"top_k": 2}, (-1, -1)),
        ({"min_p": np.exp(-0.99)}, (-1, 0)),  # rounding may keep the second token, or cut it
        ({"top_p": 0.7}, (-1, 0)),
    ],
)
def test_a_token_at_a_filters_edge_is_neither_wrong_nor_counted(settings, cutoffs):
    request = Request(None, 0, 0, [1], temperature=1, **settings)
    assert sampling.cutoffs(np.array([0, -1, -3.0]), request, 0.05) == cutoffs


if __name__ == "__main__":
    for length, runs in [(100, (5000, 300)), (600, (500, 200)), (5000, (0, 50))]:
        print(length, runs, simulated(length, runs), flush=True)
