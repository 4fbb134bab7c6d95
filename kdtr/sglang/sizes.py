"""Chooses a tree's node count for the most tokens a second, from measured costs."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

# What twice the nodes add to a step's tokens, as a share of those of a tree as large as the block.
# The drafter in examples/ gains 0.077 on average, from 8 to 256 nodes.
GAIN_PER_DOUBLING = 0.075
MOST_TOKENS = 2048  # in one pass, beyond which no tree is tried


class Cost(NamedTuple):
    """A step's seconds, as a line over the requests' mean prefix length."""

    base: float
    per_token: float


class TreeSizes:
    def __init__(self, block: int, most_nodes: int) -> None:
        powers = (2**n for n in range(block.bit_length(), most_nodes.bit_length()))
        self._candidates = [block, *powers]
        self.costs: dict[int, dict[int, Cost]] = {}  # by batch size, then by node count

    def _rate(self, batch: int, nodes: int, prefix: float) -> float:
        cost, doublings = self.costs[batch][nodes], math.log2(nodes / self._candidates[0])
        return (1 + GAIN_PER_DOUBLING * doublings) / (cost.base + cost.per_token * prefix)

    def best(self, batch: int, prefix: float) -> int:
        """For a batch size that was not measured, the block's."""
        sizes = self.costs.get(batch, ())
        return max(sizes, key=lambda n: self._rate(batch, n, prefix), default=self._candidates[0])

    def measure(
        self,
        batches: Iterable[int],
        prefixes: tuple[int, int],
        seconds: Callable[[int, int], Sequence[float]],
    ) -> None:
        """`seconds(batch, nodes)` times a step at both `prefixes`.

        A smaller batch can afford a larger tree. So the search at each batch size starts just
        below the last one's best, and ends once a tree has lost at both prefixes.
        """
        (short, long), first = prefixes, 0
        for batch in sorted(batches, reverse=True):
            costs = self.costs[batch] = {}
            for nodes in self._candidates[first:]:
                if costs and batch * nodes > MOST_TOKENS:
                    break
                quick, slow = seconds(batch, nodes)
                per_token = max(slow - quick, 0) / (long - short)
                costs[nodes] = Cost(max(quick - per_token * short, quick / 2), per_token)
                winners = [self.best(batch, prefix) for prefix in prefixes]
                if nodes not in winners:
                    break
            self.costs[batch] = {
                n: c for n, c in costs.items() if min(winners) <= n <= max(winners)
            }
            first = max(self._candidates.index(min(winners)) - 1, 0)
