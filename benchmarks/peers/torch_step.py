"""Top-k, pick and compaction in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.peers.attention import NotApplicableError
from benchmarks.torch_timing import tensors, torch_timer
from kdtr import gpu
from kdtr.bench.timing import Timer
from kdtr.bench.workload import Benchmark


def _topk(logits: Tensor, k: int) -> Tensor:
    """The log-probs alone are checked, since torch promises no order among ties."""
    wide = logits.float()
    return wide.topk(k).values - wide.logsumexp(-1, keepdim=True)


@torch.compile(dynamic=False)
def log_probs(logits: Tensor, best: Tensor) -> Tensor:
    return best.float() - logits.float().logsumexp(-1, keepdim=True)


def _narrow_topk(logits: Tensor, k: int) -> Tensor:
    return log_probs(logits, logits.topk(k).values)


def logits_peer(function: Callable[..., Tensor], output: str) -> Callable[[Benchmark], Timer]:
    def measure(benchmark: Benchmark) -> Timer:
        argument_sets = [tensors(each) for each in benchmark.argument_sets]
        got = benchmark.workload.sample({output: function(**argument_sets[0]).cpu().numpy()})[
            output
        ]
        np.testing.assert_allclose(got, benchmark.golden.outputs[output], rtol=0, atol=1e-4)
        return torch_timer([partial(function, **each) for each in argument_sets])

    return measure


def argmax(benchmark: Benchmark) -> Timer:
    if "filters" in benchmark.workload.shape:
        raise NotApplicableError
    return logits_peer(lambda logits: logits.argmax(-1), "target_predict")(benchmark)


def indexed_copies(benchmark: Benchmark) -> Timer:
    """A gather and a scatter for each tensor, with the slots worked out beforehand."""

    def prepared(arguments: dict[str, Any]) -> Callable[[], None]:
        page_size = arguments["cache"][0].shape[1]
        path = arguments["accepted_path"][0, : int(arguments["commit_len"][0])].long()
        source, target = (
            arguments["page_table"][0, position // page_size] * page_size + position % page_size
            for position in arguments["prefix_len"] + torch.stack([path, path.argsort()])
        )
        rows = [each.flatten(0, 1) for each in arguments["cache"]]

        def call() -> None:
            for each in rows:
                each.index_copy_(0, target, each.index_select(0, source))

        return call

    argument_sets = [tensors(each) for each in benchmark.argument_sets]
    ours = argument_sets[0] | {"cache": [each.clone() for each in argument_sets[0]["cache"]]}
    # Refill the caches: an earlier run has made each source row equal to its target.
    for each in (*ours["cache"], *argument_sets[0]["cache"]):
        each.copy_(torch.randn(each.shape, generator=torch.Generator().manual_seed(0)))
    calls = [prepared(each) for each in argument_sets]
    calls[0]()
    if not all(map(torch.equal, gpu.kv_compact(**ours).cache, argument_sets[0]["cache"])):
        raise AssertionError("torch's compaction differs from kdtr's")
    return torch_timer(calls)


PEERS = {
    "draft_topk": {
        "torch topk + logsumexp": logits_peer(_topk, "top_log_probs"),
        "bfloat16 topk, compiled lse": logits_peer(_narrow_topk, "top_log_probs"),
    },
    "target_pick": {"torch argmax": argmax},
    "kv_compact": {"torch indexed copies": indexed_copies},
}
