"""The walk that accepts the longest drafted path the target model agrees with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import MAX_REFERENCE_BUDGET, integer
from kdtr.errors import InputError
from kdtr.reference.inputs import Arguments, as_array
from kdtr.results import Acceptance


def follow_verified_tree(
    child_maps: Sequence[Mapping[int, int]], posterior: ArrayLike
) -> tuple[list[int], int]:
    """Return the accepted node indices, root first, and the bonus token.

    `posterior[i]` is the target's next token after node i; a [1, N] array is taken as [N].
    """
    array = as_array("posterior", posterior)
    array = array[0] if array.ndim == 2 and len(array) == 1 else array
    predicted = Arguments().integers("posterior", array, "N").tolist()
    if not 0 < len(child_maps) <= len(predicted):
        raise InputError(
            f"a tree needs a root and a prediction for each node, but child_maps has "
            f"{len(child_maps)} nodes and posterior {len(predicted)} tokens"
        )
    path = [0]
    while (child := child_maps[path[-1]].get(predicted[path[-1]])) is not None:
        if not 0 <= child < len(child_maps) or child in path:
            raise InputError(f"child_maps[{path[-1]}] leads to {child}: out of range or a cycle")
        path.append(child)
    return path, predicted[path[-1]]


def children_from_links(
    next_token: list[int], next_sibling: list[int], request: int
) -> list[list[int]]:
    """Each node's children. Refuses links that leave the tree, meet or form a cycle."""
    count = len(next_token)
    linked = {0}
    for name, links in (("next_token", next_token), ("next_sibling", next_sibling)):
        for node, link in enumerate(links):
            if link == -1:
                continue
            where = f"{name}[{request}, {node}] is {link}"
            if not 0 <= link < count:
                raise InputError(f"{where}: out of range for a tree of {count} nodes")
            if link in linked:
                raise InputError(f"{where}: a cycle, or a second link to that node")
            linked.add(link)

    # With one link at most into each node, only a cycle is out of reach of every unlinked node.
    reached = [0, *set(range(count)) - linked]
    for node in reached:
        reached.extend(link for link in (next_token[node], next_sibling[node]) if link != -1)
    if len(reached) < count:
        node = min(set(range(count)) - set(reached))
        raise InputError(f"request {request}: the links that lead to node {node} form a cycle")

    children: list[list[int]] = [[] for _ in range(count)]
    for node, child in enumerate(next_token):
        while child != -1:
            children[node].append(child)
            child = next_sibling[child]
    return children


def tree_accept(
    tokens: ArrayLike,
    next_token: ArrayLike,
    next_sibling: ArrayLike,
    num_nodes: ArrayLike,
    target_predict: ArrayLike,
    *,
    stop_tokens: ArrayLike | None = None,
    max_commit: ArrayLike | None = None,
) -> Acceptance[NDArray[Any]]:
    """Walk each request's tree, and cut what it commits at a stop token and at `max_commit`.

    A request whose `num_nodes` or `max_commit` is 0 is padding: it gets lengths 0.
    """
    arguments = Arguments()
    tokens = arguments.integers("tokens", tokens, "B N")
    batch, slots = tokens.shape
    integer("the node count N", slots, 1, MAX_REFERENCE_BUDGET + 1)
    first = arguments.integers("next_token", next_token, "B N")
    sibling = arguments.integers("next_sibling", next_sibling, "B N")
    counts = arguments.counts("num_nodes", num_nodes, "B", slots)
    predicted = arguments.integers("target_predict", target_predict, "B N")
    stops = arguments.integers("stop_tokens", [] if stop_tokens is None else stop_tokens, "S")
    limits = counts if max_commit is None else arguments.counts("max_commit", max_commit, "B")

    out = Acceptance[NDArray[Any]](
        accepted_path=np.full((batch, slots), -1, np.int32),
        accept_len=np.zeros(batch, np.int32),
        proposed=np.full((batch, slots), -1, np.int32),
        commit_len=np.zeros(batch, np.int32),
    )
    for b, count in enumerate(counts):
        if count == 0 or limits[b] == 0:
            continue
        children = children_from_links(first[b, :count].tolist(), sibling[b, :count].tolist(), b)
        token = tokens[b].tolist()
        # Ascending order lets the highest index win among siblings with equal tokens.
        child_maps = [{token[child]: child for child in sorted(each)} for each in children]
        path, bonus = follow_verified_tree(child_maps, predicted[b])

        proposed = [*(token[node] for node in path[1:]), bonus][: limits[b]]
        length = next((i + 1 for i, each in enumerate(proposed) if each in stops), len(proposed))
        out.accepted_path[b, : len(path)] = path
        out.accept_len[b] = len(path)
        out.proposed[b, :length] = proposed[:length]
        out.commit_len[b] = length
    return out
