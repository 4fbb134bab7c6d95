"""An example port of every op. Check it with `kdtr check --impl port.py`.

Each function is named after an op, takes batched numpy arrays and Python scalars by keyword, and
returns its outputs in a mapping. Nothing here comes from kdtr, so copy the file and change it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Candidate(NamedTuple):
    parent: int
    prev_sibling: int  # a node, or -1 for a first child
    row: int
    rank: int


def search(table: list[list[float]], budget: int, min_score: float | None):
    """Yield the candidate and the score of nodes 1, 2, 3 and so on.

    The frontier is a plain list in depth-first order. A node's first child and next sibling take
    its place in the list, which keeps that order. Depth-first order is also the order of the rank
    tuples, so the first of the highest scores is the right winner of a tie.
    """
    if not table or not table[0]:
        return
    frontier, scores = [Candidate(parent=0, prev_sibling=-1, row=0, rank=0)], [table[0][0]]
    for node in range(1, budget + 1):
        if not frontier:
            return
        at = scores.index(max(scores))
        best, score = frontier.pop(at), scores.pop(at)
        if min_score is not None and score <= min_score:
            return
        yield best, score

        row = table[best.row]
        if best.rank + 1 < len(row):
            # Subtracting -inf from -inf would give NaN.
            without_own = -math.inf if math.isinf(score) else score - row[best.rank]
            frontier.insert(at, Candidate(best.parent, node, best.row, best.rank + 1))
            scores.insert(at, without_own + row[best.rank + 1])
        if best.row + 1 < len(table):
            frontier.insert(at, Candidate(node, -1, best.row + 1, 0))
            scores.insert(at, score + table[best.row + 1][0])


def tree_build(
    top_log_probs: Array,
    top_token_ids: Array,
    root_token: Array,
    budget: int,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: Array | None = None,
) -> dict[str, Array]:
    # tolist() widens to Python floats, which makes every sum a float64 sum.
    searches = [
        search(top_log_probs[b].tolist(), budget, min_score) for b in range(len(root_token))
    ]
    return lay_out(searches, top_token_ids, root_token, budget, pad_token, max_nodes)


def search_lattice(edges: Array, budget: int, min_score: float | None):
    """As `search`. Rows are in no order, so all of a node's children take its place at once."""
    if not edges.size:
        return
    frontier, last_child = [(0, 0, column) for column in range(edges.shape[1])], {}
    scores = 0.0 + edges[0, 0].astype(np.float64)
    for node in range(1, budget + 1):
        if not frontier:
            return
        at = scores.argmax()
        (parent, row, column), score = frontier[at], scores[at]
        if min_score is not None and score <= min_score:
            return
        yield Candidate(parent, last_child.get(parent, -1), row, column), score

        last_child[parent] = node
        below = edges[row + 1 : row + 2, column].ravel().astype(np.float64)  # empty at the last row
        frontier[at : at + 1] = [(node, row + 1, child) for child in range(len(below))]
        scores = np.concatenate([scores[:at], score + below, scores[at + 1 :]])


def tree_build_lattice(
    edge_log_probs: Array,
    top_token_ids: Array,
    root_token: Array,
    budget: int,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: Array | None = None,
) -> dict[str, Array]:
    searches = [search_lattice(edges, budget, min_score) for edges in edge_log_probs]
    return lay_out(searches, top_token_ids, root_token, budget, pad_token, max_nodes)


