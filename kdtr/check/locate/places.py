"""Says where in the outputs the errors lie, and what the wrong values are."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kdtr.check.locate.conditions import CHANCE, log_chance
from kdtr.check.locate.declared import depths, real_entries
from kdtr.check.matching import Answer, unlike
from kdtr.fixtures.compare import Array, Marks, differing_bytes, index_of_max
from kdtr.fixtures.op import Arrays, Golden
from kdtr.spec import Field, Role
from kdtr.spec.values import is_real

_NOUNS = {"N": "node", "D": "row", "k": "rank", "layers": "layer", "slots": "slot"}
_NOUNS |= dict.fromkeys(("H", "HV"), "head") | dict.fromkeys(("C", "CV", "v_dim"), "channel")
_NOUNS |= {"CK": "key channel", "W": "mask word", "page_size": "page offset", "pages": "page"}
_MOST_READ = 2**22  # elements of an output
_MOST_OUTPUTS = 3  # that are wrong; if more are, it is another tree, and places in it mean little
_LEAST_VALUES = 4  # wrong entries, to say what they have in common

Spread = tuple[Array, Array]
"""Along one axis: the indices at which there are errors, and all at which there could be."""


@dataclass
class Errors:
    """Those of one answer."""

    differs: dict[str, bool]  # for each output, whether it is unlike the golden's
    spreads: dict[str, dict[str, Spread]]  # for each output that is wrong, by the axis's noun
    traits: dict[str, list[str]]  # what all its wrong entries have in common
    count: int
    requests: Array | None


def errors_of(answer: Answer) -> Errors | None:
    """None for a random op, whose sound answers differ from the golden too."""
    golden, got = answer.golden, answer.outputs
    spec = golden.op.spec
    if golden.op.chance or any(array.size > _MOST_READ for array in got.values()):
        return None
    golden = answer.own or golden
    errors, requests = Errors({}, {}, {}, 0, None), []
    for field in (each.settled(golden.inputs) for each in spec.outputs if each.name in got):
        # A tree that is cut short implies its own size, but that is where it went wrong.
        name = field.name
        want = (answer.golden if name == "num_nodes" else golden).outputs[name]
        judged = real_entries(spec, field, want.shape, golden.inputs | golden.outputs)
        returned = real_entries(spec, field, want.shape, golden.inputs | got)
        # A reader compares with the golden, so no finding may be false of that comparison.
        apparent = unlike(answer.golden, field, got[name], answer.golden.outputs[name])
        apparent &= judged | returned
        errors.differs[name] = bool(apparent.any())
        judged &= returned
        if not (marks := unlike(golden, field, got[name], want) & judged).any():
            continue
        if name in golden.inputs:  # most of a pool is never written
            judged = marks | differing_bytes(want, golden.inputs[name])
        errors.spreads[name] = spread = dict(_spreads(golden, field, marks, judged))
        traits = _traits(field, got[name], want, golden.inputs.get(name), marks)
        errors.traits[name] = list(traits) if np.array_equal(marks, apparent) else []
        errors.count += int(np.count_nonzero(marks))
        requests += [spread["request"][0]] if "request" in spread else []
    errors.requests = np.unique(np.concatenate(requests)) if requests else None
    return errors if errors.count else None


def _spreads(
    golden: Golden, field: Field, marks: Marks, judged: Marks
) -> Iterator[tuple[str, Spread]]:
    axes = field.axes.split()

    def along(*kept: int) -> Iterator[Marks]:
        others = tuple(i for i in range(len(axes)) if i not in kept)
        return (np.asarray(each.any(axis=others)) for each in (marks, judged))

    is_tree = axes[:2] == ["B", "N"] and field.length == "num_nodes"
    if is_tree and (levels := depths(golden.inputs | golden.outputs)) is not None:
        wrong, possible = (np.unique(levels[each]) for each in along(0, 1))
        yield "depth", (wrong, possible)
    for position, axis in enumerate(axes):
        wrong, possible = map(np.flatnonzero, along(position))
        is_list = axis == "N" and field.length not in ("", "num_nodes")
        nouns = _NOUNS | {golden.op.spec.batch: "request"}
        yield "entry" if is_list else nouns.get(axis, f"{axis} index"), (wrong, possible)


def _traits(
    field: Field, answered: Array, want: Array, before: Array | None, marks: Marks
) -> Iterator[str]:
    if before is not None and before.dtype == answered.dtype:
        # A wrong copy can put the old bytes back, which only tracing the row shows.
        if field.role is not Role.BYTES and not differing_bytes(answered, before)[marks].any():
            yield "still holds its old value"
        if not differing_bytes(want, before)[marks].any():
            yield "should have been left as it was"
    got, right = answered[marks].astype(np.float64), want[marks].astype(np.float64)
    if np.isnan(got).all():
        yield "is NaN"
    elif (got == got[0]).all():
        yield f"is {got[0]:.9g}"
    if (right == right[0]).all():
        yield f"should be {right[0]:.9g}"
    rough = 0.02 if is_real(want) else 0
    if np.allclose(gap := got - right, gap[0], rtol=rough, atol=0) and np.isfinite(gap[0]):
        size = f"{abs(np.median(gap)):.{2 if rough else 10}g}"
        yield f"is too {'high' if gap[0] > 0 else 'low'} by {'about ' * bool(rough)}{size}"
    ratio = got / right
    if (
        rough
        and np.allclose(ratio, ratio[0], rtol=rough, atol=0)
        and round(ratio[0], 1) not in (0, 1)
    ):
        yield f"is about {np.median(ratio):.2g} times the right value"


def how(errors: Sequence[Errors | None], probed: Sequence[Errors]) -> str:
    """What the wrong entries of an output have in common, in every failure."""
    known, found = [*filter(None, errors), *probed], []
    for name in known[0].traits if known else ():
        first, *rest = (each.traits.get(name, ()) for each in known)
        if shared := [trait for trait in first if all(trait in each for each in rest)]:
            found.append(f"each wrong entry of {name} {' and '.join(shared[:2])}")
    is_enough = all(errors) and sum(each.count for each in errors if each) >= _LEAST_VALUES
    return "; ".join(found[:2]) if is_enough else ""


def where(errors: Sequence[Errors], probed: Sequence[Errors]) -> str:
    """The places that hold every error. Probes, being made from one case, can only rule one out."""
    wrong = dict.fromkeys(name for each in (*errors, *probed) for name in each.spreads)
    places = []
    for noun in dict.fromkeys(n for e in errors for each in e.spreads.values() for n in each):
        if len(wrong) > _MOST_OUTPUTS and noun != "request":
            continue
        spreads, others = (list(_merged(each, noun)) for each in (errors, probed))
        options = [
            (_odds(holds, spreads), text)
            for text, holds in _patterns(noun, spreads + others)
            if all(holds(*each).all() for each in spreads + others)
        ]
        odds, text = min(options, key=lambda each: round(each[0], 6), default=(0, ""))
        is_implied = noun == "node" and text.replace("node", "depth") in places
        if odds < math.log(CHANCE) and not is_implied:
            places.append(text)
    differing = {name for each in (*errors, *probed) for name, x in each.differs.items() if x}
    is_confined = differing <= wrong.keys() < errors[0].differs.keys()
    is_confined &= len(wrong) <= _MOST_OUTPUTS
    return "; ".join([f"only in {', '.join(wrong)}"] * is_confined + places[:3])


def _merged(errors: Sequence[Errors], noun: str) -> Iterator[Spread]:
    """For each answer, over the outputs that have this axis."""
    for each in errors:
        if found := [spread[noun] for spread in each.spreads.values() if noun in spread]:
            wrong, possible = (np.unique(np.concatenate(x)) for x in zip(*found, strict=True))
            yield wrong, possible


def _odds(holds: Callable[[Array, Array], Marks], spreads: list[Spread]) -> float:
    """Among several answers, the most telling is left out, since its inputs may be the reason."""
    odds = sorted(log_chance(len(w), int(holds(p, p).sum()), len(p)) for w, p in spreads)
    return sum(odds[len(odds) > 2 :])


def _patterns(
    noun: str, spreads: list[Spread]
) -> Iterator[tuple[str, Callable[[Array, Array], Marks]]]:
    """Each with a test of some indices, given all that there are."""
    low, high = min(int(w[0]) for w, _ in spreads), max(int(w[-1]) for w, _ in spreads)
    plural = "entries" if noun == "entry" else f"{noun}{'e' * noun.endswith('x')}s"
    span = f"only at {noun} {low}" if low == high else f"{plural} {low} to {high}"
    # An upper end is a finding only if there is much beyond it.
    is_capped = sum(int((possible > high).sum()) for _, possible in spreads) > max(high - low, 3)
    if low == high or is_capped or len(spreads) == 1:
        yield span, lambda indices, _: (indices >= low) & (indices <= high)
    yield f"{plural} from {low} on", lambda indices, _: indices >= low
    yield f"only at the last {noun}", lambda indices, possible: indices == possible[-1]
    yield f"never at the last {noun}", lambda indices, possible: indices != possible[-1]
    yield f"only at odd {plural}", lambda indices, _: indices % 2 == 1
    yield f"only at even {plural}", lambda indices, _: indices % 2 == 0


def copied_row(answers: Sequence[Answer]) -> str:
    """For an op that moves bytes, a row of the first answer that came from the wrong place."""
    rows = [list(_wrong_rows(each.golden, each.outputs)) for each in answers]
    if not rows or not rows[0]:
        return ""
    found = [row for each in rows for row in each]
    place, right, held, is_late = min(rows[0], key=lambda row: (row[0] == row[2], row[3]))
    if is_late and all(row[3] for row in found):
        return f"{place} should get the old {right}, but holds what this call writes there"
    expected = "should stay as it is" if right == place else f"should get {right}"
    outcome = "is unchanged" if held == place and not is_late else f"holds {held}"
    return f"{place} {expected}, but {outcome}"


def _wrong_rows(golden: Golden, outputs: Arrays) -> Iterator[tuple[str, str, str, bool]]:
    """The first wrong row, the one that it should hold and the one that it holds.

    Last comes whether reading the right source after it is overwritten gives the same.
    """
    inputs = golden.inputs
    for field in (each for each in golden.op.outputs if each.role is Role.BYTES):
        got, want = outputs[field.name], golden.outputs[field.name]
        if got.size > _MOST_READ or not (marks := differing_bytes(got, want)).any():
            continue
        fields = [each.settled(inputs) for each in golden.op.inputs if each.name in inputs]
        sources = {
            each.name: each.axes.split() for each in fields if field.name == each.name
            or (inputs[each.name].dtype == want.dtype and each.layered)
        }  # fmt: skip
        axes = field.settled(inputs).axes.split()
        # A row spans the further axes, or else those that all the arrays have.
        row = [axis for axis in axes if axis not in field.axes.split()]
        if len(sources) > 1:
            row = [axis for axis in axes[1:] if all(axis in each for each in sources.values())]
        at = tuple(
            slice(None) if a in row else i for a, i in zip(axes, index_of_max(marks), strict=True)
        )
        right, held = (list(_origins(inputs, sources, row, each[at])) for each in (want, got))
        if len(right) == len(held) == 1:
            place = _row_name(inputs, field.name, axes, [i for i in at if isinstance(i, int)], row)
            afterwards = _origins(inputs | {field.name: want}, sources, row, got[at])
            yield place, right[0], held[0], right[0] in afterwards


def _origins(
    inputs: Arrays, sources: dict[str, list[str]], row: list[str], values: Array
) -> Iterator[str]:
    """Up to two rows of each input that have these bytes."""
    for name, axes in sources.items():
        spanned = tuple(axes.index(axis) for axis in row)
        others = tuple(i for i in range(len(axes)) if i not in spanned)
        is_same = ~differing_bytes(inputs[name], np.expand_dims(values, others)).any(axis=spanned)
        for index in np.argwhere(is_same)[:2].tolist():
            yield _row_name(inputs, name, axes, index, row)


def _row_name(inputs: Arrays, name: str, axes: list[str], index: list[int], row: list[str]) -> str:
    """Its indices, and in a paged cache also the node whose slot it is."""
    at = dict(zip((axis for axis in axes if axis not in row), index, strict=True))
    text = f"{name}[{', '.join(str(at.get(axis, ':')) for axis in axes)}]"
    if {"pages", "page_size"} <= at.keys() and {"page_table", "prefix_len"} <= inputs.keys():
        size = inputs[name].shape[axes.index("page_size")]
        requests, entries = np.nonzero(inputs["page_table"] == at["pages"])
        nodes = entries * size + at["page_size"] - inputs["prefix_len"][requests]
        if len(nodes) == 1:
            slot = f"node {nodes[0]}" if nodes[0] >= 0 else f"prefix_len - {-nodes[0]}"
            text += f" (request {requests[0]}, {slot})"
    return text
