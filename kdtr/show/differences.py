"""Where a port's outputs differ from a golden's. It grades nothing: a difference may be a tie."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kdtr.errors import InputError
from kdtr.fixtures.coerce import cast
from kdtr.fixtures.compare import Array, differing_bits, excess
from kdtr.fixtures.op import Arrays, Golden
from kdtr.show.text import listed, number
from kdtr.show.tree import LINKS, NO_PARENT, Forest, tree_of
from kdtr.spec import Role
from kdtr.spec.masks import pack_mask, unpack_mask

LISTS = {"accepted_path": "accept_len", "proposed": "commit_len"}
"""Outputs whose second axis counts steps, not nodes, and the outputs that give their lengths."""
_ROUNDING = 1e-5  # the relative error of a score that was summed in float32


@dataclass(frozen=True)
class Comparison:
    """One request's two trees. Padding slots are left out."""

    expected: Forest
    actual: Forest
    pairs: dict[int, int]  # for each actual node, the expected node with the same path, if any
    overall: list[str]
    by_node: dict[int, list[str]]  # what differs at the actual nodes that have a pair

    @cached_property
    def missing(self) -> list[int]:
        return sorted(set(range(len(self.expected))) - set(self.pairs.values()))

    @cached_property
    def extra(self) -> list[int]:
        return sorted(set(range(len(self.actual))) - self.pairs.keys())

    @property
    def marked(self) -> tuple[list[int], list[int]]:
        """The nodes that differ, in the expected tree and in the actual one."""
        paired = [self.pairs[node] for node in self.by_node]
        return sorted([*self.missing, *paired]), sorted([*self.extra, *self.by_node])

    @property
    def differs(self) -> bool:
        return bool(self.overall or any(self.marked))

    def lines(self) -> Iterator[str]:
        """One for each node that differs, or for each whole subtree that only one side has."""
        yield from _subtrees(self.expected, self.missing, "missing: expected node")
        yield from _subtrees(self.actual, self.extra, "not expected: node")
        yield from (f"node {node}: {'; '.join(words)}" for node, words in self.by_node.items())


def conformed(golden: Golden, outputs: Arrays, is_error: bool) -> tuple[Arrays, list[str]]:
    """The outputs that have the op's shapes, in its types, and notes on the rest.

    Unless the answer was graded `error`, values that don't fit lie in padding, and get no note.
    """
    usable, notes = {}, []
    for field in (each for each in golden.op.outputs if each.name in outputs):
        name, array, want = field.name, outputs[field.name], golden.outputs[field.name]
        if array.shape != want.shape:
            notes.append(f"{name} has shape {list(array.shape)}, but should be {list(want.shape)}")
            continue
        # A tolerance applies to the value as it came, which need not fit the op's type.
        dtype: Any = np.dtype(np.float64) if field.role is Role.APPROXIMATE else want.dtype
        usable[name], misfits = cast(replace(field, dtype=dtype), array)
        if misfits.any():  # a conversion that wraps or truncates could land on the expected value
            shown = np.iinfo(dtype).max if dtype.kind in "iu" else np.nan
            usable[name] = np.where(misfits, shown, usable[name]).astype(dtype)
            if is_error:
                notes.append(f"{name}: a missing or out-of-range value is shown as {shown}")
    absent = ", ".join(name for name in golden.outputs if name not in usable)
    if not usable:
        raise InputError("; ".join(notes) or f"it holds no output of {golden.op.name}: {absent}")
    return usable, notes + [f"not compared: {absent}"] * bool(absent)


def compare(golden: Golden, outputs: Arrays, request: int) -> Comparison:
    """Compare one request's own outputs, which must have gone through `conformed`."""
    expected, actual = (tree_of(golden, each, request) for each in (golden.outputs, outputs))
    pairs = {node: node for node in range(min(len(expected), len(actual)))}
    if pairs and "tokens" in outputs and "tokens" in actual.arrays:
        pairs = _pair_by_path(expected, actual)
    nodes, twins = np.array(sorted(pairs.items()), int).reshape(-1, 2).T
    overall: list[str] = []
    if (moved := nodes != twins).any():
        first = f"node {nodes[moved][0]} is the expected node {twins[moved][0]}"
        overall.append(f"{moved.sum():,} of the shared paths lie at other indices: {first}")
    is_same_tree = len(expected) == len(actual) == len(pairs) and not moved.any()
    wanted = expected.arrays if is_same_tree else _renumbered(expected, actual, nodes, twins)

    by_node: dict[int, list[str]] = {}
    for field in golden.op.outputs:
        name, bounds = field.name, golden.tolerances.get(field.name)
        if name not in outputs or name not in expected.arrays:
            continue
        if name in LISTS or expected.arrays[name].ndim == 0:
            got, want = counted_part(actual, name), counted_part(expected, name)
            if name != "accepted_path" or [pairs.get(i) for i in got.tolist()] != want.tolist():
                overall += _overall(name, got, want, name == "accepted_path")
            continue
        got, want = actual.arrays[name][nodes], wanted[name][nodes]
        marks = differing_bits(got, want)
        if bounds is not None:
            marks = excess(got, want, golden.op.spec.by_request(field, bounds)[request, twins]) > 1
        elif name == "scores" and (close := marks & np.isclose(got, want, _ROUNDING, 0)).any():
            overall.append(f"scores differ in their last digits at {close.sum():,} of the nodes")
            marks &= ~close
        for row in np.flatnonzero(marks.any(axis=tuple(range(1, marks.ndim)))).tolist():
            words = _node_words(name, got[row, ...], want[row, ...], marks[row, ...])
            by_node.setdefault(int(nodes[row]), []).append(words)
    if "accepted_path" in outputs:
        for node, twin in pairs.items():
            if (node in actual.path) != (twin in expected.path):
                words = "accepted" if node in actual.path else "not accepted"
                by_node.setdefault(node, []).append(words)
    return Comparison(expected, actual, pairs, overall, dict(sorted(by_node.items())))


