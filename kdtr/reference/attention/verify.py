"""Attention of every tree node over a paged prefix and the nodes that it may see, in float64."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.errors import InputError
from kdtr.reference.attention.paged import Problem, Reals, Stream
from kdtr.results import Attention
from kdtr.spec.attention import VERIFY_ATTN_GQA, VERIFY_ATTN_MLA
from kdtr.spec.docs import documented
from kdtr.spec.values import HostArray

# Rows are taken a few at a time, so that a long prefix never needs the whole score matrix.
MOST_SCORES = 2**23

Rows = tuple[int, NDArray[np.intp], NDArray[np.intp]]
"""A request, and the node and the head of each row: an index into `q`, `output` and `lse`."""


@documented(VERIFY_ATTN_MLA)
def verify_attn_mla(
    q: ArrayLike,
    kv_cache: ArrayLike,
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    visibility: ArrayLike,
    num_nodes: ArrayLike,
    scale: float,
    v_dim: int,
    *,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    q_scale: float | None = None,
) -> Attention[HostArray]:
    """Multi-head latent attention in its absorbed form."""
    return _attend(Problem(VERIFY_ATTN_MLA, locals()))


@documented(VERIFY_ATTN_GQA)
def verify_attn_gqa(
    q: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    visibility: ArrayLike,
    num_nodes: ArrayLike,
    scale: float,
    *,
    window: int | None = None,
    v_dim: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    q_scale: float | None = None,
) -> Attention[HostArray]:
    """Grouped-query attention: head h of `q` uses head h // (H / H_kv) of the caches."""
    return _attend(Problem(VERIFY_ATTN_GQA, locals()))


def _attend(problem: Problem) -> Attention[HostArray]:
    out = Attention(**problem.padded_outputs())
    for stream in problem.streams():
        for rows, log_p, row_lse in softmaxes(problem, stream):
            out.output[rows] = np.exp(log_p) @ stream.values
            out.lse[rows] = row_lse
    return out


def softmaxes(problem: Problem, stream: Stream) -> Iterator[tuple[Rows, Reals, Reals]]:
    """Log-probabilities [rows, keys] and log-sum-exps [rows] of the rows that see any key."""
    seen = np.repeat(stream.visible.sum(axis=1, keepdims=True), len(stream.heads), axis=1)
    if problem.sinks is not None:
        seen -= problem.sinks[stream.heads] == -np.inf
    every_node, columns = np.nonzero(seen)
    every_head = stream.heads[columns]
    step = max(MOST_SCORES // len(stream.keys), 1)
    for start in range(0, len(every_node), step):
        node, head = every_node[start : start + step], every_head[start : start + step]
        q = problem.q[stream.request, node, head].astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            scores = problem.scale * (q @ stream.keys.T)
            if problem.softcap is not None:
                scores = problem.softcap * np.tanh(scores / problem.softcap)
        scores = np.where(stream.visible[node], scores, -np.inf)
        if problem.sinks is not None:
            scores[:, -1] = problem.sinks[head]
        top = scores.max(axis=1, keepdims=True)
        if not (np.abs(top) <= np.finfo(np.float32).max).all():
            raise InputError(f"request {stream.request}'s scores are too large for a float32 lse")
        scores -= top
        log_sum = np.log(np.exp(scores).sum(axis=1, keepdims=True))
        yield (stream.request, node, head), scores - log_sum, (top + log_sum)[:, 0]
