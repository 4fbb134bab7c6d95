"""Attention of every tree node over a paged prefix and the nodes that it may see, in float64."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.errors import InputError
from kdtr.reference.attention.paged import Problem, Reals, Stream, gqa_problem, mla_problem
from kdtr.results import Attention

# Rows are taken a few at a time, so that a long prefix never needs the whole score matrix.
MOST_SCORES = 2**23

Rows = tuple[int, NDArray[np.intp], NDArray[np.intp]]
"""A request, and the node and the head of each row: an index into `q`, `output` and `lse`."""


def verify_attn_mla(
    q: ArrayLike,
    kv_cache: ArrayLike,
    page_table: ArrayLike,
    prefix_len: ArrayLike,
    visibility: ArrayLike,
    num_nodes: ArrayLike,
    scale: float,
    v_dim: int,
) -> Attention[NDArray[Any]]:
    """Absorbed MLA: all heads of `q` [B, N, H, C] share `kv_cache` [pages, page_size, C].

    A cached row is the key, and its first `v_dim` elements are the value.
    """
    return _attend(
        mla_problem(q, kv_cache, page_table, prefix_len, visibility, num_nodes, scale, v_dim)
    )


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
) -> Attention[NDArray[Any]]:
    """Head h of `q` [B, N, H, C] uses head h // (H / H_kv) of caches [pages, page_size, H_kv, C].

    With `window`, a node at position p sees only positions above p - window.
    """
    return _attend(
        gqa_problem(
            q, k_cache, v_cache, page_table, prefix_len, visibility, num_nodes, scale, window
        )
    )


def _attend(problem: Problem) -> Attention[NDArray[Any]]:
    output = np.zeros((*problem.q.shape[:3], problem.v_dim), problem.q.dtype)
    lse = np.full(problem.q.shape[:3], -np.inf, np.float32)
    for stream in problem.streams():
        for rows, log_p, row_lse in softmaxes(problem, stream):
            output[rows] = np.exp(log_p) @ stream.values
            lse[rows] = row_lse
    return Attention(output, lse)


def softmaxes(problem: Problem, stream: Stream) -> Iterator[tuple[Rows, Reals, Reals]]:
    """Log-probabilities [rows, keys] and log-sum-exps [rows] of the rows that see any key."""
    nodes = np.flatnonzero(stream.visible.any(axis=1))
    every_node, every_head = np.repeat(nodes, len(stream.heads)), np.tile(stream.heads, len(nodes))
    step = max(MOST_SCORES // len(stream.keys), 1)
    for start in range(0, len(every_node), step):
        node, head = every_node[start : start + step], every_head[start : start + step]
        q = problem.q[stream.request, node, head].astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            scores = np.where(stream.visible[node], problem.scale * (q @ stream.keys.T), -np.inf)
        top = scores.max(axis=1, keepdims=True)
        if not (np.abs(top) <= np.finfo(np.float32).max).all():
            raise InputError(f"request {stream.request}'s scores are too large for a float32 lse")
        scores -= top
        log_sum = np.log(np.exp(scores).sum(axis=1, keepdims=True))
        yield (stream.request, node, head), scores - log_sum, (top + log_sum)[:, 0]