def _pair_by_path(expected: Forest, actual: Forest) -> dict[int, int]:
    """Pairs nodes that the same tokens lead to, so that one extra node shifts nothing."""
    wanted, given = (tree.arrays["tokens"].tolist() for tree in (expected, actual))
    free: dict[tuple[int | None, int], list[int]] = {}
    for node, parent in enumerate(expected.parents):
        free.setdefault((parent, wanted[node]), []).append(node)
    pairs = {0: 0}
    for node in actual.depths:
        parent = actual.parents[node]
        # Siblings may share a token. They are then paired in index order.
        if parent != NO_PARENT and (twins := free.get((pairs.get(parent), given[node]))):
            pairs[node] = twins.pop(0)
    return pairs


def _renumbered(expected: Forest, actual: Forest, nodes: Array, twins: Array) -> Arrays:
    """The expected arrays, as they would be with each of `twins` at its index in `nodes`."""
    wanted = {name: array.copy() for name, array in expected.arrays.items() if array.ndim}
    slots = max(len(expected), len(actual))
    for name, array in wanted.items():
        if len(array) >= slots:
            array[nodes] = expected.arrays[name][twins]
    implied = {"parents": np.array(actual.parents), **actual.links()}
    for name in wanted.keys() & {"parents", *LINKS}:
        wanted[name][: len(actual)] = implied[name]
    if "visibility" in wanted:
        size = len(wanted["visibility"])
        wanted["visibility"] = pack_mask(renumbered_mask(expected, nodes, twins, size))
    return wanted


def renumbered_mask(expected: Forest, nodes: Array, twins: Array, size: int) -> Array:
    mask = np.zeros((size, size), np.bool_)
    mask[np.ix_(nodes, nodes)] = expected.mask(size)[np.ix_(twins, twins)]
    return mask


def _subtrees(tree: Forest, nodes: list[int], label: str) -> Iterator[str]:
    below = tree.hanging(members := set(nodes))
    for top in (node for node in nodes if tree.parents[node] not in members):
        parts = [f"{label} {top}"]
        if top in tree.defects:
            parts.append(tree.defects[top])
        elif "tokens" in tree.arrays:
            parts.append(f"path {listed(tree.arrays['tokens'][[*tree.ancestors(top)][::-1]])}")
        if "scores" in tree.arrays:
            parts.append(f"score {tree.arrays['scores'][top]:.7g}")
        yield ", ".join(parts) + f", and {below[top]:,} below it" * (below[top] > 0)


def counted_part(tree: Forest, name: str) -> Array:
    """A request's output, without the padding if it is one of `LISTS`."""
    if name not in LISTS:
        return tree.arrays[name]
    length = tree.arrays.get(LISTS[name], tree.arrays.get("accept_len"))
    return tree.arrays[name][: None if length is None else max(int(length), 0)]


def _overall(name: str, got: Array, want: Array, other_nodes: bool) -> list[str]:
    if np.array_equal(got, want):
        return [f"{name} has the expected indices, but they hold other paths"] * other_nodes
    if got.ndim == 0:
        return [f"{name} is {got}, expected {want}"]
    # A long list is elided, so it is shown from the first difference.
    shared = min(len(got), len(want))
    start = int(np.append(got[:shared] != want[:shared], True).argmax())
    return [f"{name}[{start}:] is {listed(got[start:])}, expected {listed(want[start:])}"]


def _node_words(name: str, got: Array, want: Array, marks: Array) -> str:
    if name == "visibility":
        return _mask_row(got, want)
    index = tuple(int(i) for i in np.unravel_index(marks.argmax(), marks.shape))
    return f"{name}{list(index) or ''} is {number(got[index])}, expected {number(want[index])}"


def _mask_row(got: Array, want: Array) -> str:
    sides: dict[str, Array] = {"adds": got & ~want, "lacks": want & ~got}
    parts = [
        f"{verb} {listed(np.flatnonzero(unpack_mask(words, 8 * words.nbytes)))}"
        for verb, words in sides.items()
        if words.any()
    ]
    return f"visibility {' and '.join(parts)}"
