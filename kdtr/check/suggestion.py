"""Suggests pins for a port that declines, or ends in an error on, most of an op's cases."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kdtr.check.runner import DECLINED, Result
from kdtr.fixtures.pins import pinnable
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade

MOST_VALUES = 4  # a port that ran with more has no fixed set
LEAST_SHARE = 0.03  # of the declined cases; a pin that explains fewer may be a coincidence
FEW = 5


def suggested_pins(results: Sequence[Result]) -> list[str]:
    """Pins that the cases that ran meet, and that most of the declined ones break."""
    ran = [each for each in results if each.grade not in (Grade.SKIPPED, Grade.ERROR)]
    refused = (each for each in results if each.cause == DECLINED or each.grade is Grade.ERROR)
    declined = [dict(x.split("=") for x in each.traits) for each in refused]
    if len(declined) <= len(ran):
        return []
    taken: dict[str, Counter[str]] = defaultdict(Counter)
    for name, value in (trait.split("=") for each in ran for trait in each.traits):
        taken[name][value] += 1
    offered = pinnable(known_ops()[results[0].op].spec)
    names = [name for name in taken if name in offered and len(taken[name]) <= MOST_VALUES]
    # Where nearly all are declined, a small share of them may still be many beside those that ran.
    few = min(LEAST_SHARE * len(declined), max(len(ran) / 4, FEW))
    left = declined
    chosen: list[str] = []
    while names and left:
        rests = {n: [x for x in left if n not in x or x[n] in taken[n]] for n in names}
        # Of arrays that share a type, q is the one to name, and no cache has so short a name.
        name = min(names, key=lambda n: (len(rests[n]), len(n)))
        if len(left) - len(rests[name]) <= few:
            break
        left, chosen = rests[name], [*chosen, name]
    if 2 * len(left) >= len(declined):
        return []
    pins = [pin for each in results for pin in each.pins if pin.partition("=")[0] not in chosen]
    for name in chosen:
        # A port for k=8 also answers k=2 where V is 2, but not in most cases that have k=2.
        shares = {v: n / (n + sum(x.get(name) == v for x in left)) for v, n in taken[name].items()}
        values = [value for value in shares if 2 * shares[value] > max(shares.values())]
        pins.append(f"{name}={','.join(sorted(values, key=lambda x: (len(x), x)))}")
    return list(dict.fromkeys(pins))