def lay_out(
    searches: list[Any],
    top_token_ids: Array,
    root_token: Array,
    budget: int,
    pad_token: int,
    max_nodes: Array | None,
) -> dict[str, Array]:
    batch, slots = len(root_token), budget + 1
    num_nodes = np.ones(batch, np.int32)
    tokens = np.full((batch, slots), pad_token, np.int32)
    parents, next_token, next_sibling = np.full((3, batch, slots), -1, np.int32)
    depths = np.zeros((batch, slots), np.int32)
    scores = np.full((batch, slots), -np.inf, np.float64)
    visibility = np.zeros((batch, slots, (slots + 31) // 32), np.uint32)

    tokens[:, 0] = root_token
    scores[:, 0] = 0.0
    every_slot = np.arange(slots)
    visibility[:, every_slot, every_slot // 32] = 1 << (every_slot % 32)

    for b, found in enumerate(searches):
        limit = slots if max_nodes is None else max_nodes[b]
        for node, (candidate, score) in zip(range(1, limit), found, strict=False):
            num_nodes[b] = node + 1
            tokens[b, node] = top_token_ids[b, candidate.row, candidate.rank]
            parents[b, node] = candidate.parent
            depths[b, node] = candidate.row + 1
            scores[b, node] = score
            visibility[b, node] |= visibility[b, candidate.parent]
            if candidate.prev_sibling == -1:
                next_token[b, candidate.parent] = node
            else:
                next_sibling[b, candidate.prev_sibling] = node

    return {
        "num_nodes": num_nodes,
        "tokens": tokens,
        "parents": parents,
        "depths": depths,
        "scores": scores,
        "next_token": next_token,
        "next_sibling": next_sibling,
        "visibility": visibility,
    }


def matching_child(tokens: Array, next_sibling: Array, first_child: int, wanted: int) -> int:
    """The highest-numbered sibling whose token is `wanted`, or -1."""
    match, child = -1, first_child
    while child != -1:
        if tokens[child] == wanted:
            match = max(match, child)
        child = next_sibling[child]
    return match


def tree_accept(
    tokens: Array,
    next_token: Array,
    next_sibling: Array,
    num_nodes: Array,
    target_predict: Array,
    stop_tokens: Array | None = None,
    max_commit: Array | None = None,
) -> dict[str, Array]:
    batch, slots = tokens.shape
    accepted_path, proposed = np.full((2, batch, slots), -1, np.int32)
    accept_len, commit_len = np.zeros((2, batch), np.int32)
    stops = set() if stop_tokens is None else set(stop_tokens.tolist())

    for b in range(batch):
        room = slots if max_commit is None else max_commit[b]
        node = 0 if num_nodes[b] > 0 and room > 0 else -1
        stopped = False
        while node != -1:
            accepted_path[b, accept_len[b]] = node
            accept_len[b] += 1
            # The prediction is committed either way: as a matched draft, or as the bonus token.
            token = int(target_predict[b, node])
            if not stopped and commit_len[b] < room:
                proposed[b, commit_len[b]] = token
                commit_len[b] += 1
                stopped = token in stops
            node = matching_child(tokens[b], next_sibling[b], next_token[b, node], token)

    return {
        "accepted_path": accepted_path,
        "accept_len": accept_len,
        "proposed": proposed,
        "commit_len": commit_len,
    }


def greedy_step(
    top_log_probs: Array,
    top_token_ids: Array,
    root_token: Array,
    budget: int,
    target_predict: Array,
    min_score: float | None = None,
    pad_token: int = -1,
    stop_tokens: Array | None = None,
    max_commit: Array | None = None,
    max_nodes: Array | None = None,
) -> dict[str, Array]:
    table = top_log_probs, top_token_ids
    tree = tree_build(*table, root_token, budget, min_score, pad_token, max_nodes)
    links = tree["tokens"], tree["next_token"], tree["next_sibling"], tree["num_nodes"]
    return tree | tree_accept(*links, target_predict, stop_tokens, max_commit)


def verify_attn_gqa(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    prefix_len: Array,
    visibility: Array,
    num_nodes: Array,
    scale: float,
    window: int | None = None,
    v_dim: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    q_scale: float = 1.0,
) -> dict[str, Array]:
    """Computes and answers in float32, which is allowed whatever the types of `q` and the cache."""
    _, page_size, kv_heads, size = k_cache.shape
    v_dim = v_dim or size
    scale *= q_scale
    sink = np.float32(-np.inf) if sinks is None else sinks.reshape(kv_heads, -1, 1)
    group = q.shape[2] // kv_heads
    output = np.zeros((*q.shape[:3], v_dim), np.float32)
    lse = np.full(q.shape[:3], -np.inf, np.float32)

    for b, (prefix, count) in enumerate(zip(prefix_len.tolist(), num_nodes.tolist(), strict=True)):
        if count == 0:
            continue
        nodes = np.arange(count)
        sees = (visibility[b, :count][:, nodes // 32] >> (nodes % 32)) & 1 == 1
        # A node is stored in its own slot, but its position in the text follows from its depth.
        positions = prefix + np.maximum(sees.sum(axis=1) - 1, 0)
        reach = prefix + count if window is None else window
        # Slots outside this range may hold NaN, which even a weight of 0 would spread.
        start = max(prefix - reach + 1, 0)
        slots = np.arange(start, prefix + count)
        where = page_table[b, slots // page_size], slots % page_size
        keys = k_cache[where].astype(np.float32) * k_scale
        values = v_cache[where].astype(np.float32) * v_scale

        for node in nodes:
            allowed = slots > positions[node] - reach
            allowed[-count:] = sees[node] & (positions > positions[node] - reach)
            if not allowed.any():
                lse[b, node] = np.ravel(sink)
                continue
            queries = q[b, node].astype(np.float32).reshape(kv_heads, group, -1)
            scores = queries @ keys.transpose(1, 2, 0) * scale
            if softcap is not None:
                scores = softcap * np.tanh(scores / softcap)
            scores = np.where(allowed, scores, -np.inf)
            top = np.maximum(scores.max(axis=2, keepdims=True), sink)
            weights = np.exp(scores - top)
            total = weights.sum(axis=2, keepdims=True) + np.exp(sink - top)
            output[b, node] = (weights @ values.transpose(1, 0, 2) / total).reshape(-1, v_dim)
            lse[b, node] = (top + np.log(total)).ravel()

    return {"output": output, "lse": lse}


def verify_attn_mla(
    q: Array,
    kv_cache: Array,
    page_table: Array,
    prefix_len: Array,
    visibility: Array,
    num_nodes: Array,
    scale: float,
    v_dim: int,
    softcap: float | None = None,
    sinks: Array | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    q_scale: float = 1.0,
) -> dict[str, Array]:
    """Absorbed MLA is GQA with one KV head, whose values are the start of its keys."""
    keys = kv_cache[:, :, np.newaxis]
    values = keys[..., :v_dim]
    requests = page_table, prefix_len, visibility, num_nodes, scale
    return verify_attn_gqa(
        q, keys, values, *requests, None, v_dim, softcap, sinks, k_scale, v_scale, q_scale
    )


def draft_topk(logits: Array, k: int) -> dict[str, Array]:
    """Ranks the logits themselves: rounding to log-probs would make ties of close ones."""
    rows = logits.astype(np.float32)
    ids = np.argsort(-rows, axis=2, kind="stable")[..., :k]
    with np.errstate(over="ignore"):  # a difference past float32's range is rightly -inf
        shifted = rows - rows.max(axis=2, keepdims=True)
    log_sums = np.log(np.exp(shifted).sum(axis=2, keepdims=True))
    log_probs = np.take_along_axis(shifted, ids, axis=2) - log_sums
    return {"top_log_probs": log_probs, "top_token_ids": ids.astype(np.int32)}


def draft_tree(
    logits: Array,
    root_token: Array,
    budget: int,
    k: int | None = None,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: Array | None = None,
) -> dict[str, Array]:
    table = draft_topk(logits, min(budget, logits.shape[2], 1024) if k is None else k)
    return tree_build(*table.values(), root_token, budget, min_score, pad_token, max_nodes)


def filtered_weights(
    row: Array, temperature: float, top_k: int, top_p: float, min_p: float, joint: bool
) -> Array:
    """Each token's probability as a share of the best one's, or 0 if a filter cuts it."""
    weights = np.exp((row - row.max()) / temperature)
    # Filters compare logits with a cut-off, so that tokens which tie are kept together.
    kept = weights >= min_p
    if top_k or top_p < 1:
        order = np.argsort(-row)
        in_top_k = row >= row[order[min(top_k or len(row), len(row)) - 1]]
        sums = (weights if joint else weights * in_top_k)[order].cumsum()
        last = order[np.searchsorted(sums, top_p * sums[-1])] if top_p < 1 else order[-1]
        kept &= in_top_k & (row >= row[last])
    return np.where(kept, weights, 0)


def target_pick(
    logits: Array,
    num_nodes: Array | None = None,
    temperature: Array | None = None,
    uniform: Array | None = None,
    allowed: Array | None = None,
    top_k: Array | None = None,
    top_p: Array | None = None,
    min_p: Array | None = None,
    joint_filters: bool = False,
) -> dict[str, Array]:
    batch, slots, size = logits.shape
    ids = np.arange(size)
    picks = np.full((batch, slots), -1, np.int32)
    for b in range(batch):
        for node in range(slots if num_nodes is None else num_nodes[b]):
            row = logits[b, node].astype(np.float64)
            if allowed is not None:
                row[allowed[b, node, ids // 32] >> ids % 32 & 1 == 0] = -np.inf
            if temperature is None or uniform is None or temperature[b] == 0:
                picks[b, node] = row.argmax()
                continue
            sums = filtered_weights(
                row,
                temperature[b],
                0 if top_k is None else top_k[b],
                1 if top_p is None else top_p[b],
                0 if min_p is None else min_p[b],
                joint_filters,
            ).cumsum()
            # The first sum above the draw, and not equal to it, so never a token of weight 0.
            picks[b, node] = np.searchsorted(sums, uniform[b, node] * sums[-1], side="right")
    return {"target_predict": picks}


def distribution(row: Array, words: Array | None, temperature: float, *filters: Any) -> list[float]:
    row, ids = row.astype(np.float64), np.arange(len(row))
    if words is not None:
        row[words[ids // 32] >> ids % 32 & 1 == 0] = -np.inf
    weights = filtered_weights(row, temperature, *filters) if temperature else ids == row.argmax()
    return (weights / weights.sum()).tolist()


def rescaled(weights: list[float], otherwise: list[float]) -> list[float]:
    total = sum(weights)
    return [each / total for each in weights] if total > 0 else otherwise


def settle(p: list[float], q: list[float] | None, drafts: list[int], random) -> int:
    """One node's token, by recursive rejection. The `drafts` were drawn from `q`, if given."""
    for token in drafts:
        if not 0 <= token < len(p):
            continue
        # A draft that was not drawn was certain to be there.
        offered = q or [float(each == token) for each in range(len(p))]
        if random() * offered[token] < p[token]:
            return token
        p = rescaled([max(a - b, 0) for a, b in zip(p, offered, strict=True)], p)
        q = q and rescaled([*q[:token], 0, *q[token + 1 :]], q)
    left = random()
    for token, share in enumerate(p):
        if (left := left - share) < 0:
            return token
    return p.index(max(p))  # the shares' sum was rounded down


def tree_sample(
    tokens: Array,
    next_token: Array,
    next_sibling: Array,
    num_nodes: Array,
    logits: Array,
    temperature: Array,
    seed: Array,
    draft_probs: Array | None = None,
    allowed: Array | None = None,
    top_k: Array | None = None,
    top_p: Array | None = None,
    min_p: Array | None = None,
    joint_filters: bool = False,
    stop_tokens: Array | None = None,
    max_commit: Array | None = None,
) -> dict[str, Array]:
    """Neither the reference's rule nor its generator: only the distribution has to agree."""
    settings = [
        [off] * len(seed) if given is None else given.tolist()
        for given, off in ((temperature, 0), (top_k, 0), (top_p, 1), (min_p, 0))
    ]
    known: dict[object, list[float]] = {}  # a large case repeats a few rows many times
    random = np.random.default_rng(seed[:8].astype(np.uint32)).random
    picks = np.full(tokens.shape, -1)
    live = num_nodes > 0 if max_commit is None else (num_nodes > 0) & (max_commit > 0)
    for b in np.flatnonzero(live).tolist():
        own, siblings, node = tokens[b].tolist(), next_sibling[b].tolist(), 0
        setting = tuple(each[b] for each in settings)
        while node != -1:
            row, words = logits[b, node], None if allowed is None else allowed[b, node]
            if (key := (setting, row.tobytes(), words is None or words.tobytes())) not in known:
                known[key] = distribution(row, words, *setting, joint_filters)
            children, child = [], next_token[b, node]
            while child != -1:
                children.append(child)
                child = siblings[child]
            q = None if draft_probs is None else draft_probs[b, node].tolist()
            token = settle(known[key], q, [own[each] for each in children], random)
            picks[b, node] = token
            node = max((each for each in children if own[each] == token), default=-1)
    return tree_accept(tokens, next_token, next_sibling, num_nodes, picks, stop_tokens, max_commit)


def kv_compact(
    cache: Array, page_table: Array, prefix_len: Array, accepted_path: Array, commit_len: Array
) -> dict[str, Array]:
    page_size = cache.shape[2]
    for b, length in enumerate(commit_len):
        old = prefix_len[b] + accepted_path[b, :length]
        new = prefix_len[b] + np.arange(length)
        # All rows are read before any is written, because the two sets overlap.
        rows = cache[:, page_table[b, old // page_size], old % page_size]
        cache[:, page_table[b, new // page_size], new % page_size] = rows
    return {"cache": cache}


def verify_conv(
    x: Array,
    weight: Array,
    conv_state: Array,
    state_slots: Array,
    parents: Array,
    num_nodes: Array,
    bias: Array | None = None,
) -> dict[str, Array]:
    output, weights = np.zeros_like(x), weight.astype(np.float32).T[::-1]  # newest first
    for b, count in enumerate(num_nodes):
        for node in range(count):
            taps = [*conv_state[state_slots[b]].T, *x[b, path_to(parents[b], node)[-4:]]]
            total = sum(w * tap for w, tap in zip(weights, reversed(taps), strict=False))
            total = total if bias is None else total + bias
            with np.errstate(over="ignore"):  # a very negative sum rightly gives 0
                output[b, node] = total / (1 + np.exp(-total))
    return {"output": output}


def commit_conv(
    conv_state: Array, state_slots: Array, x: Array, accepted_path: Array, commit_len: Array
) -> dict[str, Array]:
    for b, length in enumerate(commit_len):
        for node in accepted_path[b, :length]:
            history = conv_state[:, state_slots[b]]
            history[...] = np.roll(history, -1, axis=2)
            history[..., -1] = x[:, b, node]
    return {"conv_state": conv_state}


def path_to(parents: Array, node: int) -> list[int]:
    path = [node]
    while path[-1] > 0:
        path.append(parents[path[-1]])
    return path[::-1]


def per_value_head(vectors: Array, heads: int) -> Array:
    """Queries or keys [..., H, CK], normalized and repeated to [..., heads, CK]."""
    vectors = vectors.astype(np.float32)
    vectors /= np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True) + 1e-6)
    return vectors.repeat(heads // vectors.shape[-2], axis=-2)


def delta_step(state: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> Array:
    """The state [..., HV, CV, CK] after one more node."""
    key = per_value_head(k, v.shape[-2])[..., np.newaxis, :]
    state = state * np.exp(log_decay)[..., np.newaxis, :]
    update = beta[..., np.newaxis] * (v - (state * key).sum(axis=-1))
    return state + update[..., np.newaxis] * key


def verify_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    state_slots: Array,
    parents: Array,
    num_nodes: Array,
    scale: float,
    channel_g: Array | None = None,
    state_bfloat16: bool = False,  # naming it asks for the cases with such a state
) -> dict[str, Array]:
    """Walks each tree depth first, so it holds one path's states and not one for every node."""
    output = np.zeros_like(v)
    log_decay = g[..., np.newaxis] + (0 if channel_g is None else channel_g)
    for b, count in enumerate(num_nodes):
        waiting = [(0, state[state_slots[b]])] if count else []
        while waiting:
            node, before = waiting.pop()
            after = delta_step(before, k[b, node], v[b, node], log_decay[b, node], beta[b, node])
            query = per_value_head(q[b, node], len(after))
            output[b, node] = scale * (after * query[:, np.newaxis]).sum(axis=2)
            waiting += [(1 + i, after) for i in np.flatnonzero(parents[b, 1:count] == node)]
    return {"output": output}


def commit_delta_rule(
    state: Array,
    state_slots: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    accepted_path: Array,
    commit_len: Array,
    channel_g: Array | None = None,
    state_bfloat16: bool = False,
) -> dict[str, Array]:
    log_decay = g[..., np.newaxis] + (0 if channel_g is None else channel_g)
    for b, length in enumerate(commit_len):
        if length:
            wide = state[:, state_slots[b]].astype(np.float32)
            for node in accepted_path[b, :length]:
                wide = delta_step(wide, *(each[:, b, node] for each in (k, v, log_decay, beta)))
            state[:, state_slots[b]] = wide  # the only rounding to the state's type
    return {"state": state}
