"""From rows of logits to a draft table, and to the target's token after each node."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.reference.filters import check_sampling, filtered, masked, request_filters, weights
from kdtr.results import Pick, TopK
from kdtr.spec import HostCall
from kdtr.spec.docs import documented
from kdtr.spec.logits import DRAFT_TOPK, TARGET_PICK
from kdtr.spec.values import HostArray, refuse


@documented(DRAFT_TOPK)
def draft_topk(logits: ArrayLike, k: int) -> TopK[HostArray]:
    """The `k` best tokens of each row, with ties to the lower id."""
    call = HostCall(DRAFT_TOPK, locals())
    out = TopK(**call.padded_outputs())
    check_sampling(call.values, np.ones(call["logits"].shape[:2], np.bool_))
    for index in np.ndindex(call["logits"].shape[:2]):
        row = call["logits"][index].astype(np.float64)
        out.top_token_ids[index] = best = np.argsort(-row, kind="stable")[: call["k"]]
        shifted = row - row.max()
        with np.errstate(over="ignore"):  # a log-prob below float32's range is -inf
            out.top_log_probs[index] = shifted[best] - np.log(np.exp(shifted).sum())
    return out


def cumulative(row: NDArray[np.float64], temperature: float) -> NDArray[np.float64]:
    """The distribution function of softmax(row / temperature), which ends at exactly 1."""
    sums = weights(row, temperature).cumsum(axis=-1)
    return np.asarray(sums / sums[..., -1:])


@documented(TARGET_PICK)
def target_pick(
    logits: ArrayLike,
    *,
    num_nodes: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    uniform: ArrayLike | None = None,
    allowed: ArrayLike | None = None,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    joint_filters: bool = False,
) -> Pick[NDArray[np.int32]]:
    """The target's token after each node.

    It is the argmax, with ties to the lower id. For a request whose `temperature` is above 0, it is
    the first token at which the distribution function passes the row's `uniform`.

    The order is mask, temperature, top-k, top-p, min-p. Ties with the last token kept are kept.
    """
    call = HostCall(TARGET_PICK, locals())
    batch, slots, _ = call["logits"].shape
    counts = np.full(batch, slots) if num_nodes is None else call["num_nodes"]
    temperatures = np.zeros(batch) if temperature is None else call["temperature"]
    draws = np.zeros((batch, slots)) if uniform is None else call["uniform"]
    real = np.arange(slots) < counts[:, None]
    check_sampling(call.values, real)
    legal = (draws >= 0) & (draws < 1)
    refuse("uniform", draws, real & (temperatures > 0)[:, None] & ~legal, "it must be in [0, 1)")

    picks = call.padded_outputs()["target_predict"]
    for b in np.flatnonzero(counts):
        nodes, heat = np.s_[b, : counts[b]], float(temperatures[b])
        rows = masked(call["logits"][nodes], None if allowed is None else call["allowed"][nodes])
        if heat > 0:
            kept = filtered(rows, heat, **request_filters(call.values, b))
            picks[nodes] = (cumulative(kept, heat) > draws[nodes][:, None]).argmax(axis=1)
        else:
            picks[nodes] = rows.argmax(axis=1)
    return Pick(picks)
