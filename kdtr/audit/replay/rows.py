"""What a trace says of each row of logits, and how far that is from the replay."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kdtr.audit.replay import sampling
from kdtr.audit.replay.target import LIKELY, Floats, Path, Target
from kdtr.audit.rounding import ROUNDOFF, print_error
from kdtr.audit.trace import History, Request, Step
from kdtr.errors import InputError

ROWS = 192  # in one call of the target
MARGIN = 4  # a tolerance is this many times the noise
FLIP_MARGIN = 2  # and at least this many times what flipped experts do
UNDERFLOW = {"float16": -9.0}  # below these log-probs, a softmax may have lost its digits
FLOAT32_UNDERFLOW = -80.0


@dataclass(eq=False, slots=True)
class Row:
    """The logits after a node, or after a committed token that is no node."""

    history: History
    step: Step
    node: int | None
    path: Path  # from the step's root on
    pick: int | None = None
    committed: int | None = None
    noise: float = 0.0  # how far rounding moved a log-prob in the replay
    flips: float = 0.0  # how far flipped experts moved one
    tolerance: float = 0.0
    error: float | None = None  # of the logged log-probs
    gap: float | None = None  # how far `token` is below the worst token that may be chosen
    rounded_gap: float = 0.0  # the same, for the best token of the rounded replay
    best: int = 0
    pick_draw: sampling.Draw | None = None
    committed_draw: sampling.Draw | None = None

    @property
    def token(self) -> int | None:
        return self.committed if self.pick is None else self.pick

    @property
    def logged(self) -> tuple[list[int], Floats]:
        ids, values = self.step.target_token_ids, self.step.target_log_probs
        if ids is None or values is None or self.node is None:
            return [], np.empty(0)
        used = ids[self.node] >= 0
        return ids[self.node, used].tolist(), values[self.node, used]

    @property
    def drafted(self) -> list[int]:
        """The drafter's likeliest tokens for the next place, best first."""
        ids, depth = self.step.top_token_ids, len(self.path) - 1
        return [] if ids is None or depth >= len(ids) else ids[depth, ids[depth] >= 0].tolist()

    @property
    def wanted(self) -> set[int]:
        return {*self.logged[0], *self.drafted, self.pick or 0, self.committed or 0}

    @property
    def context(self) -> list[int]:
        return [*self.history.text[: self.step.start - 1], *self.path]


def rows_of(history: History, step: Step) -> list[Row]:
    """Nodes in their order. A malformed tree, which other checks report, gives none."""
    root = (history.text[step.start - 1],)
    rows = [Row(history, step, 0, root)]
    if step.tokens and step.parents and step.depths:
        for node, parent in enumerate(step.parents[1:], 1):
            rows.append(Row(history, step, node, (*rows[parent].path, step.tokens[node])))
    for row, pick in zip(rows, step.target_predict or (), strict=False):
        row.pick = pick if pick >= 0 else None
    by_path = {row.path: row for row in reversed(rows)}
    for count, token in enumerate(step.committed):
        if (path := (*root, *step.committed[:count])) not in by_path:
            rows.append(by_path.setdefault(path, Row(history, step, None, path)))
        by_path[path].committed = token
    return [row for row in rows if row.token is not None or row.logged[0]]


def batches(history: History, target: Target) -> Iterator[list[Row]]:
    """Only a mask lets several trees share a pass without repeating the text between them."""
    batch: list[Row] = []
    for step in history.steps:
        for row in rows_of(history, step):
            if len(batch) >= ROWS and (row.node is None or row.step is not batch[-1].step):
                yield batch
                batch = []
            batch.append(row)
        if batch and step.tokens and not target.takes_masks:
            yield batch
            batch = []
    if batch:
        yield batch


