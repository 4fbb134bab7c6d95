"""From the measured rows to findings: whether there is a fault, and in which stage."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from kdtr.audit.findings import Finding, Stage
from kdtr.audit.replay import sampling
from kdtr.audit.replay.causes import (
    Cause,
    find_cause,
    follows_last_commit,
    likely_stage,
    proving_cause,
)
from kdtr.audit.replay.outliers import Errors, judge, set_tolerances
from kdtr.audit.replay.rows import MARGIN, Row
from kdtr.audit.replay.target import Target
from kdtr.audit.rounding import BITS
from kdtr.audit.steps import walk
from kdtr.audit.trace import Step

LISTED = 3  # near-ties that the report places
SAME_MODEL = "Are the model, `dtype`, `kv_cache_dtype` and `linear_dtype` the engine's?"


@dataclass
class Replayed:
    findings: list[Finding] = field(default_factory=list)
    checked: set[Stage] = field(default_factory=set)
    in_doubt: set[Stage] = field(default_factory=set)  # neither cleared nor shown to be at fault
    notes: list[str] = field(default_factory=list)
    step: Step | None = None  # the first faulty one
    errors: dict[int, float] = field(default_factory=dict)  # by node, in tolerances


def judge_rows(rows: list[Row], target: Target) -> Replayed:
    result = Replayed()
    for each in sorted({row.history.request.precision for row in rows}):
        _judge_type([row for row in rows if row.history.request.precision == each], target, result)
    if not result.findings:
        _judge_draws(rows, target, result)
    if any(row.token is not None and row.gap is None for row in rows):
        result.notes.append(
            "Tokens under a repetition_penalty were not judged: it acts on logits, which a server "
            "does not show. Use --model."
        )
    for row in rows:
        request = row.history.request
        is_pick = row.pick is not None and (row.pick_draw or request.greedy) and row.gap is not None
        if row.step.tokens and (row.error is not None or (is_pick and request.greedy)):
            result.checked |= {Stage.VERIFY, Stage.COMMIT}
        if is_pick:
            result.checked.add(Stage.PICK)
        if row.committed is not None and row.gap is not None:
            result.checked.add(Stage.OUTPUT)
    result.in_doubt &= result.checked
    result.checked -= result.in_doubt
    return result


def _judge_type(rows: list[Row], target: Target, result: Replayed) -> None:
    usual, proof = set_tolerances(rows)
    proof = np.inf if target.has_experts else proof
    precision = rows[0].history.request.precision
    finer = " A smaller fault shows in a float32 run." * (precision.bits < BITS["float32"])
    result.notes.append(
        f"Rounding in {precision} may move a typical log-prob by up to {usual:.2g}.{finer}"
    )
    by_logs = {row: row.error for row in rows if row.error is not None}
    by_tokens = {row: row.gap for row in rows if row.gap is not None}
    logs = judge(by_logs, {row: row.noise for row in by_logs}, usual, proof)
    tokens = judge(by_tokens, {row: row.rounded_gap for row in by_tokens}, usual, proof)
    # A node tells more of the stage than a token of the prefill or of a step with no tree.
    tokens.wrong.sort(key=lambda row: not row.step.tokens or row.node is None)
    cause = None
    if not (logs.wrong or tokens.wrong) and (nodes := [r for r in logs.outliers if r.step.tokens]):
        [(request, _)] = Counter(row.history.request for row in nodes).most_common(1)
        nodes = [row for row in nodes if row.history.request is request]
        if cause := proving_cause(by_logs, nodes[0], target):
            logs = logs._replace(wrong=nodes)
    if not logs.wrong and set(tokens.wrong[:1]) & set(logs.outliers):  # the logits came first
        logs = logs._replace(wrong=sorted(logs.outliers, key=lambda row: row.step.index))
    if logs.wrong or tokens.wrong:
        errors = logs if logs.wrong else tokens
        result.findings.append(_finding(errors, target, errors is logs, cause))
        result.step = errors.wrong[0].step
        own = (row for row in errors.sizes if row.step is result.step and row.node is not None)
        result.errors = {r.node or 0: errors.sizes[r] / max(r.tolerance, 1e-9) for r in own}
        return
    if logs.in_doubt or tokens.in_doubt:
        result.in_doubt |= {Stage.VERIFY, Stage.COMMIT}
    if tokens.in_doubt:
        result.in_doubt |= {Stage.PICK, Stage.OUTPUT}
    if lone := {row: each.sizes[row] for each in (tokens, logs) for row in each.outliers}:
        worst = max(lone, key=lone.__getitem__)
        why = "rounding can flip an expert." if target.has_experts else "they are few and near."
        if logs.in_doubt or tokens.in_doubt:
            why = "rounding seldom moves so many, but the trace is too short to tell."
        result.notes.append(
            f"{len(lone)} of {len(rows)} rows are off by more, at most by {lone[worst]:.2g} "
            f"({_place(worst)}). That is no proof of a fault: {why}"
        )
    ties: dict[object, Row] = {}
    for row in by_tokens:
        if row.history.request.greedy and row.committed == row.token != row.best:
            ties.setdefault(row.history.request, row)
    for row in list(ties.values())[:LISTED]:
        is_routed = (row.gap or 0) > max(usual, MARGIN * row.noise)
        where = "an outlier" if row in lone else "a near-tie" + " of experts" * is_routed
        result.notes.append(
            f"The output left plain decoding at {where} "
            f"({_place(row)}): token {len(row.context) - len(row.history.request.prompt)} of the "
            f"output is {row.committed}, whose logit is {row.gap:.2g} below that of {row.best}."
        )
    if len(ties) > LISTED:
        result.notes.append(f"So did that of {len(ties) - LISTED} more requests.")


def _place(row: Row) -> str:
    request = row.history.request.id
    return f"request {request!r}, " * (request is not None) + f"step {row.step.index}"


def _finding(errors: Errors, target: Target, logs: bool, cause: Cause | None) -> Finding:
    first, sizes = errors.wrong[0], errors.sizes
    if logs:
        detail = f"a log-prob is {sizes[first]:.3g} from the model's"
    else:
        bound = f"the model's best, which is token {first.best}"
        bound = bound if first.history.request.greedy else "the last that the filters keep"
        detail = f"the logit of token {first.token} is {sizes[first]:.3g} below {bound}"
    detail += (
        f", where rounding explains {first.tolerance:.2g}. "
        f"{len(errors.outliers)} of {len(sizes)} rows are wrong. "
    )
    if cause := cause or find_cause(sizes, first, target, logs):
        stage, why = (
            cause.stage,
            f"Around this step, a replay gives the engine's numbers if {cause.detail}",
        )
    else:
        stage, why = _by_shape(errors, target, logs)
    node = first.node if first.step.tokens else None
    return Finding(stage, first.history.request.id, first.step.index, node, detail + why)


def _by_shape(errors: Errors, target: Target, logs: bool) -> tuple[Stage, str]:
    first, sizes = errors.wrong[0], errors.sizes
    if not logs and first.error is not None:
        return Stage.PICK, "The logged log-probs are right"
    # Without log-probs, a wrong penalty looks like wrong logits.
    if not logs and (first.pick is None or first.history.request.penalized):
        return Stage.OUTPUT, "Log `target_log_probs` at each node to learn the stage"
    if first.step.index == 0 and not first.step.tokens:
        return Stage.VERIFY, f"Even the prefill differs. {SAME_MODEL}"
    hint = "" if logs else ". Log `target_log_probs` to be sure of the stage"
    # The cache is the prefill's until a step has been committed.
    if not any(step.tokens or step.index for step in first.history.steps[: first.step.index]):
        why = f". Even the root is wrong. {SAME_MODEL}" if first.node == 0 else hint
        return Stage.VERIFY, "No step had been committed yet" + why
    if not logs:  # a wrong row often has the right best token, so one root tells little
        roots = [sizes[row] > row.tolerance for row in sizes if row.node == 0 and row.step.index]
        if sum(roots) / max(len(roots), 1) > len(errors.outliers) / len(sizes) / 3:
            return Stage.COMMIT, "Later roots' picks are wrong too" + hint
        return Stage.VERIFY, "The roots' picks are mostly right" + hint
    rows = [row for row in sizes if row.step is first.step]
    others = np.median([sizes[row] for row in errors.wrong if row.step is first.step])
    if not any(row.node == 0 and sizes[row] > min(row.tolerance, others) / 2 for row in rows):
        return Stage.VERIFY, "The root is right, so the cache was"
    if _begins_late(first, sizes) and not follows_last_commit(rows, target):
        return Stage.VERIFY, (
            "Even the root is wrong, but earlier commits were right and the errors do not point to "
            f"the last one. Look at how attention reads a prefix of {first.step.start - 1} tokens"
        )
    return Stage.COMMIT, (
        "The first tree was right, and here even the root is not. It sees only the cache: "
        "if that was written rightly, look at how attention reads the prefix"
    )


def _begins_late(first: Row, sizes: dict[Row, float]) -> bool:
    """Whether the step before was clearly right, after a commit as hard as its own."""

    def hardness(step: Step) -> tuple[bool, bool]:
        path = walk(step)[0]
        return path != [*range(len(path))], len(step.committed) > 1  # rows move, and drafts stay

    *earlier, last = first.history.steps[: first.step.index]
    clear = [sizes[row] < row.tolerance / 2 for row in sizes if row.step is last]
    is_tried = any(step.tokens and hardness(step) >= hardness(last) for step in earlier)
    return is_tried and sum(clear) > len(clear) / 2


def _judge_draws(rows: list[Row], target: Target, result: Replayed) -> None:
    picks: defaultdict[Step, list[tuple[Row, sampling.Draw]]] = defaultdict(list)
    drawn = {(row.step, row.path): row.pick_draw for row in rows}
    committed, last = [], None
    for row in rows:
        if row.pick_draw:
            parent = drawn.get((row.step, row.path[:-1]))
            picks[row.step].append((row, sampling.following(row.pick_draw, parent)))
        if row.committed_draw:
            committed.append([(row, sampling.following(row.committed_draw, last))])
            last = row.committed_draw
    for name, groups in (("picks", list(picks.values())), ("committed tokens", committed)):
        if found := sampling.bias([[draw for _, draw in group] for group in groups]):
            row = groups[found.group][0][0]
            stage = Stage.OUTPUT if name != "picks" or row.error is None else Stage.PICK
            detail = f"the {name} don't have the model's distribution: {found.detail}"
            own = [each for each in rows if each.history is row.history]
            if row.error is None and (likely := likely_stage(own, target)):
                stage = likely
                detail += ". They are far likelier under a usual fault of this stage"
            result.findings.append(
                Finding(stage, row.history.request.id, row.step.index, None, detail)
            )
            return
    if committed:
        least = sampling.least_bias([group[0][1] for group in committed])
        result.notes.append(
            f"{len(committed)} sampled tokens fit the model's distribution, by a test that fails a "
            f"sound engine with a chance of at most {4 * sampling.RISK:g}. "
            + (
                f"If the likeliest token's probability were {least:.2g} too high, "
                "9 such runs of 10 would fail. More tokens show a smaller bias."
                if least
                else "They are too few to show any but a gross bias."
            )
        )
