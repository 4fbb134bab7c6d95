"""FlashInfer's top-k, with the log-sum-exp that it lacks from compiled torch."""

from functools import partial

import flashinfer
from torch import Tensor

from benchmarks.peers.torch_step import log_probs, logits_peer
from kdtr.bench.timing import Timer
from kdtr.bench.workload import Benchmark


def _topk(logits: Tensor, k: int, deterministic: bool) -> Tensor:
    best, _ = flashinfer.top_k(logits.flatten(0, 1), k, sorted=True, deterministic=deterministic)
    return log_probs(logits, best.unflatten(0, logits.shape[:2]))


def _quicker_mode(benchmark: Benchmark) -> Timer:
    """The deterministic mode sorts inside its kernel, and the other leaves that to torch."""
    modes = (partial(_topk, deterministic=mode) for mode in (False, True))
    return min(
        (logits_peer(m, "top_log_probs")(benchmark) for m in modes), key=lambda timer: timer()
    )


PEERS = {"draft_topk": {"FlashInfer top_k, compiled lse": _quicker_mode}}
