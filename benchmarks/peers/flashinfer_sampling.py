"""FlashInfer's samplers, from the same bfloat16 logits.

They get the settings as scalars and no temperature, which is their quickest form. They draw their
own random numbers, so the check is that each token is one that the filters keep.
"""

from functools import partial

import torch
from flashinfer import sampling
from torch import Tensor

from benchmarks.peers.attention import NotApplicableError
from benchmarks.torch_timing import tensors, torch_timer, trial_microseconds
from kdtr.bench.timing import Timer
from kdtr.bench.workload import Benchmark
from kdtr.fixtures.logits.judge.tolerance import cutoff_range
from kdtr.reference.filters import masked, request_filters


def _sample(logits: Tensor, top_k: int, top_p: float, deterministic: bool) -> Tensor:
    rows, options = logits.flatten(0, 1), {"deterministic": deterministic, "seed": 0, "offset": 0}
    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(rows, top_k, top_p, **options)
    probs = rows.softmax(-1, dtype=torch.float32)
    return sampling.top_p_sampling_from_probs(probs, top_p, **options)


def _quicker_mode(benchmark: Benchmark) -> Timer:
    inputs = benchmark.golden.inputs
    if "top_p" not in inputs:
        raise NotApplicableError
    filters, rows = request_filters(inputs, 0), masked(inputs["logits"][0], None)
    settings = int(filters["top_k"]), float(filters["top_p"])
    all_logits = [tensors(each)["logits"] for each in benchmark.argument_sets]
    modes = [[partial(_sample, x, *settings, mode) for x in all_logits] for mode in (False, True)]
    for calls in modes:
        for row, token in zip(rows, calls[0]()[-len(rows) :].tolist(), strict=True):
            if row[token] < cutoff_range(row, 1, filters)[0]:
                raise AssertionError(f"FlashInfer drew token {token}, which the filters cut")
    return torch_timer(min(modes, key=trial_microseconds))


PEERS = {"target_pick": {"FlashInfer sampler": _quicker_mode}}
