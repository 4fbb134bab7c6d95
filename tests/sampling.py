"""Tests a pick by its distribution. `pick` takes the op's host arrays by name, and returns ids."""

import math

import numpy as np

SIGMAS = 4.75  # a right sampler fails for about one seed in a million
LEAST_EXPECTED = 20
TEMPERATURES = 0.6, 1.0, 2.5
MOST_ELEMENTS = 2**22  # of one call's logits


def chi_square_sigmas(counts, expected):
    """Pearson's statistic as a standard normal, by Wilson and Hilferty. Rare tokens are pooled."""
    order = np.argsort(expected, kind="stable")
    rare = np.searchsorted(expected[order].cumsum(), LEAST_EXPECTED) + 1
    rare = max(rare, np.count_nonzero(expected < LEAST_EXPECTED))
    seen, due = (np.r_[each[order[:rare]].sum(), each[order[rare:]]] for each in (counts, expected))
    freedom = len(due) - 1
    spread = 2 / (9 * freedom)
    return ((((seen - due) ** 2 / due).sum() / freedom) ** (1 / 3) - 1 + spread) / math.sqrt(spread)


def assert_samples_softmax(pick, dtype=np.float32, vocabulary=301, draws=4000, seed=0):
    """One row with impossible tokens at both ends and between, at three temperatures a call."""
    rng = np.random.default_rng(seed)
    row = rng.normal(size=vocabulary)
    row[rng.integers(1, vocabulary - 1, 24)] = math.log(vocabulary) + rng.uniform(-2, 0, 24)
    row[::7] = row[-1] = -np.inf
    row = row.astype(dtype)
    temperature = np.array(TEMPERATURES, np.float32)
    nodes = min(draws, 1000, max(MOST_ELEMENTS // (len(temperature) * vocabulary), 1))
    logits = np.tile(row, (len(temperature), nodes, 1))
    uniforms = rng.random((-(-draws // nodes), *logits.shape[:2]), np.float32)
    picks = np.hstack([pick(logits=logits, temperature=temperature, uniform=u) for u in uniforms])

    for heat, tokens in zip(TEMPERATURES, picks, strict=True):
        weights = np.exp(row.astype(np.float64) / heat)
        assert weights[tokens].all(), f"temperature {heat}: drew a token of probability 0"
        counts = np.bincount(tokens, minlength=vocabulary)
        sigmas = chi_square_sigmas(counts, weights / weights.sum() * len(tokens))
        assert sigmas < SIGMAS, f"temperature {heat}: {sigmas:.1f} sigmas from the distribution"
