"""States what is true of one case: its options, types, sizes and values."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import combinations
from typing import NamedTuple

import numpy as np

from kdtr.check.locate.declared import derived, real_entries, sizes_of
from kdtr.fixtures.compare import Array
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.profiles import some_requests
from kdtr.spec import Field, OpSpec, Role
from kdtr.spec.values import is_real

_MAGNITUDES = 4, 16, 64, 256, 2**12, 2**16
_MOST_VALUES = 64
_MOST_READ = 2**20  # elements of an array whose values are looked at


class Kind(Enum):
    GIVEN = auto()
    TYPE = auto()
    VALUE = auto()
    DIVISIBILITY = auto()
    LOWER_BOUND = auto()


class Statement(NamedTuple):
    kind: Kind
    subject: str
    predicate: str
    names: tuple[str, ...]  # those by whose change it can be confirmed


@dataclass
class Facts:
    """What is true of a case. Of a value for each request, it is enough that one request has it."""

    statements: dict[str, Statement] = field(default_factory=dict)  # by their texts
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)

    def note(
        self,
        name: str,
        predicate: str,
        is_true: object = True,
        kind: Kind = Kind.VALUE,
        names: tuple[str, ...] | None = None,
    ) -> None:
        if is_true:
            statement = Statement(kind, name, predicate, (name,) if names is None else names)
            self.statements[f"{name} {predicate}"] = statement


def facts_of(golden: Golden, requests: Array | None = None) -> Facts:
    """With `requests`, the values are only theirs."""
    spec, facts, inputs = golden.op.spec, Facts(), golden.inputs
    for name in (each.name for each in spec.inputs if each.optional):
        facts.note(name, "is given", name in inputs, Kind.GIVEN)
        facts.note(name, "is not given", name not in inputs)
    if golden.op.chance:  # whether a bias shows depends on the sizes, whatever causes it
        return facts
    sizes = sizes_of(spec, inputs)
    for each in (each for each in spec.inputs if each.name in inputs):
        dtype = inputs[each.name].dtype
        if dtype in each.quantized_types or (each.other_types and not each.typed_by):
            facts.note(each.name, f"is {dtype.name}", kind=Kind.TYPE)
            facts.note(each.name, f"has {8 * dtype.itemsize} bits", kind=Kind.TYPE)
    for name, size in sizes.items():
        facts.ranges[name] = size, size
        for predicate in divisibility(size):
            facts.note(name, predicate, kind=Kind.DIVISIBILITY)
    arrays = {n: a for n, a in (golden.outputs | inputs).items() if a.size <= _MOST_READ}
    quantities = derived(arrays, sizes.get("page_size"))
    if requests is not None and requests.size and spec.batch in sizes:
        arrays = some_requests(spec, arrays, requests)
        quantities = {name: values[requests] for name, values in quantities.items()}
    _note_values(facts, spec, arrays)
    facts.ranges |= {name: (int(x.max()),) * 2 for name, x in quantities.items() if x.size}
    counts = {
        f.name: arrays[f.name] for f in spec.inputs if f.name in arrays and _is_count(spec, f)
    }
    for name, values in (counts | quantities).items():
        # Shrinking ends just past a threshold, often a round one, so it cannot confirm these.
        for value in np.unique(values[values > 0]).tolist():
            for predicate in _multiples(value, sizes.get("page_size")):
                facts.note(name, predicate, kind=Kind.DIVISIBILITY, names=())
    for one, other in _comparable(spec):
        if one in facts.ranges and other in facts.ranges:
            (low, high), size = facts.ranges[one], facts.ranges[other][0]
            facts.note(one, f"< {other}", low < size, names=(one, other))
            facts.note(one, f"> {other}", high > size, names=(one, other))
            facts.note(one, f"!= {other}", (low, high) != (size, size), names=(one, other))
            # Shrinking makes sizes equal, so it cannot confirm that.
            facts.note(one, f"== {other}", size in (low, high), names=())
    return facts


def divisibility(size: int) -> Iterator[str]:
    if size & size - 1:
        yield "is not a power of two"
    yield from _multiples(size)


def _multiples(size: int, page_size: int | None = None) -> Iterator[str]:
    for label, unit in (*((2**n, 2**n) for n in range(1, 8)), ("page_size", page_size)):
        if unit:
            yield f"is {'not ' * bool(size % unit)}a multiple of {label}"


def _is_count(spec: OpSpec, each: Field) -> bool:
    is_id = each.indexes or "token" in each.name
    return each.axes == spec.batch and np.dtype(each.dtype).kind == "i" and not is_id


def _note_values(facts: Facts, spec: OpSpec, arrays: Arrays) -> None:
    for name, each in {each.name: each for each in (*spec.outputs, *spec.inputs)}.items():
        if name not in arrays or each.role in (Role.BYTES, Role.MASK, Role.APPROXIMATE):
            continue
        values = arrays[name][real_entries(spec, each, arrays[name].shape, arrays)]
        verb = "holds" if each.axes else "is"
        if is_real(values):
            values = values.astype(np.float32)
            facts.note(name, f"{verb} -inf", np.isneginf(values).any())
            if len(each.axes.split()) < 2:  # settings, where the others are data
                for bound in 0, 1:
                    facts.note(name, f"< {bound}", (values < bound).any())
                    facts.note(name, f"> {bound}", (values > bound).any())
                    facts.note(name, f"!= {bound}", (values != bound).any())
                    facts.note(name, f"{verb} {bound}", (values == bound).any())
            low, high = (f(values, initial=0, where=np.isfinite(values)) for f in (np.min, np.max))
            for bound in _MAGNITUDES:
                facts.note(name, f"< {-bound}", low < -bound)
                facts.note(name, f"> {bound}", high > bound)
        elif values.dtype == np.bool_:
            facts.note(name, f"{verb} true", values.any())
        elif values.size and each.axes:
            facts.note(name, "holds 0", (values == 0).any())
            if each.axes == spec.batch and "token" not in name:
                facts.ranges[name] = int(values.min()), int(values.max())
                for value in np.unique(values)[:_MOST_VALUES]:
                    facts.note(name, f"holds {value}")
            else:  # of ids and indices, only the width can matter
                for bits in range(7, max(int(values.max()), 0).bit_length()):
                    facts.note(name, f">= {2**bits}")


def _comparable(spec: OpSpec) -> Iterator[tuple[str, str]]:
    """A count and its limit, and the axes that like arrays have in one place, as H and H_kv."""
    yield from ((name, limit.within) for name, limit in spec.limits.items() if limit.within)
    yield from ((f.length, spec.slot_axis(f)) for f in spec.outputs if f.length)
    shapes = [axes for each in spec.inputs if len(axes := each.axes.split()) > 3]
    for one, other in combinations(shapes, 2):
        if len(one) == len(other):
            yield from ((a, b) for a, b in zip(one[-2:], other[-2:], strict=True) if a != b)
