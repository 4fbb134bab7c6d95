"""Finds the sizes, types, options and values that set an op's failing cases apart."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from kdtr.check.locate.declared import depths, real_entries, sizes_of
from kdtr.fixtures.compare import Array
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.profiles import some_requests
from kdtr.spec import OpSpec, Role
from kdtr.spec.values import is_real

MOST_CONDITIONS = 3
# Hundreds of conditions are tried, so one counts only if chance would give it this seldom.
CHANCE = 1e-4
SHARP = 3 / 4  # of the cases that meet the conditions must fail, unless those are confirmed
_MAGNITUDES = 4, 16, 64, 256, 2**12, 2**16
_FEW = 8  # failures, which may all be cases of one family
_MOST_VALUES = 64
_MOST_READ = 2**20  # elements of an array whose values are looked at


@dataclass
class Facts:
    """What is true of a case. Of a value for each request, it is enough that one request has it."""

    statements: dict[str, str] = field(default_factory=dict)  # each with the name that it is about
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)

    def note(self, name: str, predicate: str, is_true: object = True) -> None:
        if is_true:
            self.statements[f"{name} {predicate}"] = name


@dataclass(frozen=True)
class _Condition:
    text: str
    name: str
    test: Callable[[Facts], bool]

    def holds(self, facts: Facts) -> bool:
        """A condition on an option's values leaves it to another that the option is given."""
        is_moot = f"{self.name} is not given" in facts.statements and "given" not in self.text
        return is_moot or self.test(facts)


def facts_of(golden: Golden, requests: Array | None = None) -> Facts:
    """With `requests`, the values are only theirs."""
    spec, facts, inputs = golden.op.spec, Facts(), golden.inputs
    for each in spec.inputs:
        if each.optional:
            facts.note(each.name, "is given" if each.name in inputs else "is not given")
    if golden.op.chance:  # whether a bias shows depends on the sizes, whatever causes it
        return facts
    sizes = sizes_of(spec, inputs)
    for each in (each for each in spec.inputs if each.name in inputs):
        dtype = inputs[each.name].dtype
        if dtype in each.quantized_types or (each.other_types and not each.typed_by):
            facts.note(each.name, f"is {dtype.name}")
            facts.note(each.name, f"has {8 * dtype.itemsize} bits")
    for name, size in sizes.items():
        facts.ranges[name] = size, size
        facts.note(name, "is not a power of two", size & size - 1)
        for unit in 2, 4, 8, 16, 32, 64, 128:
            facts.note(name, f"is {'not ' * bool(size % unit)}a multiple of {unit}")
    arrays = {n: a for n, a in (golden.outputs | inputs).items() if a.size <= _MOST_READ}
    if requests is not None and requests.size and spec.batch in sizes:
        arrays = some_requests(spec, arrays, requests)
    _note_values(facts, spec, arrays)
    for one, other in _comparable(spec):
        if one in facts.ranges and other in facts.ranges:
            (low, high), size = facts.ranges[one], facts.ranges[other][0]
            facts.note(one, f"< {other}", low < size)
            facts.note(one, f"> {other}", high > size)
            facts.note(one, f"== {other}", size in (low, high))
            facts.note(one, f"!= {other}", (low, high) != (size, size))
    return facts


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
    if (found := depths(arrays)) is not None and found.size:
        facts.ranges["depth"] = (int(found.max()),) * 2


def _comparable(spec: OpSpec) -> Iterator[tuple[str, str]]:
    """A count and its limit, and the axes that like arrays have in one place, as H and H_kv."""
    yield from ((name, limit.within) for name, limit in spec.limits.items() if limit.within)
    yield from ((f.length, spec.slot_axis(f)) for f in spec.outputs if f.length)
    shapes = [axes for each in spec.inputs if len(axes := each.axes.split()) > 3]
    for one, other in combinations(shapes, 2):
        if len(one) == len(other):
            yield from ((a, b) for a, b in zip(one[-2:], other[-2:], strict=True) if a != b)


