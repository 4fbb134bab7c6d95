"""Best-first construction of a draft tree from a table of per-position log-probs."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import MAX_REFERENCE_BUDGET, integer, mask_words, real
from kdtr.reference.inputs import Arguments
from kdtr.reference.masks import pack_mask
from kdtr.results import Tree

Ranks = tuple[int, ...]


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
    log_probs, token_ids = Arguments().table(top_log_probs, top_token_ids, "D K")
    budget = integer("budget", budget, 0, MAX_REFERENCE_BUDGET)
    floor = None if min_score is None else real("min_score", min_score)

    index_of: dict[Ranks, int] = {(): 0}
    tokens: list[int] = []
    depths, parents, scores = [], [-1], [0.0]
    for ranks, score in best_first(log_probs[:, :budget].tolist()):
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


def tree_build(
    top_log_probs: ArrayLike,
    top_token_ids: ArrayLike,
    root_token: ArrayLike,
    budget: int,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
) -> Tree[NDArray[Any]]:
    """Build a tree for each request of [B, D, K] tables, padded to N = budget + 1 nodes.

    With `min_score`, a search ends at the first best candidate that scores no more than it.
    """
    arguments = Arguments()
    log_probs, token_ids = arguments.table(top_log_probs, top_token_ids, "B D K")
    roots = arguments.integers("root_token", root_token, "B")
    budget = integer("budget", budget, 0, MAX_REFERENCE_BUDGET)

    shape = (len(roots), budget + 1)
    out = Tree[NDArray[Any]](
        num_nodes=np.zeros(len(roots), np.int32),
        tokens=np.full(shape, integer("pad_token", pad_token), np.int32),
        parents=np.full(shape, -1, np.int32),
        depths=np.zeros(shape, np.int32),
        scores=np.full(shape, -np.inf),
        next_token=np.full(shape, -1, np.int32),
        next_sibling=np.full(shape, -1, np.int32),
        visibility=np.zeros((*shape, mask_words(budget + 1)), np.uint32),
    )
    for b, root in enumerate(roots):
        tree = build_ddtree_tree_from_topk(log_probs[b], token_ids[b], budget, min_score=min_score)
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
