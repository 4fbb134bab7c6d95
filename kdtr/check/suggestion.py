"""Suggests pins for a port that declines most of an op's cases."""

from collections import defaultdict
from collections.abc import Sequence

from kdtr.check.runner import DECLINED, Result
from kdtr.fixtures.verdict import Grade

MOST_VALUES = 4  # a port that ran with more has no fixed set
LEAST_SHARE = 0.03  # of the declined cases; a pin that explains fewer may be a coincidence


def suggested_pins(results: Sequence[Result]) -> list[str]:
    """Pins that all the cases that ran meet, and that most of the declined ones break."""
    ran = [each for each in results if each.grade is not Grade.SKIPPED]
    declined = [dict(x.split("=") for x in r.traits) for r in results if r.cause == DECLINED]
    if len(declined) <= len(ran):
        return []
    taken: dict[str, dict[str, None]] = defaultdict(dict)
    for name, value in (trait.split("=") for each in ran for trait in each.traits):
        taken[name][value] = None
    names = [name for name in taken if len(taken[name]) <= MOST_VALUES]
    left, pins = declined, list(dict.fromkeys(pin for each in results for pin in each.pins))
    while names and left:
        rests = {n: [x for x in left if n not in x or x[n] in taken[n]] for n in names}
        # Of arrays that share a type, q is the one to name, and no cache has so short a name.
        name = min(names, key=lambda n: (len(rests[n]), len(n)))
        if len(left) - len(rests[name]) <= LEAST_SHARE * len(declined):
            break
        values = sorted(taken[name], key=lambda x: (len(x), x))
        pins = [each for each in pins if not each.startswith(f"{name}=")]
        left, pins = rests[name], [*pins, f"{name}={','.join(values)}"]
    return pins if 2 * len(left) < len(declined) else []
