"""The references against brute force, which lists every candidate and every path."""

import itertools
import math
from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from kdtr.reference import greedy_step, tree_build

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 4))
HALVES = st.integers(-6, 0).map(lambda n: n / 2)
ANYTHING = HALVES | st.floats(width=32, allow_nan=False, max_value=2.0**127) | st.just(-math.inf)
BUDGETS = st.integers(0, 40)
sweep = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def tables(elements):
    return arrays(np.float32, SHAPES, elements=elements, fill=st.nothing())


def candidates(table):
    depth, width = table.shape
    return [c for d in range(depth) for c in itertools.product(range(width), repeat=d + 1)]


def predecessor(ranks):
    return (*ranks[:-1], ranks[-1] - 1) if ranks[-1] else ranks[:-1]


def replayed_score(table, ranks):
    score = -0.0  # adding to -0.0 changes no bit
    for row, rank in zip(table.tolist(), ranks, strict=False):
        score += row[0]
        for r in range(rank):
            if score > -math.inf:
                score = (score - row[r]) + row[r + 1]
    return score


def brute_force(table, budget):
    scores = {c: replayed_score(table, c) for c in candidates(table)}
    out = [()]
    while len(out) <= min(budget, len(scores)):
        ready = sorted(c for c in scores if c not in out and predecessor(c) in out)
        out.append(max(ready, key=scores.get))
    return out, [0.0, *(scores[c] for c in out[1:])]


def ids(table):
    return np.arange(table.size).reshape(table.shape)


def token(table, ranks):
    return int(ids(table)[len(ranks) - 1, ranks[-1]]) if ranks else 99


def assert_tree_is(tree, table, nodes):
    count, slots = len(nodes), tree.tokens.shape[1]
    index = {ranks: i for i, ranks in enumerate(nodes)}

    def padded(values, padding):
        return [[*values, *[padding] * (slots - count)]]

    assert tree.num_nodes.tolist() == [count]
    assert tree.tokens.tolist() == padded([token(table, c) for c in nodes], -1)
    assert tree.parents.tolist() == padded([index[c[:-1]] if c else -1 for c in nodes], -1)
    assert tree.depths.tolist() == padded(map(len, nodes), 0)
    assert tree.next_token.tolist() == padded([index.get((*c, 0), -1) for c in nodes], -1)
    siblings = [index.get((*c[:-1], c[-1] + 1), -1) if c else -1 for c in nodes]
    assert tree.next_sibling.tolist() == padded(siblings, -1)
    seen = [sum(1 << index[c[:n]] for n in range(len(c) + 1)) for c in nodes]
    rows = [sum(w << 32 * i for i, w in enumerate(row)) for row in tree.visibility[0].tolist()]
    assert rows == seen + [1 << slot for slot in range(count, slots)]


@sweep
@given(tables(ANYTHING), BUDGETS)
def test_any_table_follows_the_recurrence(table, budget):
    tree = tree_build(table[None], ids(table)[None], [99], budget)
    nodes, scores = brute_force(table, budget)
    assert_tree_is(tree, table, nodes)
    scores += [-math.inf] * (budget + 1 - len(nodes))
    assert tree.scores.tobytes() == np.array(scores).tobytes()


@sweep
@given(tables(HALVES), BUDGETS)
def test_sorted_rows_give_the_most_probable_candidates(table, budget):
    table = -np.sort(-table)

    def cost(ranks):
        return -sum(Fraction(float(table[d, r])) for d, r in enumerate(ranks)), ranks

    tree = tree_build(table[None], ids(table)[None], [99], budget)
    assert_tree_is(tree, table, [(), *sorted(candidates(table), key=cost)[:budget]])


@sweep
@given(tables(HALVES), BUDGETS, st.randoms(use_true_random=False), st.integers(1, 5))
def test_the_walk_is_the_longest_agreed_path(table, budget, random, limit):
    nodes, _ = brute_force(table, budget)
    width = table.shape[1]
    predicted = {c: len(c) * width + random.randrange(width) for c in nodes}
    stops = [random.randrange(table.size) for _ in range(2)]
    agreed = [
        c for c in nodes if all(predicted[c[:n]] == token(table, c[: n + 1]) for n in range(len(c)))
    ]
    path = sorted(agreed, key=len)
    said = [predicted[c] for c in path]
    kept = [t for i, t in enumerate(said) if i < limit and not set(said[:i]) & set(stops)]

    posterior = [*predicted.values(), *[-1] * (budget + 1 - len(nodes))]
    draft = table[None], ids(table)[None], [99], budget
    step = greedy_step(*draft, [posterior], stop_tokens=stops, max_commit=[limit])
    assert step.accepted_path[0].tolist() == [*map(nodes.index, path)] + [-1] * (
        budget + 1 - len(path)
    )
    assert step.proposed[0].tolist() == kept + [-1] * (budget + 1 - len(kept))
    assert (step.accept_len[0], step.commit_len[0]) == (len(path), len(kept))
