"""Tree-verify attention over a paged cache: the public calls, and the choice of a kernel."""

import os
from typing import Any

from kdtr.arguments import integer
from kdtr.gpu.attention import hopper
from kdtr.gpu.attention import portable as portable_path
from kdtr.gpu.attention.problem import Heads, Problem, gqa_problem, mla_problem
from kdtr.gpu.attention.teams import Tiling, add_tiled, merge_kernel, workspace_size
from kdtr.gpu.runtime.arrays import REAL_TYPES, require_alignment
from kdtr.gpu.runtime.device import Card, card, load_cupy
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import VECTOR_BYTES, Plan
from kdtr.results import Attention

TENSOR_CORE_HEADS = [
    Heads(dtype, *sizes)
    for dtype in ("bfloat16", "float16")
    for sizes in ((576, 512, True), (64, 64, False), (128, 128, False), (256, 256, False))
]
GENERAL_CHANNELS = 256
LEAST_HOPPER_SCALE = 1e-30  # that path needs a scale that is positive, even once flushed
FORCE_PORTABLE = "KDTR_PORTABLE"


def _general_kernel(dtype: str) -> Kernel:
    return Kernel("attention/general", (("ELEMENT", dtype), ("CHANNELS", GENERAL_CHANNELS)))


def _tilings(heads: Heads, target: Card) -> list[Tiling]:
    tilings = hopper.tiling(heads, target), portable_path.tiling(heads, target)
    return [tiling for tiling in tilings if tiling]


def kernels(target: Card) -> list[Kernel]:
    """Every kernel that these ops can launch on such a card."""
    found = [_general_kernel(dtype) for dtype in REAL_TYPES]
    for heads in TENSOR_CORE_HEADS:
        for tiling in _tilings(heads, target):
            found += [tiling.kernel, merge_kernel(heads, tiling)]
    return list(dict.fromkeys(found))


def _run(plan: Plan, problem: Problem, portable: bool) -> Attention[Any]:
    heads = problem.heads
    if heads in TENSOR_CORE_HEADS:
        for name, array in problem.row_arrays.items():
            require_alignment(name, array, VECTOR_BYTES)
        portable = portable or os.environ.get(FORCE_PORTABLE) == "1"
        portable = portable or problem.packed["scale"][0] < LEAST_HOPPER_SCALE
        target = card(plan.device)
        if not portable and (tiling := hopper.tiling(heads, target)):
            hopper.add_hopper(plan, problem, tiling)
        else:
            add_tiled(plan, problem, portable_path.tiling(heads, target))
    else:
        rows = problem.batch * problem.kv_heads * problem.rows
        grid = (rows, -(-heads.value_size // GENERAL_CHANNELS))
        plan.launches.append(Launch(_general_kernel(heads.dtype), grid, 32, (problem.packed,)))
    return plan.run(Attention)


def attention_workspace_size(v_dim: int, device: int | None = None) -> int:
    """The bytes of `workspace=` that serve any attention call whose output heads have this size.

    It depends on the card (by default CuPy's current one), not on batch, heads, tree or prefix.
    """
    v_dim = integer("v_dim", v_dim, 1)
    cuda = load_cupy().cuda
    if device is not None:
        device = integer("device", device, 0, cuda.runtime.getDeviceCount() - 1)
    target = card(cuda.Device(device).id)
    served = [heads for heads in TENSOR_CORE_HEADS if heads.value_size == v_dim]
    sizes = (workspace_size(each, tiling) for each in served for tiling in _tilings(each, target))
    return max(sizes, default=0)


def verify_attn_mla(
    q: Any,
    kv_cache: Any,
    page_table: Any,
    prefix_len: Any,
    visibility: Any,
    num_nodes: Any,
    scale: float,
    v_dim: int,
    *,
    out: object = None,
    stream: object = None,
    workspace: Any = None,
    portable: bool = False,
) -> Attention[Any]:
    """`kdtr.reference.verify_attn_mla`, on tensor cores for 16-bit types with C 576, v_dim 512."""
    arrays = {
        "q": q,
        "kv_cache": kv_cache,
        "page_table": page_table,
        "prefix_len": prefix_len,
        "visibility": visibility,
        "num_nodes": num_nodes,
        "workspace": workspace,
    }
    plan = Plan(arrays, out, stream)
    return _run(plan, mla_problem(plan, scale, v_dim), portable)


def verify_attn_gqa(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    prefix_len: Any,
    visibility: Any,
    num_nodes: Any,
    scale: float,
    *,
    window: int | None = None,
    out: object = None,
    stream: object = None,
    workspace: Any = None,
    portable: bool = False,
) -> Attention[Any]:
    """`kdtr.reference.verify_attn_gqa`, on tensor cores for 16-bit types with C 64, 128 or 256."""
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "prefix_len": prefix_len,
        "visibility": visibility,
        "num_nodes": num_nodes,
        "workspace": workspace,
    }
    plan = Plan(arrays, out, stream)
    return _run(plan, gqa_problem(plan, scale, window), portable)
