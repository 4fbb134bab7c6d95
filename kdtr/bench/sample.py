"""Workloads of `tree_sample`: the real trees, and a target that all but surely follows one path."""

from functools import partial

import numpy as np

from kdtr.bench.data import cold_copies, normal
from kdtr.bench.logits import BATCHES, FILTERS, NODES, VOCABULARY, request_settings
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import Arguments, Workload
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs.steps import build, steered

LEAD = 24  # the predicted token's logit, which leaves the others 1e-5 of the mass


def steered_trees(batch: int) -> Arrays:
    """`tree_accept`'s inputs. Each walk goes to its tree's deepest node, which is the slowest."""
    draft = real_batch(0, batch, NODES - 1)
    trees = build(draft)
    return steered(Rng(0), draft, trees, trees.depths.argmax(axis=1).tolist()).accept_inputs()


def _argument_sets(batch: int, filters: str) -> list[Arguments]:
    inputs = steered_trees(batch)
    logits = normal((batch, NODES, VOCABULARY), 0)
    np.put_along_axis(logits, inputs.pop("target_predict")[..., None] % VOCABULARY, LEAD, axis=2)
    inputs |= {"logits": logits, "seed": np.arange(batch, dtype=np.int32)}
    return cold_copies(inputs | request_settings(batch, filters))


WORKLOADS = [
    Workload(
        "tree_sample",
        {"batch": batch, "nodes": NODES, "vocabulary": VOCABULARY, "filters": filters},
        partial(_argument_sets, batch, filters),
        sample=lambda arrays: {name: value[-1:] for name, value in arrays.items()},
    )
    for filters in list(FILTERS)[:2]
    for batch in BATCHES
]
