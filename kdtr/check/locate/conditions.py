"""Finds the sizes, types, options and values that set an op's failing cases apart."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, count

import numpy as np

from kdtr.check.locate.declared import DERIVED, derived, real_entries, sizes_of
from kdtr.fixtures.compare import Array
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.profiles import some_requests
from kdtr.spec import Field, OpSpec, Role
from kdtr.spec.values import is_real

MOST_CONDITIONS = 3
# Hundreds of conditions are tried, so one counts only if chance would give it this seldom.
CHANCE = 1e-4
SHARP = 3 / 4  # of the cases that meet the conditions must fail, unless those are sturdy
_MAGNITUDES = 4, 16, 64, 256, 2**12, 2**16
_MOST_EXACT = 4  # a larger bound may depend on the values, so it is loosened
_MOST_VALUES = 64
_MOST_READ = 2**20  # elements of an array whose values are looked at


@dataclass
class Facts:
    """What is true of a case. Of a value for each request, it is enough that one request has it."""

    # Each with the names by whose change it can be confirmed.
    statements: dict[str, tuple[str, ...]] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)

    def note(self, name: str, predicate: str, is_true: object = True) -> None:
        if is_true:
            self.statements[f"{name} {predicate}"] = (name,)


@dataclass(frozen=True)
class Condition:
    text: str
    names: tuple[str, ...]
    test: Callable[[Facts], bool]
    seen: str = ""  # the nearest failure, if the bound is looser than that
    contrary: int | None = None  # a value of its name that just breaks it
    # An option, a type or a least size. The others too often only come with the cause.
    is_sturdy: bool = False
    # For a least size: whether a call below it is close enough to the failures to test it.
    is_near: Callable[[Facts], bool] | None = None

    def holds(self, facts: Facts) -> bool:
        """A condition on an option's values leaves it to another that the option is given."""
        is_absent = f"{self.text.split()[0]} is not given" in facts.statements
        return (is_absent and "given" not in self.text) or self.test(facts)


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
        facts.statements |= dict.fromkeys(_divisibility(name, size), (name,))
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
            facts.statements |= dict.fromkeys(_multiples(name, value, sizes.get("page_size")), ())
    for one, other in _comparable(spec):
        if one in facts.ranges and other in facts.ranges:
            (low, high), size = facts.ranges[one], facts.ranges[other][0]
            is_met = {"<": low < size, ">": high > size, "!=": (low, high) != (size, size)}
            facts.statements |= {f"{one} {x} {other}": (one, other) for x in is_met if is_met[x]}
            if size in (low, high):  # shrinking makes sizes equal, so it cannot confirm that
                facts.statements[f"{one} == {other}"] = ()
    return facts


def _divisibility(name: str, size: int) -> Iterator[str]:
    if size & size - 1:
        yield f"{name} is not a power of two"
    yield from _multiples(name, size)


def _multiples(name: str, size: int, page_size: int | None = None) -> Iterator[str]:
    for label, unit in (*((2**n, 2**n) for n in range(1, 8)), ("page_size", page_size)):
        if unit:
            yield f"{name} is {'not ' * bool(size % unit)}a multiple of {label}"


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


def only_when(
    cases: Sequence[tuple[Facts, bool]], probes: Sequence[tuple[Facts, bool, str]]
) -> tuple[list[Condition], str]:
    """The conditions that all failures meet, and a sentence on the evidence for them.

    Each call comes with whether it failed. A probe also names what it changed in a failing case.
    """
    failures = [f for f, fails in cases if fails] + [f for f, fails, _ in probes if fails]
    passes = [facts for facts, fails in cases if not fails]
    failed = len(cases) - len(passes)
    if not failed or not passes:
        return [], ""
    shared = list(_shared(failures))
    cured = [(facts, name) for facts, fails, name in probes if not fails]
    cures = {c: [f for f, name in cured if name in c.names and not c.holds(f)] for c in shared}
    # Of two that the cases do not tell apart, the one that explains more of the probes comes first.
    shared.sort(key=lambda c: sum(c.holds(f) for f, _ in cured) if cures[c] else math.inf)
    chosen, left = _chosen(shared, cures, failed, passes)
    if is_partial := failed < SHARP * (failed + left):
        sure = (c for c in shared if cures[c] or (c.text.endswith(" is given") and not probes))
        chosen, left = _chosen([c for c in sure if c.is_sturdy], cures, failed, passes)
    if not chosen:
        return [], ""
    notes = [f"{failed:,} of {failed + left:,} such cases failed"]
    notes[0] += f", and none of the other {len(passes) - left:,}"
    notes += [each.seen for each in chosen if each.seen]
    if is_partial and left:
        notes.append("something else matters too")
        if any(each.contrary for each in chosen):
            notes[-1] += ", so other inputs may fail below a bound"
    return chosen, "; ".join(notes)


