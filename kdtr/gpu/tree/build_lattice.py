"""Launcher of `build_lattice.cu`."""

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.gpu.tree.build import build_launch
from kdtr.results import Tree
from kdtr.spec.docs import documented
from kdtr.spec.limits import MAX_GPU_BUDGET
from kdtr.spec.tree import TREE_BUILD_LATTICE

THREADS = 512
STAGED_ENTRIES = 15 * 32 * 32  # fits any GPU's shared memory; a larger lattice is not staged
BYTES_PER_NODE = 36


def _kernel(budget: int) -> Kernel:
    shared = 4 * STAGED_ENTRIES + BYTES_PER_NODE * (budget + 8)
    defines = {
        "MAX_NODES": budget + 1,
        "THREADS": THREADS,
        "STAGED_ENTRIES": STAGED_ENTRIES,
        "SHARED_BYTES": shared,
    }
    return Kernel("tree/build_lattice", tuple(defines.items()), shared, pdl=True)


KERNELS = {budget: _kernel(budget) for budget in (127, MAX_GPU_BUDGET)}


def lattice_launches(plan: Plan) -> list[Launch]:
    kernel = next(kernel for most, kernel in KERNELS.items() if plan["budget"] <= most)
    return [build_launch(plan, kernel, THREADS)]


@documented(TREE_BUILD_LATTICE)
def tree_build_lattice(
    edge_log_probs: CudaArray,
    top_token_ids: CudaArray,
    root_token: CudaArray,
    budget: int,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> Tree[CupyArray]:
    """`kdtr.reference.tree_build_lattice` in one launch, equal to it in every bit.

    Of the entries that the reference refuses, NaN counts as -inf and a positive one as 0.
    `max_nodes` is read on the device, and clamped.
    """
    return run_op(TREE_BUILD_LATTICE, locals(), lattice_launches, Tree)
