"""Best-first construction of a draft tree, where a token's log-prob depends on its parent."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.reference.tree.build import Ranks, padded_trees
from kdtr.results import Tree
from kdtr.spec import HostCall
from kdtr.spec.docs import documented
from kdtr.spec.tree import TREE_BUILD_LATTICE
from kdtr.spec.values import HostArray, refuse


def best_first(edges: NDArray[np.float32]) -> Iterator[tuple[Ranks, float]]:
    """Yield every candidate and its score: by score, highest first, and then by column tuple.

    No entry is above 0, so a candidate comes after its parent, and can wait until that is popped.
    """
    frontier: list[tuple[float, Ranks]] = [(-0.0, ())]
    while frontier:
        negated, columns = heapq.heappop(frontier)
        if columns:
            yield columns, -negated
        if len(columns) < len(edges) and edges.size:
            row = edges[len(columns), columns[-1] if columns else 0]
            for column, entry in enumerate(row.tolist()):
                heapq.heappush(frontier, (-(-negated + entry), (*columns, column)))


@documented(TREE_BUILD_LATTICE)
def tree_build_lattice(
    edge_log_probs: ArrayLike,
    top_token_ids: ArrayLike,
    root_token: ArrayLike,
    budget: int,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: ArrayLike | None = None,
) -> Tree[HostArray]:
    """`tree_build` for a drafter that scores each token given its parent."""
    call = HostCall(TREE_BUILD_LATTICE, locals())
    with np.errstate(over="ignore", invalid="ignore"):
        edges = call["edge_log_probs"].astype(np.float32, copy=False)
        illegal = ~(edges <= 0)
    illegal[:, :1, 1:] = False
    refuse("edge_log_probs", edges, illegal, "log-probs are at most 0, so apply log_softmax first")
    return padded_trees(call, lambda b: best_first(edges[b]))
