"""Workloads of the tree ops: the real tables, with D = 15, cut to `budget` columns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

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
from kdtr.fixtures.tree.inputs.steps import build, steered

BATCHES = (1, 64)
BUDGETS = (16, 64, 256, 1024)


def _table_count() -> int:
    return len(real_drafts()["root_token"])


def real_batch(first: int, batch: int, budget: int) -> Arrays:
    """`tree_build`'s inputs from the real tables, starting at `first` and wrapping around."""
    tables = (first + np.arange(batch)) % _table_count()
    real = real_draft(slice(None), budget, budget)
    return {name: value[tables] if value.ndim else value for name, value in real.items()}


def _drafts(batch: int, budget: int) -> list[Arrays]:
    """One batch that starts with each real table, so that every table weighs the same."""
    return [real_batch(first, batch, budget) for first in range(_table_count())]


def _builds(batch: int, budget: int) -> list[Arguments]:
    return [upload(draft) for draft in _drafts(batch, budget)]


def _uniform(batch: int, budget: int) -> list[Arguments]:
    """The worst case: with rows of zeros all candidates tie, so nodes are popped one by one."""
    draft = real_batch(0, batch, budget)
    draft["top_log_probs"][:] = 0
    return [upload(draft)]


def _lattices(batch: int, budget: int) -> list[Arguments]:
    """The selector's lattices have K = 16. As with the tables, each starts one batch."""
    firsts = range(len(selector_lattices()["root_token"]))
    return [upload(selector_lattice(first + np.arange(batch), budget)) for first in firsts]


def _logits(batch: int, budget: int, **k: int) -> list[Arguments]:
    """Each real table's 256 log-probs, over a tail of normal logits that holds little mass."""
    real = real_batch(0, min(batch, _table_count()), 256)
    tail = np.random.default_rng(0).standard_normal(VOCABULARY, np.float32) - 24
    rows = np.tile(tail.astype(bfloat16), (*real["top_token_ids"].shape[:2], 1))
    np.put_along_axis(rows, real["top_token_ids"], real["top_log_probs"].astype(bfloat16), axis=2)
    logits = rows.take(np.arange(batch), axis=0, mode="wrap")
    others = {"root_token": np.ones(batch, np.int32), "budget": np.array(budget, np.int32)}
    others |= {name: np.array(value, np.int32) for name, value in k.items()}
    return cold_copies({"logits": logits, **others})


def _last_request(arrays: Arrays) -> Arrays:
    return {name: value[-1:] if value.ndim else value for name, value in arrays.items()}


def _walks(batch: int, budget: int, from_tables: bool) -> list[Arguments]:
    """Each walk goes to its tree's deepest node, which is the slowest."""
    steps = []
    for draft in _drafts(batch, budget):
        trees = build(draft)
        steps.append(steered(Rng(0), draft, trees, trees.depths.argmax(axis=1).tolist()))
    return [upload(each.step_inputs() if from_tables else each.accept_inputs()) for each in steps]


def _workloads(
    op: str, make: Callable[[int, int], list[Arguments]], budgets: tuple[int, ...], **more: str
) -> list[Workload]:
    return [
        Workload(op, {"batch": batch, "budget": budget, **more}, partial(make, batch, budget))
        for batch in BATCHES
        for budget in budgets
    ]


WORKLOADS = [
    *_workloads("tree_build", _builds, BUDGETS),
    *_workloads("tree_build", _uniform, BUDGETS, rows="uniform"),
    *_workloads("tree_build_lattice", _lattices, BUDGETS),
    *(replace(each, sample=_last_request) for each in _workloads("draft_tree", _logits, (64,))),
    *(
        Workload("draft_tree", {"batch": 1, "budget": n, "k": 32}, partial(_logits, 1, n, k=32))
        for n in (32, 63)
    ),
    *_workloads("tree_accept", partial(_walks, from_tables=False), (64,)),
    *_workloads("greedy_step", partial(_walks, from_tables=True), (64,)),
]
