"""Sampling and walking: the simplest rule that verifies a sampled step without bias.

Its cases have tens of thousands of requests, so all of them take each step together.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.errors import InputError
from kdtr.reference.filters import OFF, Rows, check_sampling, target_probs
from kdtr.reference.tree.accept import children_from_links
from kdtr.results import Acceptance
from kdtr.spec import HostCall
from kdtr.spec.docs import documented
from kdtr.spec.sample import TREE_SAMPLE
from kdtr.spec.values import HostArray, refuse

Arguments = Mapping[str, Any]
SUM_TOLERANCE = 2.0**-6  # of a row of `draft_probs`, which may have passed through bfloat16


def _splitmix_finalizer(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def seeded_uniform(seed: HostArray, node: HostArray) -> NDArray[np.float32]:
    """The top 24 bits of SplitMix64's output number `low * 2^32 + node`, as a share of 1.

    `low` is the seed's low 32 bits. Its high 32, mixed, are the state that the generator starts
    from. They count as 0 in a seed that fits int32, so that its type does not change its draws.
    """
    bits = seed.astype(np.uint64)
    high = np.where(seed == seed.astype(np.int32), np.uint64(0), bits >> np.uint64(32))
    count = (bits << np.uint64(32) | node.astype(np.uint64)) + np.uint64(1)
    z = _splitmix_finalizer(_splitmix_finalizer(high) + count * np.uint64(0x9E3779B97F4A7C15))
    return np.asarray((z >> np.uint64(40)) / 2**24, np.float32)


def real_nodes(arguments: Arguments) -> NDArray[np.bool_]:
    """[B, N]: the nodes that are not padding, in requests that are not padding."""
    counts, limits = arguments["num_nodes"], arguments.get("max_commit")
    counts = counts if limits is None else counts * (limits > 0)
    return np.asarray(np.arange(arguments["tokens"].shape[1]) < counts[:, None])


def distinct_rows(rows: HostArray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where each distinct row of a matrix first is, and which of those each row is."""
    whole = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    return np.unique(whole, return_index=True, return_inverse=True)[1:]


def parents_from_links(arguments: Arguments) -> NDArray[np.int32]:
    """[B, N]: -1 for the root and for padding. Refuses links that form no tree."""
    counts = real_nodes(arguments).sum(axis=1)
    links = arguments["next_token"], arguments["next_sibling"]
    firsts, shapes = distinct_rows(np.column_stack([counts, *links]))
    parents = np.full((len(firsts), links[0].shape[1]), -1, np.int32)
    for shape, b in enumerate(firsts.tolist()):
        if count := counts[b]:
            first, sibling = (each[b, :count].tolist() for each in links)
            for node, children in enumerate(children_from_links(first, sibling, b)):
                parents[shape, children] = node
    return parents[shapes]


def node_probs(arguments: Arguments, requests: HostArray, nodes: HostArray) -> Rows:
    """[len(requests), V]: the target's distribution after one node of each of these requests."""
    chosen = dict(arguments)
    for name in "logits", "allowed", "temperature", *OFF:
        if (array := arguments.get(name)) is not None:
            chosen[name] = array[requests, nodes, None] if array.ndim > 1 else array[requests]
    return target_probs(chosen)[:, 0]


def child_with(tokens: HostArray, parents: HostArray, nodes: HostArray, token: HostArray) -> Any:
    """For each tree, the highest-numbered child of its node that has its token, or -1."""
    matches = (parents == nodes[:, None]) & (tokens == token[:, None])
    return np.where(matches, np.arange(tokens.shape[1]), -1).max(axis=1)


def committed_length(arguments: Arguments, proposed: HostArray, accept_len: HostArray) -> Any:
    """[B]: `accept_len`, cut after the first stop token and at `max_commit`."""
    lengths = accept_len
    if (stop_tokens := arguments.get("stop_tokens")) is not None:
        before_a_stop = np.isin(proposed, stop_tokens).cumsum(axis=1) == 0
        lengths = np.minimum(lengths, before_a_stop.sum(axis=1) + 1)
    limits = arguments.get("max_commit")
    return lengths if limits is None else np.minimum(lengths, limits)


def _check_drafts(tokens: HostArray, parents: HostArray, draft_probs: HostArray) -> None:
    """Refuse children that cannot have been drawn from their parents' rows."""
    b, child = np.nonzero(parents >= 0)
    parent, token, size = parents[b, child], tokens[b, child], draft_probs.shape[2]
    drawn_from = np.zeros(tokens.shape, np.bool_)
    drawn_from[b, parent] = True
    negative = drawn_from[..., None] & ~(draft_probs >= 0)
    refuse("draft_probs", draft_probs, negative, "it must be a probability")
    sums = draft_probs.sum(axis=2, dtype=np.float64, where=drawn_from[..., None])
    if (off := np.argwhere(drawn_from & (abs(sums - 1) > SUM_TOLERANCE))).size:
        raise InputError(f"draft_probs{off[0].tolist()} sums to {sums[tuple(off[0])]:.6g}, not 1")
    undrawable = np.ones(len(b), np.bool_)
    draws = (b * tokens.shape[1] + parent) * size + token.clip(0, size - 1)
    firsts = np.unique(draws, return_index=True)[1]
    undrawable[firsts] = draft_probs.reshape(-1)[draws[firsts]] == 0
    bad = np.zeros(tokens.shape, np.bool_)
    bad[b, child] = undrawable | (token < 0) | (token >= size)
    refuse("tokens", tokens, bad, "drawing from draft_probs without replacement cannot give it")


@documented(TREE_SAMPLE)
def tree_sample(
    tokens: ArrayLike,
    next_token: ArrayLike,
    next_sibling: ArrayLike,
    num_nodes: ArrayLike,
    logits: ArrayLike,
    temperature: ArrayLike,
    seed: ArrayLike,
    *,
    draft_probs: ArrayLike | None = None,
    allowed: ArrayLike | None = None,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    joint_filters: bool = False,
    stop_tokens: ArrayLike | None = None,
    max_commit: ArrayLike | None = None,
) -> Acceptance[NDArray[np.int32]]:
    """`target_pick` with uniforms made from `seed`, and then `tree_accept`.

    This is one right answer. A port may use any rule and any generator, as long as the tokens that
    it commits, continued by the target's own probabilities, have the target's distribution.
    """
    call = HostCall(TREE_SAMPLE, locals())
    real, parents = real_nodes(call.values), parents_from_links(call.values)
    check_sampling(call.values, real)
    if draft_probs is not None:
        _check_drafts(call["tokens"], parents, call["draft_probs"])

    out = Acceptance(**call.padded_outputs())
    walking = np.flatnonzero(real[:, 0])
    nodes, depth = np.zeros_like(walking), 0
    while walking.size:
        sums = node_probs(call.values, walking, nodes).cumsum(axis=1)
        uniform = seeded_uniform(call["seed"][walking], nodes)
        token = (sums > uniform[:, None] * sums[:, -1:]).argmax(axis=1)
        out.accepted_path[walking, depth], out.proposed[walking, depth] = nodes, token
        out.accept_len[walking] = depth = depth + 1
        nodes = child_with(call["tokens"][walking], parents[walking], nodes, token)
        walking, nodes = walking[nodes >= 0], nodes[nodes >= 0]
    out.commit_len[:] = committed_length(call.values, out.proposed, out.accept_len)
    out.proposed[np.arange(real.shape[1]) >= out.commit_len[:, None]] = -1
    return out
