"""Launcher of `accept.cu`."""

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import Acceptance
from kdtr.spec.docs import documented
from kdtr.spec.limits import MAX_GPU_BUDGET
from kdtr.spec.tree import TREE_ACCEPT

KERNEL = Kernel("tree/accept", (("MAX_NODES", MAX_GPU_BUDGET + 1),), pdl=True)
MAX_THREADS = 1024


def accept_launches(plan: Plan, picks: int | None = None, advance: bool = False) -> list[Launch]:
    """`picks` is the address of predictions that are not the plan's `target_predict`.

    With `advance`, the kernel also updates the plan's `prefix_len` and `root_token`.
    """
    given = {"target_predict": picks or plan.address("target_predict")}
    given |= {"slots": plan.size("N"), "num_stop_tokens": plan.sizes.get("S", 0)}
    if not advance:
        given |= {"prefix_len": 0, "root_token": 0}
    return [plan.launch(KERNEL, (plan.sizes["B"],), min(plan.sizes["N"], MAX_THREADS), **given)]


@documented(TREE_ACCEPT)
def tree_accept(
    tokens: CudaArray,
    next_token: CudaArray,
    next_sibling: CudaArray,
    num_nodes: CudaArray,
    target_predict: CudaArray,
    *,
    stop_tokens: CudaArray | None = None,
    max_commit: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> Acceptance[CupyArray]:
    """`kdtr.reference.tree_accept` in one launch.

    Where the reference refuses, the kernel stays in bounds: an out-of-range link counts as -1, a
    cyclic walk ends after `num_nodes` nodes, and counts are clamped to their ranges.
    """
    return run_op(TREE_ACCEPT, locals(), accept_launches, Acceptance)
