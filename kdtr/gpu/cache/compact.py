"""Launcher of `compact.cu`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import ArrayView, CudaArray, require_rows
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, c_struct, filled
from kdtr.gpu.runtime.page_table import PAGE_TABLE, page_table
from kdtr.gpu.runtime.plan import VECTOR_BYTES, Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import Compacted
from kdtr.spec.cache import KV_COMPACT
from kdtr.spec.docs import documented
from kdtr.spec.limits import MAX_GPU_BUDGET
from kdtr.spec.values import integer

# These keep a launch's arguments within 4 KB. More tensors or layouts take a further launch.
ROW_AXES = 3
MAX_LAYOUTS = 8
MAX_TENSORS = 352
THREADS = 256
BLOCK_COLUMNS = 64
MAX_PARTS = 1024

PAGING = c_struct("Paging", {"table": PAGE_TABLE, "pages page_size max_pages": np.int32})
LAYOUT = c_struct(
    "Layout",
    {
        "paging": PAGING,
        "page_stride slot_stride": np.int64,
        "strides": (np.int64, ROW_AXES),
        "sizes": (np.int32, ROW_AXES),
        "run": np.int32,
    },
)
TENSORS = c_struct(
    "Tensors",
    {
        "layouts": (LAYOUT, MAX_LAYOUTS),
        "data": (np.uint64, MAX_TENSORS),
        "layout_of": (np.uint8, MAX_TENSORS),
    },
)
_DEFINES = (
    ("ROW_AXES", ROW_AXES),
    ("MAX_LAYOUTS", MAX_LAYOUTS),
    ("MAX_TENSORS", MAX_TENSORS),
    ("MAX_NODES", MAX_GPU_BUDGET + 1),
)
KERNELS = {
    unit: Kernel("cache/compact", (("UNIT", unit), *_DEFINES), pdl=True)
    for unit in (1, 2, 4, 8, 16)
}


class _Layout(NamedTuple):
    """In bytes. A row is `run` contiguous ones, repeated along further axes."""

    paging: bytes  # a `PAGING`, in a form that can be hashed
    strides: tuple[int, ...]  # of a page, a slot and those axes
    sizes: tuple[int, ...]
    run: int


_Tensor = tuple[int, _Layout]  # with its address


def _layout(name: str, array: ArrayView, paging: bytes) -> _Layout:
    axes = list(zip(array.shape, array.strides, strict=True))
    page_axis = int(name == "cache")
    if len(axes) > page_axis + 2:
        require_rows(name, array, strided=True)
    merged = [(array.itemsize, 1)]
    for size, stride in reversed(axes[:page_axis] + axes[page_axis + 2 :]):
        if stride == math.prod(merged[-1]):
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size != 1:
            merged.append((size, stride))
    if len(merged) > ROW_AXES + 1:
        raise InputError(f"{name} has gaps along more than {ROW_AXES} axes besides page and slot")
    sizes, strides = zip(*merged, *[(1, 0)] * (ROW_AXES + 1 - len(merged)), strict=True)
    integer(f"the bytes of one position of {name}", math.prod(sizes), 0)
    return _Layout(paging, (*array.strides[page_axis:][:2], *strides[1:]), sizes[1:], sizes[0])


def _batches(tensors: list[_Tensor]) -> Iterator[list[_Tensor]]:
    layouts: set[_Layout] = set()
    batch: list[_Tensor] = []
    for tensor in tensors:
        if len(batch) == MAX_TENSORS or len(layouts | {tensor[1]}) > MAX_LAYOUTS:
            yield batch
            layouts, batch = set(), []
        layouts.add(tensor[1])
        batch.append(tensor)
    if batch:
        yield batch


def _launch(plan: Plan, tensors: list[_Tensor], advanced: bool) -> Launch:
    addresses, layout_of = zip(*tensors, strict=True)
    layouts = list(dict.fromkeys(layout_of))
    every_step = (step for layout in layouts for step in (*layout.strides, layout.run))
    unit = math.gcd(VECTOR_BYTES, *addresses, *every_step)
    packed = np.zeros(1, TENSORS)
    for i, (paging, strides, sizes, run) in enumerate(layouts):
        page, slot, *others = (stride // unit for stride in strides)
        steps = {"page_stride": page, "slot_stride": slot, "strides": others, "run": run // unit}
        packed["layouts"][:, i] = filled(
            LAYOUT, paging=np.frombuffer(paging, PAGING), sizes=sizes, **steps
        )
    packed["data"][0, : len(tensors)] = addresses
    packed["layout_of"][0, : len(tensors)] = [layouts.index(layout) for layout in layout_of]
    columns = max(math.prod(layout.sizes) * layout.run // unit for layout in layouts)
    grid = (plan.sizes["B"], len(tensors), min(-(-columns // BLOCK_COLUMNS), MAX_PARTS))
    return plan.launch(
        KERNELS[unit], grid, THREADS, tensors=packed, slots=plan.size("N"), advanced=advanced
    )


def _tensors(plan: Plan) -> Iterator[_Tensor]:
    paging = plan.struct(PAGING, table=page_table(plan)).tobytes()
    for name, array in plan.arrays["cache"].items():
        layout = _layout(name, array, paging)
        if array.nbytes:
            yield array.pointer, layout


def compact_launches(plan: Plan, *groups: Plan, advanced: bool = False) -> list[Launch]:
    """`groups` are calls with the same paths, and with caches and tables of their own.

    `advanced` says that `prefix_len` already includes the committed tokens.
    """
    by_type: dict[str, list[Plan]] = {}  # a kernel is compiled for one type of page table
    for each in plan, *groups:
        by_type.setdefault(each["page_table"].dtype, []).append(each)
    launches = []
    for plans in by_type.values():
        # Layers that share a cache list it twice, and it must move only once.
        distinct = list(dict.fromkeys(tensor for each in plans for tensor in _tensors(each)))
        launches += [_launch(plans[0], some, advanced) for some in _batches(distinct)]
    return launches


@documented(KV_COMPACT)
def kv_compact(
    cache: CudaArray | Sequence[CudaArray],
    page_table: CudaArray,
    prefix_len: CudaArray,
    accepted_path: CudaArray,
    commit_len: CudaArray,
    *,
    request_rows: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> Compacted[Any]:
    """`kdtr.reference.kv_compact`, in place and in one launch. `out` can only name `cache` itself.

    A row whose position or page is out of range is left alone.
    """
    return run_op(KV_COMPACT, locals(), compact_launches, Compacted)
