"""Whether a step's table holds log-probs, and its tree is the best of its size for that table.

No child scores above its parent. So a tree is the best of its size if the first candidate that it
lacks, in the reference's order, does not score above its worst node.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from kdtr.audit.rounding import COARSEST_PRINT, print_error, sum_error
from kdtr.audit.trace import Step, Table
from kdtr.reference.tree.build import Ranks, best_first

_MOST_MASS = 2 * COARSEST_PRINT + 1


class Fault(NamedTuple):
    node: int | None
    detail: str
    sound_until: int = 0  # it is no fault in a request whose whole text is no longer than this
    others: Sequence[int] = ()  # nodes that are wrong in the same way


def malformed(parents: list[int]) -> Fault:
    node = next(n for n, p in enumerate(parents) if not (0 <= p < n if n else p == -1))
    wanted = "an earlier node" if node else "-1"
    return Fault(node, f"its parent is {parents[node]}, but should be {wanted}")


def sorted_table(step: Step) -> Table | None:
    ids, log_probs = step.top_token_ids, step.top_log_probs
    if ids is None or log_probs is None:
        return None
    if (log_probs[:, 1:] <= log_probs[:, :-1]).all():
        return ids, log_probs
    order = np.argsort(-log_probs, axis=1, kind="stable")
    return np.take_along_axis(ids, order, 1), np.take_along_axis(log_probs, order, 1)


def table_fault(table: Table) -> Fault | None:
    mass = np.exp(np.minimum(table[1], 50)).sum(1)
    if (mass <= _MOST_MASS).all():
        return None
    row = int((mass <= _MOST_MASS).argmin())
    return Fault(None, f"row {row} holds no log-probs: its probabilities sum to {mass[row]:.3g}")


def tree_fault(step: Step, depths: list[int], table: Table, chain_first: bool) -> Fault | None:
    tokens, parents = step.tokens or [], step.parents or []
    ids, log_probs = (each[: max(depths) + 1].tolist() for each in table)
    scores, paths = [0.0], list[Ranks]([()])
    node_of: dict[Ranks, int] = {(): 0}
    for node in range(1, len(depths)):
        token, parent, row = tokens[node], parents[node], depths[node] - 1
        if row >= len(ids):
            return Fault(node, f"it lies at depth {row + 1}, but the table has {len(ids)} rows")
        if token not in ids[row]:
            if all((*paths[parent], rank) in node_of for rank in range(len(ids[row]))):
                return None  # only the start of the row was logged
            return Fault(node, f"its token, {token}, is not in row {row} of the table")
        paths.append(path := (*paths[parent], ids[row].index(token)))
        if node_of.setdefault(path, node) != node:
            return Fault(node, f"a sibling has the same token, {token}")
        scores.append(scores[parent] + log_probs[row][path[-1]])

    def shortfall(rows: int, forced: bool) -> Fault | None:
        """Against the trees that use only the first `rows` rows."""
        free = range(1, len(depths))
        nodes = [node for node in free if any(paths[node])] if forced else free
        held, due = len(free) - len(nodes), min(rows, len(free))
        if forced and held < due and log_probs[held][0] > -math.inf:
            return Fault(None, f"its rank-0 chain ends at depth {held}, but should reach {due}")
        if not nodes:
            return None
        worst = min(reversed(nodes), key=scores.__getitem__)
        lacked = (each for each in best_first(log_probs[:rows]) if each[0] not in node_of)
        theirs, best = next(lacked, ((), -math.inf))
        if best <= scores[worst]:
            return None
        ours, dtype = paths[worst], step.request.dtype
        tolerance = sum_error(scores[worst], ours, dtype) + sum_error(best, theirs, dtype)
        tolerance += print_error(table[1][:, :16]) * len(ours + theirs)
        if best - scores[worst] <= tolerance:
            return None
        *_, (_, cut) = islice(best_first(table[1][:rows].tolist()), len(free))
        return Fault(
            worst,
            f"its path scores {scores[worst]:.4g}, but token {ids[len(theirs) - 1][theirs[-1]]} "
            f"under node {node_of[theirs[:-1]]} scores {best:.4g} and is left out; "
            f"rounding explains {tolerance:.2g}",
            others=[node for node in nodes if cut - scores[node] > tolerance],
        )

    if not (fault := shortfall(len(table[0]), chain_first)):
        return None
    if not shortfall(max(depths), chain_first):  # an engine need not draft past its length limit
        fault = fault._replace(sound_until=step.start + max(depths) + 1)
    if not chain_first and not shortfall(len(table[0]), True):
        advice = "If the engine forces the top-1 chain, pass --rule chain-first"
        fault = fault._replace(detail=f"{fault.detail}. {advice}")
    return fault
