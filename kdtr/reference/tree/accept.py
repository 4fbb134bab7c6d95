"""The walk that accepts the longest drafted path the target model agrees with."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.errors import InputError
from kdtr.results import Acceptance
from kdtr.spec import Field, HostCall, OpSpec
from kdtr.spec.docs import documented
from kdtr.spec.tree import TREE_ACCEPT
from kdtr.spec.values import to_numpy

_POSTERIOR = OpSpec("follow_verified_tree", [Field("posterior", np.int32, "N")], [])


def follow_verified_tree(
    child_maps: Sequence[Mapping[int, int]], posterior: ArrayLike
) -> tuple[list[int], int]:
    """Return the accepted node indices, root first, and the bonus token.

    `posterior[i]` is the target's next token after node i; a [1, N] array is taken as [N].
    """
    array = to_numpy("posterior", posterior)
    array = array[0] if array.ndim == 2 and len(array) == 1 else array
    predicted = HostCall(_POSTERIOR, {"posterior": array})["posterior"].tolist()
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


@documented(TREE_ACCEPT)
def tree_accept(
    tokens: ArrayLike,
    next_token: ArrayLike,
    next_sibling: ArrayLike,
    num_nodes: ArrayLike,
    target_predict: ArrayLike,
    *,
    stop_tokens: ArrayLike | None = None,
    max_commit: ArrayLike | None = None,
) -> Acceptance[NDArray[np.int32]]:
    """Walk each request's tree, and cut what it commits at a stop token and at `max_commit`.

    A request whose `num_nodes` or `max_commit` is 0 is padding: it gets lengths 0.
    """
    call = HostCall(TREE_ACCEPT, locals())
    stops = [] if stop_tokens is None else call["stop_tokens"]
    limits = call["num_nodes" if max_commit is None else "max_commit"]

    out = Acceptance(**call.padded_outputs())
    for b, count in enumerate(call["num_nodes"]):
        if count == 0 or limits[b] == 0:
            continue
        first, sibling, token = (
            call[name][b, :count].tolist() for name in ("next_token", "next_sibling", "tokens")
        )
        children = children_from_links(first, sibling, b)
        # Ascending order lets the highest index win among siblings with equal tokens.
        child_maps = [{token[child]: child for child in sorted(each)} for each in children]
        path, bonus = follow_verified_tree(child_maps, call["target_predict"][b])

        proposed = [*(token[node] for node in path[1:]), bonus][: limits[b]]
        length = next((i + 1 for i, each in enumerate(proposed) if each in stops), len(proposed))
        out.accepted_path[b, : len(path)] = path
        out.accept_len[b] = len(path)
        out.proposed[b, :length] = proposed[:length]
        out.commit_len[b] = length
    return out
