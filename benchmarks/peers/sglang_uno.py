"""SGLang's UNO tree builder: a log-sum-exp and a best-first search, in Triton.

It is handed its top k ready-made, so it does less than `draft_tree`. Nor does it make a mask.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from sglang.kernels.ops.speculative import uno_tree

from benchmarks.peers.attention import NotApplicableError
from benchmarks.torch_timing import tensors, torch_timer
from kdtr.bench.timing import Timer
from kdtr.bench.workload import Benchmark


def _build(arguments: dict[str, Any], top: Any, workspace: dict[str, Any]) -> None:
    with patch.object(uno_tree, "_flashinfer_top_k", lambda *_, **__: top):
        uno_tree.build_uno_tree_proposal(
            arguments["root_token"],
            arguments["logits"],
            max_nodes=arguments["budget"] + 1,
            candidate_top_k=arguments["k"],
            temperature=1.0,
            workspace=workspace,
        )


def _measure(benchmark: Benchmark) -> Timer:
    if "k" not in benchmark.workload.shape:  # it takes at most 2,048 for nodes times k
        raise NotApplicableError
    workspace: dict[str, Any] = {}
    calls = [
        partial(_build, each, each["logits"].flatten(0, 1).topk(each["k"]), workspace)
        for each in map(tensors, benchmark.argument_sets)
    ]
    calls[0]()
    scores = workspace["search_log_masses"][-1:].cpu()
    np.testing.assert_allclose(scores, benchmark.golden.outputs["scores"], atol=1e-3)
    return torch_timer(calls)


PEERS = {"draft_tree": {"SGLang UNO, given its top-k": _measure}}
