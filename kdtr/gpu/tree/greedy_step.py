"""The build and accept kernels back to back."""

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.repeat import run_op
from kdtr.gpu.tree.accept import accept_launches
from kdtr.gpu.tree.build import build_launches
from kdtr.results import Step
from kdtr.spec.docs import documented
from kdtr.spec.tree import GREEDY_STEP


@documented(GREEDY_STEP)
def greedy_step(
    top_log_probs: CudaArray,
    top_token_ids: CudaArray,
    root_token: CudaArray,
    budget: int,
    target_predict: CudaArray,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    stop_tokens: CudaArray | None = None,
    max_commit: CudaArray | None = None,
    max_nodes: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> Step[CupyArray]:
    """`kdtr.reference.greedy_step` in two launches; the tree never leaves the device."""
    return run_op(
        GREEDY_STEP, locals(), lambda plan: build_launches(plan) + accept_launches(plan), Step
    )
