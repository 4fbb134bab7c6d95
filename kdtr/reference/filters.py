"""The distribution that a request samples from: grammar mask, temperature, top-k, top-p, min-p.

Each filter keeps the tokens whose logit reaches a cut-off, so tokens that tie are kept together.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.errors import InputError
from kdtr.spec.masks import unpack_mask
from kdtr.spec.values import HostArray, refuse

Rows = NDArray[np.float64]
"""Logits, [..., V]. The functions here take one row or many."""

OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def masked(logits: HostArray, allowed: HostArray | None) -> Rows:
    """The logits in float64, with -inf for the tokens that the packed mask does not allow."""
    with np.errstate(invalid="ignore"):  # bfloat16 warns of a signalling NaN
        rows = logits.astype(np.float64)
    if allowed is not None:
        rows[~unpack_mask(allowed, rows.shape[-1])] = -np.inf
    return rows


def weights(rows: Rows, temperature: ArrayLike) -> Rows:
    """Probabilities as shares of the best token's."""
    return np.asarray(np.exp((rows - rows.max(axis=-1, keepdims=True)) / temperature))


def filtered(
    rows: Rows,
    temperature: Any,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    joint_filters: bool = False,
) -> Rows:
    """`rows` with -inf for the tokens that are cut. A setting is a scalar or [..., 1]."""
    if not np.any((top_k > 0) | (top_p < 1) | (min_p > 0)):
        return rows
    ranked = -np.sort(-rows)
    ranks, shares = np.arange(rows.shape[-1]), weights(ranked, temperature)

    def cutoff(kept: NDArray[np.bool_]) -> Rows:
        return np.asarray(np.where(kept | (ranks == 0), ranked, np.inf).min(axis=-1, keepdims=True))

    by_k = ranked >= cutoff((ranks < top_k) | (top_k == 0))
    sums = (shares if joint_filters else shares * by_k).cumsum(axis=-1)
    before = np.where(ranks > 0, np.roll(sums, 1, axis=-1), 0)
    by_p = (before < top_p * sums[..., -1:]) | (top_p >= 1)
    return np.where(rows >= cutoff(by_k & by_p & (shares >= min_p)), rows, -np.inf)


def request_filters(arguments: Mapping[str, Any], b: Any) -> dict[str, Any]:
    """The keywords of `filtered` for request `b`, which may be any numpy index."""
    given = {name: arguments[name][b] for name in OFF if arguments.get(name) is not None}
    return OFF | given | {"joint_filters": bool(arguments.get("joint_filters"))}


def target_probs(arguments: Mapping[str, Any]) -> Rows:
    """[B, N, V]: the distribution of each row, from a call's `logits`, `temperature` and filters.

    A greedy request has all its mass on the argmax. A row that `check_sampling` would refuse, as a
    padding row may be, gives junk.
    """
    rows = masked(arguments["logits"], arguments.get("allowed"))
    each_row = np.s_[:, None, None]
    temperature = arguments["temperature"][each_row]
    with np.errstate(all="ignore"):
        kept = filtered(rows, temperature, **request_filters(arguments, each_row))
        shares = weights(kept, temperature)
        argmax = np.arange(rows.shape[-1]) == rows.argmax(axis=-1, keepdims=True)
        return np.asarray(
            np.where(temperature > 0, shares / shares.sum(axis=-1, keepdims=True), argmax)
        )


def check_sampling(arguments: Mapping[str, Any], real: NDArray[np.bool_]) -> None:
    """Refuse illegal values in the rows that `real` [B, N] marks, and in their settings."""
    if (temperature := arguments.get("temperature")) is not None:
        active, legal = real.any(axis=1), (temperature >= 0) & (temperature < np.inf)
        refuse("temperature", temperature, active & ~legal, "it must be finite and not negative")
        sampled = active & (temperature > 0)
        if (top_k := arguments.get("top_k")) is not None:
            refuse("top_k", top_k, sampled & (top_k < 0), "it must not be negative; 0 is off")
        for name in ("top_p", "min_p"):
            if (share := arguments.get(name)) is not None:
                legal = (share >= 0) & (share <= 1)
                refuse(name, share, sampled & ~legal, "it must be from 0 to 1")

    logits, allowed = arguments["logits"], arguments.get("allowed")
    with np.errstate(invalid="ignore"):  # bfloat16 warns of a signalling NaN
        refuse("logits", logits, real[..., None] & ~(logits < np.inf), "logits are finite or -inf")
        possible = logits > -np.inf
    if (empty := np.argwhere(real & ~possible.any(axis=2))).size:
        raise InputError(f"logits{empty[0].tolist()} has no finite value")
    if allowed is not None:
        possible &= unpack_mask(allowed, logits.shape[2])
        if (empty := np.argwhere(real & ~possible.any(axis=2))).size:
            raise InputError(f"allowed{empty[0].tolist()} allows no token with a finite logit")
