"""The build and accept kernels back to back."""

from typing import Any

from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.tree.accept import add_tree_accept
from kdtr.gpu.tree.build import add_tree_build
from kdtr.results import Step


def greedy_step(
    top_log_probs: Any,
    top_token_ids: Any,
    root_token: Any,
    budget: int,
    target_predict: Any,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    stop_tokens: Any = None,
    max_commit: Any = None,
    out: object = None,
    stream: object = None,
) -> Step[Any]:
    """`kdtr.reference.greedy_step` in two launches; the tree never leaves the device."""
    arrays = {
        "top_log_probs": top_log_probs,
        "top_token_ids": top_token_ids,
        "root_token": root_token,
        "target_predict": target_predict,
        "stop_tokens": stop_tokens,
        "max_commit": max_commit,
    }
    plan = Plan(arrays, out, stream)
    add_tree_build(plan, budget, min_score, pad_token)
    add_tree_accept(plan)
    return plan.run(Step)
