"""One request's tree in a form that can always be drawn, however malformed its arrays are."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.fixtures.op import Arrays, Golden
from kdtr.show.text import listed
from kdtr.spec import Field, Role
from kdtr.spec.masks import unpack_mask

NO_PARENT = -1
LINKS = {"next_token", "next_sibling"}
_SHAPES = {"parents", "visibility", *LINKS}  # each gives a tree's shape


@dataclass(frozen=True)
class Forest:
    """A node with no usable parent becomes a root of its own, and `defects` says why."""

    arrays: Arrays  # the request's inputs and outputs, without the batch axis
    parents: list[int]
    defects: dict[int, str]
    path: list[int]  # the accepted nodes

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def children(self) -> dict[int, list[int]]:
        """The roots are the children of `NO_PARENT`."""
        children: dict[int, list[int]] = {node: [] for node in range(NO_PARENT, len(self))}
        for node, parent in enumerate(self.parents):
            children[parent].append(node)
        return children

    @cached_property
    def depths(self) -> dict[int, int]:
        """Each node's depth, in depth-first order."""
        depths: dict[int, int] = {}
        stack = self.children[NO_PARENT][::-1]
        while stack:
            node = stack.pop()
            depths[node] = depths.get(self.parents[node], -1) + 1
            stack += self.children[node][::-1]
        return depths

    def ancestors(self, node: int) -> Iterator[int]:
        """The node itself, and then those above it up to its root."""
        while node != NO_PARENT:
            yield node
            node = self.parents[node]

    def hanging(self, nodes: Container[int]) -> Counter[int]:
        """For each node, how many of `nodes` lie below it with no other node between."""
        counts: Counter[int] = Counter()
        for node in filter(nodes.__contains__, reversed(self.depths)):
            counts[self.parents[node]] += 1 + counts[node]
        return counts

    def links(self) -> Arrays:
        """The links that the parents imply, with siblings in index order."""
        first, sibling = np.full((2, len(self)), -1, np.int32)
        for node in range(len(self)):
            if children := self.children[node]:
                first[node], sibling[children[:-1]] = children[0], children[1:]
        return {"next_token": first, "next_sibling": sibling}

    def mask(self, size: int) -> NDArray[np.bool_]:
        """[size, size]: the request's own mask if it has one, else each node's ancestors."""
        mask = np.zeros((size, size), np.bool_)
        if "visibility" in self.arrays:
            mask[: len(self)] = unpack_mask(self.arrays["visibility"][: len(self)], size)
            return mask
        for node in self.depths:
            if self.parents[node] != NO_PARENT:
                mask[node] = mask[self.parents[node]]
            mask[node, node] = True
        return mask


def has_tree(golden: Golden) -> bool:
    names = _request_fields(golden).keys() & (golden.inputs | golden.outputs)
    return "num_nodes" in names and bool(names & _SHAPES)


def answers_with_tree(golden: Golden) -> bool:
    """Whether the op builds or walks a tree, and doesn't only compute values on one."""
    return has_tree(golden) and bool(golden.outputs.keys() & {*_SHAPES, "accepted_path"})


def _request_fields(golden: Golden) -> dict[str, Field]:
    """The fields of which each request has a part of its own: all, if there is no batch."""
    spec = golden.op.spec
    fields = *spec.inputs, *spec.outputs
    batched = [field for field in fields if spec.batch_axis(field) is not None] or fields
    return {f.name: f for f in batched if f.name != "visibility" or f.role is Role.MASK}


def tree_of(golden: Golden, outputs: Arrays, request: int) -> Forest:
    """The tree in the golden's inputs and `outputs`, which have the op's shapes."""
    given = golden.inputs | outputs
    arrays = {
        name: golden.op.spec.by_request(field, given[name])[request, ...]
        for name, field in _request_fields(golden).items()
        if name in given
    }
    parents = _parents(arrays)
    defects = _detach_bad_parents(parents)
    if "visibility" in golden.inputs and "visibility" in arrays:
        defects = _not_a_path(arrays["visibility"], parents)
    length = max(int(arrays.get("accept_len", len(parents))), 0)
    path = arrays["accepted_path"][:length].tolist() if "accepted_path" in arrays else []
    return Forest(arrays, parents, defects, [node for node in path if 0 <= node < len(parents)])


def _parents(arrays: Arrays) -> list[int]:
    count = max(int(arrays["num_nodes"]), 0) if "num_nodes" in arrays else None
    if "parents" in arrays:
        return list(arrays["parents"][:count].tolist())
    if arrays.keys() >= LINKS:
        return _parents_by_links(
            arrays["next_token"][:count].tolist(), arrays["next_sibling"][:count].tolist()
        )
    return _parents_by_mask(arrays["visibility"][:count]) if "visibility" in arrays else []


def _parents_by_links(first: Sequence[int], sibling: Sequence[int]) -> list[int]:
    parents = [NO_PARENT] * len(first)
    for node, child in enumerate(first):
        while 0 <= child < len(parents) and parents[child] == NO_PARENT:
            parents[child] = node
            child = sibling[child]
    return parents


def _parents_by_mask(words: NDArray[Any]) -> list[int]:
    """A node's parent is the deepest of the other nodes that it sees."""
    mask = unpack_mask(words, len(words))
    depths = mask.sum(axis=1)
    np.fill_diagonal(mask, False)
    return [int((row * depths).argmax()) if row.any() else NO_PARENT for row in mask]


def _not_a_path(words: NDArray[Any], parents: list[int]) -> dict[int, str]:
    """Attention takes any mask, so find the rows that are not just a node and its ancestors."""
    mask = unpack_mask(words[: len(parents)], len(parents))
    implied = Forest({}, parents, {}, []).mask(len(parents))
    return {
        node: f"sees {listed(np.flatnonzero(mask[node]))}"
        for node in np.flatnonzero((mask != implied).any(axis=1)).tolist()
    }


def _detach_bad_parents(parents: list[int]) -> dict[int, str]:
    """Make `parents` a forest, in place, and say what was wrong with each node that is cut."""
    defects = {}
    for node, parent in enumerate(parents):
        if node == 0 and parent != NO_PARENT:
            defects[node] = f"the root has parent {parent}"
        elif node and parent == NO_PARENT:
            defects[node] = "no parent"
        elif node and not 0 <= parent < len(parents):
            defects[node] = f"parent {parent} is out of range"
    for node in defects:
        parents[node] = NO_PARENT

    reached_from: dict[int, int] = {}
    for start in range(len(parents)):
        node = start
        while node != NO_PARENT and node not in reached_from:
            reached_from[node] = start
            node = parents[node]
        if reached_from.get(node) == start:
            defects[node] = f"parent {parents[node]} makes a cycle"
            parents[node] = NO_PARENT
    return defects