def only_when(
    cases: Sequence[tuple[Facts, bool]], probes: Sequence[tuple[Facts, bool, str]]
) -> tuple[tuple[str, ...], str]:
    """The conditions that all failures meet, and a sentence on the evidence for them.

    Each call comes with whether it failed. A probe also names what it changed in a failing case.
    """
    failures = [f for f, fails in cases if fails] + [f for f, fails, _ in probes if fails]
    passes = [facts for facts, fails in cases if not fails]
    count = len(cases) - len(passes)
    if not count or not passes:
        return (), ""
    shared = list(_shared(failures))
    confirmed = [
        each
        for each in shared
        if any(not fails and each.name == name and not each.holds(f) for f, fails, name in probes)
    ]
    chosen, left = _chosen(shared, confirmed, count, passes)
    if count < SHARP * (count + left):
        # These cannot be the chance bounds of a few failures.
        plain = [each for each in shared if each.text.endswith(" is given") and not probes]
        chosen, left = _chosen(confirmed + plain, confirmed, count, passes)
    if not chosen:
        return (), ""
    counts = f"{count:,} of {count + left:,} such cases fail"
    counts += f", and none of the other {len(passes) - left:,}"
    if sure := [each.name for each in chosen if each in confirmed]:
        counts += f"; confirmed by changing {', '.join(dict.fromkeys(sure))}"
    if len(sure) < len(chosen) and count < _FEW:
        counts += "; so few may have more in common by chance"
    return tuple(each.text for each in chosen), counts


def _shared(failures: list[Facts]) -> Iterator[_Condition]:
    """What every failure meets, the simplest first."""

    def statement(text: str, name: str) -> _Condition:
        return _Condition(text, name, lambda facts: text in facts.statements)

    def bounds(name: str) -> Iterator[_Condition]:
        least = min(each.ranges[name][1] for each in failures)
        most = max(each.ranges[name][0] for each in failures)
        is_past_round = least > 8 and not (least - 1) & (least - 2)
        text = f"{name} > {least - 1}" if is_past_round else f"{name} >= {least}"
        yield _Condition(text, name, lambda f: name in f.ranges and f.ranges[name][1] >= least)
        text = f"{name} <= {most}"
        yield _Condition(text, name, lambda f: name in f.ranges and f.ranges[name][0] <= most)

    common = [statement(*each) for each in failures[0].statements.items()]
    common = [each for each in common if all(map(each.test, failures))]
    yield from (each for each in common if " of " not in each.text)
    for name in failures[0].ranges:
        if all(name in each.ranges for each in failures):
            yield from bounds(name)
    yield from (each for each in common if " of " in each.text)


def _chosen(
    shared: list[_Condition], confirmed: list[_Condition], failures: int, passes: list[Facts]
) -> tuple[list[_Condition], int]:
    """In turn, the condition that rules out the most passes; and how many passes meet them all."""
    chosen: list[_Condition] = []
    while passes and len(chosen) < MOST_CONDITIONS:
        scores = {}
        for each in shared:
            left = sum(map(each.holds, passes))
            odds = log_chance(failures, failures + left, failures + len(passes))
            is_sure = each in confirmed
            if odds < math.log(CHANCE) or (is_sure and 2 * left <= len(passes)):
                # What was changed and mattered goes ahead of what only came with it.
                scores[each] = (len(passes) - left) * (1 + is_sure / 2)
        if not scores:
            break
        chosen.append(best := max(scores, key=scores.__getitem__))
        passes = list(filter(best.holds, passes))
    return chosen, len(passes)


def log_chance(marked: int, inside: int, total: int) -> float:
    """The log of the chance that `marked` random picks of `total` all lie among `inside`."""
    ways = (math.lgamma(n + 1) - math.lgamma(n - marked + 1) for n in (inside, total))
    return next(ways) - next(ways)
