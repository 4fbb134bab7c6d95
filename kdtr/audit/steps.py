"""A step's positions, picks and walk, as far as its own record decides them."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kdtr.audit.findings import Fault
from kdtr.audit.rounding import COARSEST_PRINT, ROUNDOFF, print_error
from kdtr.audit.trace import Request, Step

_TIE = 1e-4  # rounding keeps the order of a row, but a penalty is subtracted in float32


def positions_fault(step: Step, depths: list[int] | None, last_token: int) -> Fault | None:
    assert step.tokens
    cached = step.start - 1
    if step.tokens[0] != last_token:
        return Fault(0, f"the root is {step.tokens[0]}, but the last token so far is {last_token}")
    if step.prefix_len not in (None, cached):
        return Fault(None, f"prefix_len is {step.prefix_len}, but {cached} tokens precede the root")
    if not (step.positions and depths):
        return None
    wrong = [node for node, depth in enumerate(depths) if step.positions[node] != cached + depth]
    if not wrong:
        return None
    given, depth = step.positions[wrong[0]], depths[wrong[0]]
    due = f"{cached + depth}: {cached} tokens precede the root, and its depth is {depth}"
    return Fault(wrong[0], f"its position is {given}, but should be {due}", others=wrong)


def walk(step: Step) -> tuple[list[int], Fault | None]:
    """The node after which each committed token came, as far as the walk is right.

    The reference makes one walk. This follows any sound one: through either of two siblings with
    one token, past nodes with no pick, and to a last step's early end.
    """
    tokens, parents, picks = step.tokens or [-1], step.parents or [-1], step.target_predict
    path: list[int] = []
    reached = [0]  # several, if siblings have the same token
    picked = False
    for place, token in enumerate(step.committed):
        if not reached:
            why = f"no child has token {step.committed[place - 1]}, so the walk ends there"
            return path, Fault(path[-1], f"{why}, but `committed` goes on: {step.committed}")
        agreeing = [n for n in reached if not picks or picks[n] == token or picks[n] < 0]
        if picks and not agreeing:
            why = f"its pick is {picks[reached[0]]}, but committed[{place}] is {token}"
            return path, Fault(reached[0], why)
        reached = [n for n, t in enumerate(tokens) if t == token and parents[n] in agreeing]
        path.append(parents[reached[0]] if reached else agreeing[0])
        picked = bool(picks and picks[path[-1]] >= 0)
        if place + 1 == len(step.committed) and set(agreeing) - {parents[n] for n in reached}:
            reached = []  # the walk may have taken the twin that has no such child
    # A sampling rule may end its walk with a token that a child has too.
    if reached and (picked or step.request.greedy or not path):
        why = f"the walk reaches it, so its pick is due too, but `committed` is {step.committed}"
        return path, Fault(reached[0], why, sound_until=step.start + len(step.committed))
    return path, None


def decides_picks(request: Request) -> bool:
    """Whether a few log-probs can rule a token out."""
    return request.greedy or (
        not request.penalized and bool(request.top_k or request.min_p or request.top_p < 1)
    )


def pick_fault(
    step: Step, nodes: list[int], picks: list[int], output: Counter[int], prompt: frozenset[int]
) -> Fault | None:
    """`output` counts the committed tokens, and `prompt` holds the prompt's if they count."""
    assert step.target_token_ids is not None
    assert step.target_log_probs is not None
    likeliest = step.target_token_ids[nodes, step.target_log_probs[nodes].argmax(1)]
    subtracts = step.request.frequency_penalty or step.request.presence_penalty
    if not subtracts and likeliest.tolist() == picks:
        return None
    request, chosen = step.request, np.array(picks)[:, None]
    ids, rivals = step.target_token_ids[nodes], np.minimum(step.target_log_probs[nodes], 50)
    error = COARSEST_PRINT + ROUNDOFF[request.dtype] * np.minimum(-rivals, 100)
    # A token that is not logged has at most the probability that the logged ones leave.
    first = np.triu(ids[:, :, None] == ids[:, None], 1).sum(1) == 0
    rest = np.maximum(1 - (np.exp(rivals - error) * first).sum(1, keepdims=True), 1e-6)
    logged = ids == chosen
    own = np.where(logged, rivals, -np.inf).max(1, keepdims=True)
    own = np.where(logged.any(1, keepdims=True), own, np.log(rest) + error.min(1, keepdims=True))
    rivals = np.where(first, rivals, -np.inf)
    if request.penalized:
        tokens = np.hstack([chosen, ids])
        counts = _counts(step, nodes, tokens, output)
        seen = (counts > 0) | np.reshape(
            [t in prompt for t in tokens.ravel().tolist()], counts.shape
        )
        costs = counts * request.frequency_penalty + (counts > 0) * request.presence_penalty
        own, rivals = own - costs[:, :1], rivals - costs[:, 1:]
        # A repetition penalty scales logits, so log-probs tell only the direction of its effect.
        if request.repetition_penalty != 1:
            unknown = seen[:, 1:] if request.repetition_penalty > 1 else seen[:, :1]
            rivals = np.where(unknown, -np.inf, rivals)
        if costs.any() and (rivals > own + _TIE).any():  # rounding may now change a row's order
            rivals -= 2 * (print_error(step.target_log_probs) + error - COARSEST_PRINT)
    better = rivals > own + _TIE
    ruled_out = better.sum(1) >= (1 if request.greedy else request.top_k or math.inf)
    if not request.greedy:
        floor = request.temperature * math.log(request.min_p or 1e-300)
        ruled_out |= (rivals - 2 * error).max(1) + floor > own[:, 0] + error.max(1)
        if request.top_p < 1 and request.temperature <= 1:  # then the rest weighs most as one token
            power, best = 1 / request.temperature, rivals.max(1, keepdims=True).clip(-100)
            least, most = (
                np.exp(((rivals + e - best) * power).clip(max=50)) for e in (-error, error)
            )
            above = (least * better).sum(1)
            unlogged = np.exp(((np.log(rest) - best) * power).clip(max=50))[:, 0]
            others = (most * ~better).sum(1) + unlogged
            ruled_out |= above > request.top_p * (above + others)
    if not ruled_out.any():
        return None
    row = int(ruled_out.argmax())
    rival = int(rivals[row].argmax())
    log_probs = step.target_log_probs[nodes[row]]
    ours = f"{log_probs[logged[row]][0]:.4g}" if logged[row].any() else "too low to be logged"
    why = f"token {ids[row, rival]} has {log_probs[rival]:.4g}"
    why += " and leads after the penalties" * request.penalized
    why += ", and top_k, top_p or min_p rule the pick out" * (not request.greedy)
    detail = f"it picked {picks[row]}, whose log-prob is {ours}, but {why}"
    return Fault(nodes[row], detail, others=np.array(nodes)[ruled_out].tolist())


def _counts(
    step: Step, nodes: list[int], tokens: NDArray[np.int64], output: Counter[int]
) -> NDArray[np.int64]:
    """How often each token of a node's row occurs in the output and on the node's path."""
    counts = np.reshape([output.get(token, 0) for token in tokens.ravel().tolist()], tokens.shape)
    drafts = np.array([-2, *(step.tokens or [])[1:]])  # the root is already counted
    parents, above = np.maximum(step.parents or [-1], 0), np.array(nodes)
    while above.any():
        counts += tokens == drafts[above, None]
        above = parents[above]
    return counts