def _shared(failures: list[Facts]) -> Iterator[Condition]:
    """What every failure meets, the simplest first."""

    def statement(text: str, names: tuple[str, ...]) -> Condition:
        contrary = None
        if " of " in text and names:
            sizes = count(min(each.ranges[names[0]][0] for each in failures))
            contrary = next(n for n in sizes if text not in _divisibility(names[0], n))
        is_sturdy = text.endswith((" is given", " bits")) or "float" in text
        return Condition(text, names, lambda f: text in f.statements, "", contrary, is_sturdy)

    def bounds(name: str) -> Iterator[Condition]:
        """Other values may fail sooner than those seen, so each goes out to a power of two."""
        least = min(each.ranges[name][1] for each in failures)
        most = max(each.ranges[name][0] for each in failures)
        low = least if least <= _MOST_EXACT else 2 ** ((least - 1).bit_length() - 1) + 1
        near = min(least - 1, least // 2 + 1)
        high = most if most <= _MOST_EXACT else 2 ** (most - 1).bit_length()
        yield Condition(
            f"{name} > {low - 1}" if low > _MOST_EXACT else f"{name} >= {low}",
            DERIVED.get(name, (name,)),
            lambda f: name in f.ranges and f.ranges[name][1] >= low,
            f"the least {name} that failed is {least:,}" * (low != least),
            contrary=low - 1,
            is_sturdy=True,
            is_near=lambda f: name in f.ranges and f.ranges[name][1] >= near,
        )
        if name in DERIVED:  # no draw can be made to exceed such a bound
            return
        yield Condition(
            f"{name} <= {high}",
            (name,),
            lambda f: name in f.ranges and f.ranges[name][0] <= high,
            f"the greatest {name} that failed is {most:,}" * (high != most),
            contrary=high + 1,
        )

    first = failures[0].statements.items()
    common = [statement(*x) for x in first if all(x[0] in each.statements for each in failures)]
    yield from (each for each in common if " of " not in each.text)
    for name in failures[0].ranges:
        if all(name in each.ranges for each in failures):
            yield from bounds(name)
    yield from (each for each in common if " of " in each.text)


def _chosen(
    shared: list[Condition], cures: dict[Condition, list[Facts]], failures: int, passes: list[Facts]
) -> tuple[list[Condition], int]:
    """In turn, the condition that rules out the most passes; and how many passes meet them all."""
    chosen: list[Condition] = []
    every = passes
    while passes and len(chosen) < MOST_CONDITIONS:
        scores = {}
        for each in shared:
            left = sum(map(each.holds, passes))
            odds = log_chance(failures, failures + left, failures + len(passes))
            is_sure = any(all(other.holds(f) for other in chosen) for f in cures[each])
            is_telling = left < len(passes) if " is given" in each.text else 2 * left <= len(passes)
            if odds < math.log(CHANCE) or (is_sure and is_telling):
                # What was changed and mattered goes ahead of what only came with it.
                scores[each] = (len(passes) - left) * (1 + is_sure / 2)
        if not scores:
            break
        chosen.append(best := max(scores, key=scores.__getitem__))
        passes = list(filter(best.holds, passes))
    for each in list(chosen):  # later ones may make it needless, or explain its probes
        others = [other for other in chosen if other is not each]
        rest = [f for f in every if all(other.holds(f) for other in others)]
        near = filter(each.is_near, cures[each])
        is_tried = any(all(other.holds(f) for other in others) for f in near)
        odds = log_chance(failures, failures + len(passes), failures + len(rest))
        is_idle = each.is_near and not is_tried and odds >= math.log(CHANCE)
        if is_idle or len(rest) == len(passes):
            chosen, passes = others, rest
    return chosen, len(passes)


def log_chance(marked: int, inside: int, total: int) -> float:
    """The log of the chance that `marked` random picks of `total` all lie among `inside`."""
    ways = (math.lgamma(n + 1) - math.lgamma(n - marked + 1) for n in (inside, total))
    return next(ways) - next(ways)
