"""Launcher of `tree_sample`: picks from `walk.cu` or from `target_pick`'s kernels, and a walk."""

from kdtr.gpu.logits import pick
from kdtr.gpu.logits.rows import Rows
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.device import device_properties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.gpu.tree.accept import accept_launches
from kdtr.results import Acceptance
from kdtr.spec.docs import documented
from kdtr.spec.limits import MAX_GPU_BUDGET
from kdtr.spec.sample import TREE_SAMPLE

RESET = Kernel("sample/reset", pdl=True)
RESET_THREADS = 256
# Below either of these, one parallel pass over every row is quicker than following the paths.
MIN_ROWS_PER_SM = 3
MIN_ROW_SPANS = 16
CTAS_PER_SM = 2  # those that start late help the requests with long paths
MAX_CTAS_PER_REQUEST = 16


def kernel(dtype: str, masked: bool, top_k: bool) -> Kernel:
    *_, filtered = pick.kernels(dtype, masked, top_k)
    return Kernel("sample/walk", (*filtered.defines, ("MAX_NODES", MAX_GPU_BUDGET + 1)), pdl=True)


def _pick_along_paths(plan: Plan, rows: Rows, sms: int, picks: int) -> list[Launch]:
    batch = plan.sizes["B"]
    ctas = min(-(-CTAS_PER_SM * sms // batch), MAX_CTAS_PER_REQUEST)
    given = {"logits": rows.struct, "sampling": pick.sampling(plan), "picks": picks}
    walk = kernel(*pick.variant(plan, rows))
    return [
        plan.launch(
            RESET, (-(-rows.count // RESET_THREADS),), RESET_THREADS, count=rows.count, picks=picks
        ),
        plan.launch(walk, (batch, ctas), pick.row_threads(rows), **given),
    ]


def sample_launches(plan: Plan) -> list[Launch]:
    rows = Rows(plan["logits"])
    scratch_bytes = pick.scratch_bytes(plan, rows)
    scratch = plan.workspace(scratch_bytes + 4 * rows.count)
    picks, sms = scratch + scratch_bytes, device_properties(plan.device).sm_count
    if rows.count >= MIN_ROWS_PER_SM * sms and rows.row_spans >= MIN_ROW_SPANS:
        launches = _pick_along_paths(plan, rows, sms, picks)
    else:
        launches = pick.pick_every_row(plan, rows, scratch, picks)
    return [*launches, *accept_launches(plan, picks)]


@documented(TREE_SAMPLE)
def tree_sample(
    tokens: CudaArray,
    next_token: CudaArray,
    next_sibling: CudaArray,
    num_nodes: CudaArray,
    logits: CudaArray,
    temperature: CudaArray,
    seed: CudaArray,
    *,
    draft_probs: CudaArray | None = None,
    allowed: CudaArray | None = None,
    top_k: CudaArray | None = None,
    top_p: CudaArray | None = None,
    min_p: CudaArray | None = None,
    joint_filters: bool = False,
    stop_tokens: CudaArray | None = None,
    max_commit: CudaArray | None = None,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
) -> Acceptance[CupyArray]:
    """`kdtr.reference.tree_sample`. At a large batch it reads few rows off the accepted paths.

    A request's answer depends on its own inputs and seed alone. Inputs that the reference refuses
    get an answer in range, as from `target_pick` and `tree_accept`.
    """
    return run_op(TREE_SAMPLE, locals(), sample_launches, Acceptance)
