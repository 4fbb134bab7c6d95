"""The usual faults of an engine. One is named if a replay with it gives the engine's numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kdtr.audit.findings import Stage
from kdtr.audit.replay.rows import FLOAT32_UNDERFLOW, Row, logged_error, penalized
from kdtr.audit.replay.sampling import RISK, cutoffs
from kdtr.audit.replay.target import Floats, Scores, Target, as_tree
from kdtr.audit.trace import History, Step

NODES = 256  # replayed for each cause, up to the first faulty step and again after it
UNEXPLAINED = 0.2  # the share of the outliers that a cause may leave, as experts flip
PROVING_TREES = 3  # a cause is proof only if it explains outliers in this many trees
HIDDEN_ALIKE, REPLACED_ALIKE = 0.5, 0.3  # correlations. Another token adds an effect of its own


@dataclass(frozen=True)
class Cause:
    """A path is a list of nodes from the root on, and n is the size of its tree."""

    stage: Stage
    detail: str
    offset: Callable[[list[int]], int] = lambda path: len(path) - 1  # from the root's position
    sees: Callable[[list[int], int], Sequence[int]] = lambda path, n: path
    keeps: Callable[[list[int], int], Sequence[int]] = lambda path, n: path
    twice: bool = False  # the root is in the cache already
    counts_cache: bool = False  # the root's position is the cache's length, and not the text's
    reads: Callable[[list[int]], int] = lambda path: path[-1]  # the node whose logits are used
    penalizes: Callable[[Row], list[int] | None] = lambda row: row.context


_verify, _pick = partial(Cause, Stage.VERIFY), partial(Cause, Stage.PICK)


def _commit(detail: str, **changes: Any) -> list[Cause]:
    return [Cause(Stage.COMMIT, detail, counts_cache=each, **changes) for each in (False, True)]


def _causal(path: list[int], n: int) -> range:
    return range(path[-1] + 1)


CAUSES = (
    _verify("positions follow the nodes' slots, not their depths", offset=lambda path: path[-1]),
    _verify("the mask is causal, not the tree's", sees=_causal),
    _verify("the tree runs as a causal sequence", offset=lambda path: path[-1], sees=_causal),
    _verify("every node sees the whole tree", sees=lambda path, n: range(n)),
    _verify("a node sees its parent, but no other ancestor", sees=lambda path, n: path[-2:]),
    _verify("positions are one too high", offset=len),
    *_commit("rejected nodes stay in the cache", keeps=lambda path, n: range(n)),
    Cause(Stage.COMMIT, "the cache is not compacted", keeps=lambda path, n: range(len(path))),
    *_commit("the last accepted node is not kept", keeps=lambda path, n: path[:-1]),
    *_commit("the last committed token is fed twice", twice=True),
    _pick("picks use the previous slot's logits", reads=lambda p: max(p[-1] - 1, 0)),
    _pick("picks use the parent's logits", reads=lambda path: path[-2:][0]),
    _pick("the penalties are not applied", penalizes=lambda row: None),
    _pick(
        "the penalties don't count a node's own path",
        penalizes=lambda row: row.history.text[: row.step.start],
    ),
)


def find_cause(sizes: dict[Row, float], first: Row, target: Target, logs: bool) -> Cause | None:
    """`sizes` are errors of log-probs if `logs`, and else gaps, which need more steps."""
    steps = _window(first.history, first.step, 0 if logs else NODES)
    # A fault may also have begun with the last commit, or with this tree.
    starts = sorted({0, max(len(steps) - 2, 0), len(steps) - 1}) if logs and steps else [0]
    causes = (_best_fit(sizes, first, steps[start:], target, logs) for start in starts)
    return next(filter(None, causes), None)


def proving_cause(sizes: dict[Row, float], first: Row, target: Target) -> Cause | None:
    """One that explains errors of log-probs so well that they are a fault, however few they are.

    A cause may flip an expert as rounding did, but by chance it does not halve the median error.
    """
    steps = _window(first.history, first.step, NODES)
    rows = [row for row in sizes if row.step in steps and row.node is not None]
    if len({row.step for row in rows if sizes[row] > row.tolerance}) < PROVING_TREES:
        return None
    median = float(np.median([sizes[row] for row in rows]))
    return _best_fit(sizes, first, steps, target, logs=True, below=median / 2)


def _best_fit(
    sizes: dict[Row, float],
    first: Row,
    steps: list[Step],
    target: Target,
    logs: bool,
    below: float = np.inf,
) -> Cause | None:
    """The median error under the cause must be less than `below`."""
    rows = [row for row in sizes if row.step in steps and row.node is not None]
    outliers = sum(sizes[row] > row.tolerance for row in rows)
    if outliers < (1 if logs else 2):
        return None
    fits = []
    for cause in CAUSES:
        if cause.stage is Stage.PICK and logs:
            continue
        if cause.stage is not Stage.PICK and not logs and first.error is not None:
            continue
        if scores := _replayed(cause, steps, rows, target):
            errors = [_error(cause, row, scores, index, logs) for index, row in enumerate(rows)]
            left = sum(e > row.tolerance for e, row in zip(errors, rows, strict=True))
            if left <= UNEXPLAINED * outliers and np.median(errors) < below:
                fits.append((sum(errors), cause))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None


def follows_last_commit(rows: list[Row], target: Target) -> bool:
    """Whether a tree's errors are like those from losing the end of what the last step cached.

    Whatever stands in a spoilt row's place, what the right row would have added is missing.
    """
    history, step = rows[0].history, rows[0].step
    start = history.steps[step.index - 1].start - 1
    prefix, cached = history.text[:start], tuple(history.text[start : step.start - 1])

    def logged(scores: Scores) -> Floats:
        by_row = [own[row.logged[0]] for own, row in zip(scores.log_probs, rows, strict=True)]
        return np.concatenate(by_row).clip(FLOAT32_UNDERFLOW)

    def without(kept: int) -> Floats:
        """A target that takes no mask cannot hide tokens, and gets others in their place."""
        if not target.takes_masks:
            others = (*cached[:kept], *(abs(token - 1) for token in cached[kept:]))
            return logged(target.exact(prefix, [others + row.path for row in rows], wanted))
        tokens, positions, seen, read = as_tree([row.path for row in rows], step.start - 1)
        scores = target.masked([*prefix, *cached[:kept]], tokens, positions, seen)
        return logged(Scores(scores.log_probs[read], None))

    wanted = set().union(*(row.wanted for row in rows))
    right = logged(target.exact(prefix, [cached + row.path for row in rows], wanted))
    errors = np.concatenate([row.logged[1] for row in rows]).clip(FLOAT32_UNDERFLOW) - right
    least = HIDDEN_ALIKE if target.takes_masks else REPLACED_ALIKE
    with np.errstate(all="ignore"):  # an effect may be 0
        return any(
            np.corrcoef(errors, without(n) - right)[0, 1] > least for n in range(len(cached))
        )


def likely_stage(rows: list[Row], target: Target) -> Stage | None:
    """That of a cause under which one request's sampled tokens are far likelier than with none.

    Draws are no numbers that a replay could reproduce, so the cause itself is not named.
    """
    trees = [row.step for row in rows if row.step.tokens]
    steps = _window(rows[0].history, trees[0], NODES) if trees else []
    rows = [r for r in rows if r.step in steps and r.node is not None and r.token is not None]

    def likelihood(cause: Cause) -> float:
        if not (scores := _replayed(cause, steps, rows, target)):
            return -np.inf
        total = 0.0
        for index, row in enumerate(rows):
            logits = _logits(cause, row, scores, index)[0] / row.history.request.temperature
            total += logits[row.token] - logits.max() - np.log(np.exp(logits - logits.max()).sum())
        return total

    if not rows:
        return None
    likelihoods = np.array([likelihood(cause) for cause in CAUSES])
    enough = likelihood(Cause(Stage.OUTPUT, "")) + np.log(len(CAUSES) / RISK)
    return CAUSES[likelihoods.argmax()].stage if likelihoods.max() > enough else None


def _window(history: History, step: Step, after: int) -> list[Step]:
    """The trees around `step`, as far as they follow each other."""

    def run(steps: list[Step], limit: int) -> list[Step]:
        for count, each in enumerate(steps):
            if not each.tokens or not each.depths or (limit < 0 and (count > 1 or not after)):
                return steps[:count]
            limit -= len(each.tokens)
        return steps

    if not step.depths:
        return []
    before = run(history.steps[step.index :: -1], NODES + len(step.depths))
    return before[::-1] + (run(history.steps[step.index + 1 :], after) if after else [])


def _replayed(cause: Cause, steps: list[Step], rows: list[Row], target: Target) -> Scores | None:
    """The rows of an engine with that fault, or None if the target cannot be made to have it."""
    history = rows[0].history
    prefix = history.text[: steps[0].start - 1]
    tokens: list[int] = []
    positions: list[int] = []
    seen: list[list[int]] = []
    cached: list[int] = []
    slots = {}
    for step in steps:
        nodes, parents = step.tokens or [], step.parents or []
        root = len(prefix) + len(cached) if cause.counts_cache else step.start - 1
        if cause.twice and step is not steps[0]:
            cached.append(len(tokens))
            tokens, positions, seen = [*tokens, nodes[0]], [*positions, root], [*seen, [*cached]]
            root += cause.counts_cache
        base, accepted = len(tokens), [0]
        paths: list[list[int]] = []
        for node, parent in enumerate(parents):
            paths.append(path := [*(paths[parent] if node else ()), node])
            tokens.append(nodes[node])
            positions.append(root + cause.offset(path))
            seen.append(cached + [base + each for each in cause.sees(path, len(nodes))])
            slots[step, node] = base + cause.reads(path)
            if [nodes[each] for each in path[1:]] == step.committed[:-1]:
                accepted = path
        cached += [base + each for each in cause.keeps(accepted, len(nodes))]
    if not all(0 <= token < target.vocabulary for token in tokens):
        return None
    read = [slots[row.step, row.node or 0] for row in rows]
    if target.takes_masks:
        log_probs, normalizers, _ = target.masked(prefix, tokens, positions, seen)
        return Scores(log_probs[read], None if normalizers is None else normalizers[read])
    for slot, (position, own) in enumerate(zip(positions, seen, strict=True)):
        is_path = own == [*(seen[own[-2]] if own[:-1] else ()), slot]
        if not is_path or position != len(prefix) + len(own) - 1:
            return None
    sequences = [tuple(tokens[each] for each in seen[slot]) for slot in read]
    return target.exact(prefix, sequences, set().union(*(row.wanted for row in rows)))


def _error(cause: Cause, row: Row, scores: Scores, index: int, logs: bool) -> float:
    if logs:
        return logged_error(row, scores.log_probs[index]) or 0.0
    logits, doubt = _logits(cause, row, scores, index)
    least = cutoffs(logits, row.history.request, row.tolerance + doubt)[0]
    return float(np.maximum(least - logits[row.token] - doubt, 0))


def _logits(cause: Cause, row: Row, scores: Scores, index: int) -> tuple[Floats, float]:
    logits = scores.log_probs[index]
    if scores.normalizers is not None:
        logits = logits + scores.normalizers[index]
    context = cause.penalizes(row)
    return (logits, 0.0) if context is None else penalized(logits, row.history.request, context)
