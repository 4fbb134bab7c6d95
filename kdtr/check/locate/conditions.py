"""Finds the sizes, types, options and values that set an op's failing cases apart."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from kdtr.check.locate.declared import DERIVED
from kdtr.check.locate.facts import Facts, Kind, Statement, divisibility

MOST_CONDITIONS = 3
# Hundreds of conditions are tried, so one counts only if chance would give it this seldom.
CHANCE = 1e-4
SHARP = 3 / 4  # of the cases that meet the conditions must fail, unless those are sturdy
_STURDY = Kind.GIVEN, Kind.TYPE, Kind.LOWER_BOUND  # the others too often only come with the cause
_MOST_EXACT = 4  # a larger bound may depend on the values, so it is loosened


@dataclass(frozen=True)
class Condition:
    text: str
    kind: Kind
    subject: str
    names: tuple[str, ...]  # those by whose change it can be confirmed
    test: Callable[[Facts], bool]
    seen: str = ""  # the nearest failure, if the bound is looser than that
    contrary: int | None = None  # a value of its subject that just breaks it
    # For a lower bound: whether a call below it is close enough to the failures to test it.
    is_near: Callable[[Facts], bool] | None = None

    def holds(self, facts: Facts) -> bool:
        """A condition on an option's values leaves it to another that the option is given."""
        is_absent = f"{self.subject} is not given" in facts.statements
        return (is_absent and self.kind is not Kind.GIVEN) or self.test(facts)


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
        sure = (c for c in shared if cures[c] or (c.kind is Kind.GIVEN and not probes))
        chosen, left = _chosen([c for c in sure if c.kind in _STURDY], cures, failed, passes)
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

    def stated(text: str, statement: Statement) -> Condition:
        (kind, subject, predicate, names), contrary = statement, None
        if kind is Kind.DIVISIBILITY and names:
            sizes = count(min(each.ranges[subject][0] for each in failures))
            contrary = next(n for n in sizes if predicate not in divisibility(n))
        return Condition(text, kind, subject, names, lambda f: text in f.statements, "", contrary)

    def bounds(name: str) -> Iterator[Condition]:
        """Other values may fail sooner than those seen, so each goes out to a power of two."""
        least = min(each.ranges[name][1] for each in failures)
        most = max(each.ranges[name][0] for each in failures)
        low = least if least <= _MOST_EXACT else 2 ** ((least - 1).bit_length() - 1) + 1
        near = min(least - 1, least // 2 + 1)
        high = most if most <= _MOST_EXACT else 2 ** (most - 1).bit_length()
        yield Condition(
            f"{name} > {low - 1}" if low > _MOST_EXACT else f"{name} >= {low}",
            Kind.LOWER_BOUND,
            name,
            DERIVED.get(name, (name,)),
            lambda f: name in f.ranges and f.ranges[name][1] >= low,
            f"the least {name} that failed is {least:,}" * (low != least),
            contrary=low - 1,
            is_near=lambda f: name in f.ranges and f.ranges[name][1] >= near,
        )
        if name in DERIVED:  # no draw can be made to exceed such a bound
            return
        yield Condition(
            f"{name} <= {high}",
            Kind.VALUE,
            name,
            (name,),
            lambda f: name in f.ranges and f.ranges[name][0] <= high,
            f"the greatest {name} that failed is {most:,}" * (high != most),
            contrary=high + 1,
        )

    first = failures[0].statements.items()
    common = [stated(*x) for x in first if all(x[0] in each.statements for each in failures)]
    yield from (each for each in common if each.kind is not Kind.DIVISIBILITY)
    for name in failures[0].ranges:
        if all(name in each.ranges for each in failures):
            yield from bounds(name)
    yield from (each for each in common if each.kind is Kind.DIVISIBILITY)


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
            is_telling = left < len(passes) if each.kind is Kind.GIVEN else 2 * left <= len(passes)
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
