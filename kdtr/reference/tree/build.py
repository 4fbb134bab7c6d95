"""Best-first construction of a draft tree from a table of per-position log-probs."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.results import Tree
from kdtr.spec import HostCall
from kdtr.spec.docs import documented
from kdtr.spec.masks import pack_mask
from kdtr.spec.tree import TREE_BUILD
from kdtr.spec.values import HostArray, refuse

Ranks = tuple[int, ...]

_ONE_REQUEST = replace(
    TREE_BUILD,
    inputs=[
        replace(field, axes=field.axes.removeprefix("B "))
        for field in TREE_BUILD.inputs
        if field.name not in ("root_token", "max_nodes")
    ],
)


@dataclass(frozen=True)
class DraftTree:
    """One request's tree. The two `node_` arrays leave the root out; the rest start with it."""

    node_token_ids: NDArray[np.int32]
    node_depths: NDArray[np.int32]
    parents: list[int]
    child_maps: list[dict[int, int]]  # for each node, token -> child
    visibility: NDArray[np.bool_]
    next_token: NDArray[np.int32]
    next_sibling: NDArray[np.int32]
    scores: NDArray[np.float64]


def best_first(log_probs: list[list[float]]) -> Iterator[tuple[Ranks, float]]:
    """Yield every candidate and its score, in the order that gives nodes their indices.

    A candidate is one rank for each depth down to its own. The heap orders by score, highest
    first, and then by rank tuple. Python floats are float64, and the order of each sum matters.
    """
    if not log_probs or not log_probs[0]:
        return
    frontier: list[tuple[float, Ranks]] = [(-log_probs[0][0], (0,))]
    while frontier:
        negated, ranks = heapq.heappop(frontier)
        score, row, rank = -negated, log_probs[len(ranks) - 1], ranks[-1]
        yield ranks, score
        if rank + 1 < len(row):
            sibling = score if score == -math.inf else (score - row[rank]) + row[rank + 1]
            heapq.heappush(frontier, (-sibling, (*ranks[:-1], rank + 1)))
        if len(ranks) < len(log_probs):
            child = score + log_probs[len(ranks)][0]
            heapq.heappush(frontier, (-child, (*ranks, 0)))


def build_ddtree_tree_from_topk(
    top_log_probs: ArrayLike,
    top_token_ids: ArrayLike,
    budget: int,
    *,
    min_score: float | None = None,
) -> DraftTree:
    """Build one request's tree of at most `budget` drafted nodes from [D, K] tables."""
    call = HostCall(_ONE_REQUEST, locals())
    candidates = best_first(_log_probs(call)[:, : call["budget"]].tolist())
    return _build(candidates, call["top_token_ids"], call["budget"], call["min_score"])


def _log_probs(call: HostCall) -> NDArray[np.float32]:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded: NDArray[np.float32] = call["top_log_probs"].astype(np.float32, copy=False)
    refuse("top_log_probs", rounded, ~(rounded < np.inf), "log-probs are finite or -inf")
    return rounded


def _build(
    candidates: Iterable[tuple[Ranks, float]],
    token_ids: NDArray[np.int32],
    budget: int,
    floor: float | None,
) -> DraftTree:
    index_of: dict[Ranks, int] = {(): 0}
    tokens: list[int] = []
    depths, parents, scores = [], [-1], [0.0]
    for ranks, score in candidates:
        if len(tokens) == budget or (floor is not None and score <= floor):
            break
        index_of[ranks] = len(parents)
        tokens.append(int(token_ids[len(ranks) - 1, ranks[-1]]))
        depths.append(len(ranks))
        parents.append(index_of[ranks[:-1]])
        scores.append(score)

    count = len(parents)
    child_maps: list[dict[int, int]] = [{} for _ in parents]
    visibility = np.eye(count, dtype=bool)
    for node in range(1, count):
        child_maps[parents[node]][tokens[node - 1]] = node
        visibility[node] |= visibility[parents[node]]
    next_token, next_sibling = np.full((2, count), -1, np.int32)
    for node in range(count - 1, 0, -1):
        next_sibling[node] = next_token[parents[node]]
        next_token[parents[node]] = node
    return DraftTree(
        node_token_ids=np.array(tokens, np.int32),
        node_depths=np.array(depths, np.int32),
        parents=parents,
        child_maps=child_maps,
        visibility=visibility,
        next_token=next_token,
        next_sibling=next_sibling,
        scores=np.array(scores),
    )


@documented(TREE_BUILD)
def tree_build(
    top_log_probs: ArrayLike,
    top_token_ids: ArrayLike,
    root_token: ArrayLike,
    budget: int,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: ArrayLike | None = None,
) -> Tree[HostArray]:
    """Build a tree for each request, padded to N nodes."""
    call = HostCall(TREE_BUILD, locals())
    log_probs = _log_probs(call)[..., : call["budget"]]
    return padded_trees(call, lambda b: best_first(log_probs[b].tolist()))


def padded_trees(
    call: HostCall, candidates: Callable[[int], Iterable[tuple[Ranks, float]]]
) -> Tree[HostArray]:
    """Each request's tree of its first `candidates(b)`, as far as the call's limits allow."""
    budget, max_nodes = call["budget"], call["max_nodes"]
    out = Tree(**call.padded_outputs())
    for b, root in enumerate(call["root_token"]):
        drafts = budget if max_nodes is None else max_nodes[b] - 1
        tree = _build(candidates(b), call["top_token_ids"][b], drafts, call["min_score"])
        out.num_nodes[b] = count = len(tree.parents)
        out.tokens[b, 0] = root
        out.tokens[b, 1:count] = tree.node_token_ids
        out.parents[b, :count] = tree.parents
        out.depths[b, 1:count] = tree.node_depths
        out.scores[b, :count] = tree.scores
        out.next_token[b, :count] = tree.next_token
        out.next_sibling[b, :count] = tree.next_sibling
        visible = np.eye(budget + 1, dtype=bool)
        visible[:count, :count] = tree.visibility
        out.visibility[b] = pack_mask(visible)
    return out