def measure(rows: list[Row], target: Target) -> None:
    """Replay some rows of one request, and fill in their measures."""
    request, contexts = rows[0].history.request, [row.context for row in rows]
    wanted = set().union(*(row.wanted for row in rows))
    for token in wanted.union(contexts[0], *(row.path for row in rows)):
        if not 0 <= token < target.vocabulary:
            raise InputError(
                f"request {request.id!r} has token {token}, but the model has "
                f"{target.vocabulary} tokens. Is it the model that the engine ran?"
            )
    shared = min(map(len, contexts)) - 1
    prefix, paths = contexts[0][:shared], [tuple(each[shared:]) for each in contexts]
    exact = target.exact(prefix, paths, wanted)
    rounded = target.rounded(prefix, paths, exact, request.precision)
    flipped = target.flipped(prefix, paths, exact, request.precision)
    for index, (row, ours) in enumerate(zip(rows, exact.log_probs, strict=True)):
        tokens = [*np.argpartition(-ours, min(LIKELY, len(ours) - 1))[:LIKELY], *row.logged[0]]
        row.noise = distance(rounded[index, tokens], ours[tokens], request.dtype)
        row.flips = distance(flipped[index, tokens], ours[tokens], request.dtype)
    typical = float(np.median([row.noise for row in rows]))
    for index, row in enumerate(rows):
        ours, noise = exact.log_probs[index], max(row.noise, typical)
        row.error = logged_error(row, ours)
        if exact.normalizers is None and request.repetition_penalty != 1:
            continue
        normalizer = 0 if exact.normalizers is None else exact.normalizers[index]
        logits, doubt = penalized(ours + normalizer, request, contexts[index])
        row.best = int(logits.argmax())
        least, surely = sampling.cutoffs(logits, request, MARGIN * noise + doubt)
        if row.token is not None:
            row.gap = max(float(least - logits[row.token]) - doubt, 0)
            other = penalized(rounded[index] + normalizer, request, contexts[index])[0].argmax()
            row.rounded_gap = max(float(least - logits[other]), 0)
        if not request.greedy:
            if exact.floors is not None:  # the other tokens are known only because they came up
                logits = np.where(ours >= exact.floors[index], logits, -np.inf)
            sets = sampling.Sets(logits, surely, request.temperature, row.drafted, noise + doubt)
            row.pick_draw, row.committed_draw = sets.draw(row.pick), sets.draw(row.committed)


def distance(theirs: Floats, ours: Floats, dtype: str, slack: Floats | float = 0.0) -> float:
    floor = UNDERFLOW.get(dtype, FLOAT32_UNDERFLOW)
    errors = np.abs(np.maximum(theirs, floor) - np.maximum(ours, floor)) - slack
    return float(np.nan_to_num(errors, nan=-FLOAT32_UNDERFLOW).clip(0, -FLOAT32_UNDERFLOW).max())


def table_error(logged: Floats, ours: Floats, dtype: str) -> float:
    """Less what the logged values lost when they were stored in `dtype`, and printed."""
    stored = np.abs(np.nan_to_num(logged, posinf=0, neginf=0)) * ROUNDOFF[dtype]
    return distance(logged, ours, dtype, stored + print_error(logged))


def logged_error(row: Row, log_probs: Floats) -> float | None:
    ids, values = row.logged
    return table_error(values, log_probs[ids], row.history.request.dtype) if ids else None


def penalized(logits: Floats, request: Request, context: list[int]) -> tuple[Floats, float]:
    """The logits under the penalties, and how far they depend on the order, as engines differ."""
    if not request.penalized:
        return logits, 0.0
    counts = np.bincount(context[len(request.prompt) :], minlength=len(logits))[: len(logits)]
    repeated = counts > 0
    less = counts * request.frequency_penalty + repeated * request.presence_penalty
    if request.penalize_prompt:
        repeated[[token for token in request.prompt if token < len(logits)]] = True

    def scaled(values: Floats) -> Floats:
        factor = np.where(values > 0, 1 / request.repetition_penalty, request.repetition_penalty)
        return np.where(repeated, values * factor, values)

    first, second = scaled(logits) - less, scaled(logits - less)
    likely = np.maximum(first, second) >= min(first.max(), second.max()) - 8 * request.temperature
    return first, 2 * float(np.abs(first[likely] - second[likely]).max())
