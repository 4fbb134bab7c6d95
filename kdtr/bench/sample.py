"""Workloads of `tree_sample`: the real trees, and a target that all but surely follows one path."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from kdtr.bench.data import cold_copies, normal
from kdtr.bench.logits import BATCHES, FILTERS, NODES, VOCABULARY, sampling, settings
from kdtr.bench.tree import deepest_walks, real_batch
from kdtr.bench.workload import Arguments, Workload

LEAD = 24  # the predicted token's logit, which leaves the others 1e-5 of the mass


def _argument_sets(batch: int, filters: str) -> Iterable[Arguments]:
    inputs = deepest_walks(real_batch(0, batch, NODES - 1)).accept_inputs()
    logits = normal((batch, NODES, VOCABULARY), 0)
    np.put_along_axis(logits, inputs.pop("target_predict")[..., None] % VOCABULARY, LEAD, axis=2)
    inputs |= {"logits": logits, "seed": np.arange(batch, dtype=np.int32)}
    options = settings(sampling(batch, filters))
    del options["uniform"]
    return cold_copies(inputs | options)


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
