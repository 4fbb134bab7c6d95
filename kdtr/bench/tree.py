"""Workloads of the tree ops: the real tables, with D = 15, cut to `budget` columns."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from kdtr.bench.data import cold_copies
from kdtr.bench.logits import VOCABULARY
from kdtr.bench.workload import Arguments, Workload, upload
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs.recorded import (
    real_draft,
    real_drafts,
    selector_lattice,
    selector_lattices,
)
from kdtr.fixtures.tree.inputs.steps import SteeredStep, build, steered
from kdtr.fixtures.tree.params import TreeParams

BATCHES = (1, 64)
SHAPES = [(batch, budget) for batch in BATCHES for budget in (16, 64, 256, 1024)]


def _table_count() -> int:
    return len(real_drafts()["root_token"])


def real_batch(first: int, batch: int, budget: int) -> Arrays:
    """`tree_build`'s inputs from the real tables, starting at `first` and wrapping around."""
    tables = (first + np.arange(batch)) % _table_count()
    real = real_draft(slice(None), budget, budget)
    return {name: value[tables] if value.ndim else value for name, value in real.items()}


def deepest_walks(draft: Arrays) -> SteeredStep:
    """Each walk goes to its tree's deepest node, which is the slowest."""
    trees = build(draft)
    return steered(Rng(0), draft, trees, trees.depths.argmax(axis=1).tolist())


def _argument_sets(p: TreeParams, is_uniform: bool) -> Iterable[Arguments]:
    """One batch starts with each recorded table or lattice, so that all weigh the same."""
    if p.op == "draft_tree":
        return cold_copies(p.with_options(Rng(0), _logits(p)))
    if p.op == "tree_build_lattice":  # the selector's have K = 16
        firsts = range(len(selector_lattices()["root_token"]))
        drafts = [selector_lattice(first + np.arange(p.B), p.budget) for first in firsts]
    else:
        drafts = [real_batch(first, p.B, p.budget) for first in range(_table_count())]
    if is_uniform:  # the worst case: all candidates tie, so nodes are popped one by one
        drafts = [drafts[0] | {"top_log_probs": np.zeros_like(drafts[0]["top_log_probs"])}]
    drafts = [p.with_options(Rng(0), draft) for draft in drafts]
    walk = {"tree_accept": SteeredStep.accept_inputs, "greedy_step": SteeredStep.step_inputs}
    return [upload(walk[p.op](deepest_walks(each)) if p.op in walk else each) for each in drafts]


def _logits(p: TreeParams) -> Arrays:
    """Each real table's 256 log-probs, over a tail of normal logits that holds little mass."""
    real = real_batch(0, min(p.B, _table_count()), 256)
    tail = np.random.default_rng(0).standard_normal(VOCABULARY, np.float32) - 24
    rows = np.tile(tail.astype(bfloat16), (*real["top_token_ids"].shape[:2], 1))
    np.put_along_axis(rows, real["top_token_ids"], real["top_log_probs"].astype(bfloat16), axis=2)
    others = {"root_token": np.ones(p.B, np.int32), "budget": np.array(p.budget, np.int32)}
    return {"logits": rows.take(np.arange(p.B), axis=0, mode="wrap"), **others}


def _last_request(arrays: Arrays) -> Arrays:
    return {name: value[-1:] if value.ndim else value for name, value in arrays.items()}


def _workload(op: str, batch: int, budget: int, rows: str = "", **options: Any) -> Workload:
    shape = {"batch": batch, "budget": budget, **options} | ({"rows": rows} if rows else {})
    make = partial(_argument_sets, TreeParams(op, batch, budget=budget, **options), bool(rows))
    return Workload(op, shape, make, sample=_last_request if op == "draft_tree" else dict)


WORKLOADS = [
    *(_workload("tree_build", *shape) for shape in SHAPES),
    *(_workload("tree_build", *shape, rows="uniform") for shape in SHAPES),
    *(_workload("tree_build_lattice", *shape) for shape in SHAPES),
    *(_workload("draft_tree", batch, 64) for batch in BATCHES),
    *(_workload("draft_tree", 1, budget, k=32) for budget in (32, 63)),
    *(_workload(op, batch, 64) for op in ("tree_accept", "greedy_step") for batch in BATCHES),
]
