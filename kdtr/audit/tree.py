"""Whether a step's table holds log-probs, and its tree is the best of its size for that table.

No child scores above its parent. So a tree is the best of its size if the first candidate that it
lacks, in the reference's order, does not score above its worst node.
"""

import math
from itertools import islice

import numpy as np

from kdtr.audit.findings import Fault
from kdtr.audit.rounding import COARSEST_PRINT, print_error, sum_error
from kdtr.audit.trace import Step, Table
from kdtr.reference.tree.build import Ranks, best_first

_MOST_MASS = 2 * COARSEST_PRINT + 1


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


def rank_paths(step: Step, depths: list[int], table: Table) -> list[Ranks] | Fault | None:
    """Each node's path, as ranks in the table's rows. None if only the start of a row is logged."""
    tokens, parents = step.tokens or [], step.parents or []
    ids = table[0][: max(depths)].tolist()
    paths, taken = list[Ranks]([()]), set[Ranks]()
    for node in range(1, len(depths)):
        token, parent, row = tokens[node], parents[node], depths[node] - 1
        if row >= len(ids):
            return Fault(node, f"it lies at depth {row + 1}, but the table has {len(ids)} rows")
        if token not in ids[row]:
            siblings = {tokens[n] for n, above in enumerate(parents) if above == parent}
            if (logged := set(ids[row]) - {-1}) and logged <= siblings:
                return None
            return Fault(node, f"its token, {token}, is not in row {row} of the table")
        if (path := (*paths[parent], ids[row].index(token))) in taken:
            return Fault(node, f"a sibling has the same token, {token}")
        paths.append(path)
        taken.add(path)
    return paths


def optimality_fault(
    step: Step, paths: list[Ranks], table: Table, chain_first: bool
) -> Fault | None:
    depth, node_of = max(map(len, paths)), {path: node for node, path in enumerate(paths)}
    ids, log_probs = (each[: depth + 1].tolist() for each in table)
    scores = [0.0]
    for path in paths[1:]:
        scores.append(scores[node_of[path[:-1]]] + log_probs[len(path) - 1][path[-1]])

    def shortfall(rows: int, forced: bool) -> Fault | None:
        """Against the trees that use only the first `rows` rows."""
        free = range(1, len(paths))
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
    if not shortfall(depth, chain_first):  # an engine need not draft past its length limit
        fault = fault._replace(sound_until=step.start + depth + 1)
    if not chain_first and not shortfall(len(table[0]), True):
        advice = "If the engine forces the top-1 chain, pass --rule chain-first"
        fault = fault._replace(detail=f"{fault.detail}. {advice}")
    return fault
