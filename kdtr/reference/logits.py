"""From rows of logits to a draft table, and to the target's token after each node."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import MAX_DEPTH, MAX_VOCABULARY, MAX_WIDTH, UNIFORM_NEEDED, integer
from kdtr.errors import InputError
from kdtr.reference.inputs import Arguments, refuse
from kdtr.results import Pick, TopK


def legal_row(logits: NDArray[Any], index: tuple[int, ...]) -> NDArray[np.float64]:
    """One row, widened. It must leave some token possible."""
    with np.errstate(invalid="ignore"):  # bfloat16 warns of a signalling NaN
        row: NDArray[np.float64] = logits[index].astype(np.float64)
    if (bad := np.flatnonzero(~(row < np.inf))).size:
        at = [*index, int(bad[0])]
        raise InputError(f"logits{at} is {row[bad[0]]}: logits are finite or -inf")
    if row.max() == -np.inf:
        raise InputError(f"logits{list(index)} has no finite value")
    return row


def draft_topk(logits: ArrayLike, k: int) -> TopK[NDArray[Any]]:
    """The `k` best tokens of each row of [B, D, V] logits, with ties to the lower id."""
    logits = Arguments().reals("logits", logits, "B D V")
    batch, depth, vocabulary = logits.shape
    integer("the depth D", depth, 0, MAX_DEPTH)
    integer("the vocabulary V", vocabulary, 1, MAX_VOCABULARY)
    shape = batch, depth, integer("k", k, 0, min(vocabulary, MAX_WIDTH))

    out = TopK[NDArray[Any]](np.empty(shape, np.float32), np.empty(shape, np.int32))
    for index in np.ndindex(batch, depth):
        row = legal_row(logits, index)
        out.top_token_ids[index] = best = np.argsort(-row, kind="stable")[: shape[2]]
        shifted = row - row.max()
        with np.errstate(over="ignore"):  # a log-prob below float32's range is -inf
            out.top_log_probs[index] = shifted[best] - np.log(np.exp(shifted).sum())
    return out


def cumulative(row: NDArray[np.float64], temperature: float) -> NDArray[np.float64]:
    """The distribution function of softmax(row / temperature), which ends at exactly 1."""
    sums = np.exp((row - row.max()) / temperature).cumsum()
    return np.asarray(sums / sums[-1])


def target_pick(
    logits: ArrayLike,
    *,
    num_nodes: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    uniform: ArrayLike | None = None,
) -> Pick[NDArray[Any]]:
    """The target's token for each row of [B, N, V] logits, and -1 for rows past `num_nodes`.

    It is the argmax, with ties to the lower id. For a request whose `temperature` is above 0, it is
    the first token at which the distribution function passes the row's `uniform`.
    """
    arguments = Arguments()
    logits = arguments.reals("logits", logits, "B N V")
    batch, slots, vocabulary = logits.shape
    integer("the vocabulary V", vocabulary, 1, MAX_VOCABULARY)
    if temperature is not None and uniform is None:
        raise InputError(UNIFORM_NEEDED)
    num_nodes = np.full(batch, slots) if num_nodes is None else num_nodes
    temperature = np.zeros(batch) if temperature is None else temperature
    uniform = np.zeros((batch, slots)) if uniform is None else uniform
    counts = arguments.counts("num_nodes", num_nodes, "B", slots)
    heats = arguments.reals("temperature", temperature, "B")
    draws = arguments.reals("uniform", uniform, "B N")
    real = np.arange(slots) < counts[:, None]
    legal = (heats >= 0) & (heats < np.inf)
    refuse("temperature", heats, (counts > 0) & ~legal, "it must be finite and not negative")
    legal = (draws >= 0) & (draws < 1)
    refuse("uniform", draws, real & (heats > 0)[:, None] & ~legal, "it must be in [0, 1)")

    picks = np.full((batch, slots), -1, np.int32)
    for b, node in np.argwhere(real).tolist():
        row = legal_row(logits, (b, node))
        if heats[b] > 0:
            picks[b, node] = np.argmax(cumulative(row, float(heats[b])) > float(draws[b, node]))
        else:
            picks[b, node] = np.argmax(row)
    return Pick(picks)
