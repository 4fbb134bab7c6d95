"""Where a port's outputs differ from a golden's. It grades nothing: a difference may be a tie."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.errors import InputError
from kdtr.fixtures.coerce import cast, describe_misfit
from kdtr.fixtures.compare import differing_bits, excess, only_in, real_slots
from kdtr.fixtures.op import Arrays, Golden
from kdtr.show.text import listed, number
from kdtr.show.tree import Forest, tree_of
from kdtr.spec import Role
from kdtr.spec.masks import unpack_mask

Array = NDArray[Any]

LISTS = {"accepted_path": "accept_len", "proposed": "commit_len"}
"""Outputs whose second axis counts steps, not nodes, and the outputs that give their lengths."""


@dataclass(frozen=True)
class Comparison:
    """One request's two trees, compared by node index. Padding slots are left out."""

    expected: Forest
    actual: Forest
    overall: list[str]
    by_node: dict[int, list[str]]

    @property
    def differs(self) -> bool:
        return bool(self.overall or self.by_node)


def conformed(golden: Golden, outputs: Arrays) -> tuple[Arrays, list[str]]:
    """The outputs that have the op's shapes, in its types, and notes on the rest."""
    if not outputs:
        names = ", ".join(golden.outputs)
        raise InputError(f"it holds no output of {golden.op.name}, which are {names}")
    usable, notes = {}, []
    for field in golden.op.outputs:
        array, shape = outputs.get(field.name), golden.outputs[field.name].shape
        if array is None:
            continue
        if array.shape != shape:
            notes.append(f"{field.name} has shape {list(array.shape)}, but should be {list(shape)}")
            continue
        # A tolerance applies to the value as it came, which need not fit the op's type.
        dtype = np.float64 if field.role is Role.APPROXIMATE else golden.outputs[field.name].dtype
        field = replace(field, dtype=dtype)
        usable[field.name], misfits = cast(field, array)
        lengths = (golden.inputs | golden.outputs).get(field.length)
        if lengths is not None:  # padding may hold anything, or be left out
            own = outputs.get(field.length, lengths)
            lengths = np.maximum(lengths, own) if own.shape == lengths.shape else lengths
            view = golden.op.spec.by_request(field, misfits)
            view[...] = only_in(real_slots(golden, field, {field.length: lengths}), view)
        if misfits.any():
            # A conversion that wraps or truncates could land on the expected value.
            is_whole = np.dtype(field.dtype).kind in "iu"
            stand_in = np.iinfo(usable[field.name].dtype).max if is_whole else np.nan
            usable[field.name] = np.where(misfits, stand_in, usable[field.name])
            notes.append(f"{describe_misfit(field, array, misfits)}; it is shown as {stand_in}")
    if not usable:
        raise InputError("; ".join(notes))
    if absent := [name for name in golden.outputs if name not in usable]:
        notes.append(f"not compared: {', '.join(absent)}")
    return usable, notes


def compare(golden: Golden, outputs: Arrays, request: int) -> Comparison:
    """Compare one request. `outputs` must have gone through `conformed`."""
    expected, actual = (tree_of(golden, each, request) for each in (golden.outputs, outputs))
    shared, most = sorted((len(expected), len(actual)))
    only = "missing" if len(actual) < len(expected) else "not expected"
    by_node = {node: [only] for node in range(shared, most)}
    overall: list[str] = []
    for field in (each for each in golden.op.outputs if each.name in outputs):
        name, bounds = field.name, golden.tolerances.get(field.name)
        if name not in expected.arrays:  # the whole batch shares it
            got, want = outputs[name], golden.outputs[name]
            if (marks := _marks(got, want, bounds)).any():
                overall.append(_first_value(name, got, want, marks))
            continue
        got, want = actual.arrays[name], expected.arrays[name]
        if name in LISTS or want.ndim == 0:
            overall += _overall(name, counted_part(actual, name), counted_part(expected, name))
            continue
        if bounds is not None:
            bounds = golden.op.spec.by_request(field, bounds)[request, :shared]
        for node, words in _by_node(name, got[:shared], want[:shared], bounds):
            by_node.setdefault(node, []).append(words)
    if "accepted_path" in outputs:
        for node in set(expected.path) ^ set(actual.path):
            words = "accepted" if node in actual.path else "not accepted"
            by_node.setdefault(node, []).append(words)
    return Comparison(expected, actual, overall, dict(sorted(by_node.items())))


def counted_part(tree: Forest, name: str) -> Array:
    """A request's output, without the padding if it is one of `LISTS`."""
    if name not in LISTS:
        return tree.arrays[name]
    length = tree.arrays.get(LISTS[name], tree.arrays.get("accept_len"))
    return tree.arrays[name][: None if length is None else max(int(length), 0)]


def _overall(name: str, got: Array, want: Array) -> Iterator[str]:
    if np.array_equal(got, want):
        return
    if got.ndim == 0:
        yield f"{name} is {got}, expected {want}"
        return
    # A long list is elided, so it is shown from the first difference.
    shared = min(len(got), len(want))
    start = int(np.append(got[:shared] != want[:shared], True).argmax())
    yield f"{name}[{start}:] is {listed(got[start:])}, expected {listed(want[start:])}"


def _marks(got: Array, want: Array, bounds: Array | None) -> Array:
    return differing_bits(got, want) if bounds is None else excess(got, want, bounds) > 1


def _by_node(name: str, got: Array, want: Array, bounds: Array | None) -> Iterator[tuple[int, str]]:
    marks = _marks(got, want, bounds)
    for node in np.flatnonzero(marks.any(axis=tuple(range(1, marks.ndim)))).tolist():
        if name == "visibility":
            yield node, _mask_row(got[node], want[node])
        else:
            yield node, _first_value(name, got[node, ...], want[node, ...], marks[node, ...])


def _first_value(name: str, got: Array, want: Array, marks: Array) -> str:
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
