"""One object that runs everything around the target model's pass."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from kdtr.arguments import MAX_GPU_BUDGET, integer
from kdtr.errors import InputError
from kdtr.gpu.cache.compact import add_kv_compact, cache_arrays
from kdtr.gpu.logits import pick, topk
from kdtr.gpu.logits.rows import Rows, logits_workspace_size
from kdtr.gpu.runtime.arrays import DeviceArray, device_of, view
from kdtr.gpu.runtime.device import is_torch, load_cupy, resolve_stream
from kdtr.gpu.runtime.kernel import BoundLaunches, Kernel, Launch
from kdtr.gpu.runtime.plan import Plan, Result, pointer
from kdtr.gpu.tree.accept import add_tree_accept
from kdtr.gpu.tree.build import add_tree_build
from kdtr.results import Commit, Draft

POSITIONS = Kernel("step/positions")
ADVANCE = Kernel("step/advance")
THREADS = 128


class _Half:
    """Launches that are planned once. The first two read logits, which may change or move."""

    def __init__(
        self, name: str, plan: Plan, rows: Rows, kernels: Callable[[str], tuple[Kernel, ...]]
    ) -> None:
        self._name, self._plan, self._rows, self._kernels = name, plan, rows, kernels
        self._launches, plan.launches = plan.launches, []
        self._logits: DeviceArray | None = None
        self._bound: BoundLaunches | None = None

    def bind(self, logits: Any, stream: Any) -> None:
        if (device := device_of(self._name, logits)) != self._plan.device:
            raise InputError(f"{self._name} is on device {device}, not {self._plan.device}")
        array = view(self._name, logits, stream)
        last = self._logits
        if last is not None and last.layout == array.layout and not array.pointer % array.itemsize:
            self._rows.move_to(array.pointer)
        else:
            self._rows.point_at(self._name, array)
        if last is None or last.dtype != array.dtype:
            for i, kernel in enumerate(self._kernels(array.dtype)):
                self._launches[i] = self._launches[i]._replace(kernel=kernel)
            self._bound = BoundLaunches(self._launches, self._plan.device)
        self._logits = array

    def run(self, logits: Any, stream: object) -> None:
        plan = self._plan
        stream = resolve_stream(stream, plan.device, plan.uses_torch or is_torch(logits, "Tensor"))
        if logits is not None:
            self.bind(logits, stream)
        if self._bound is None:
            raise InputError(f"there are no {self._name} yet: pass them, or bind them")
        self._bound.run(stream)


class DecodeStep:
    """A decode step for a fixed batch: `draft`, then the target model's pass, then `commit`.

    The arrays given here stay the caller's, and are read anew by every step. `commit` updates
    `cache`, `prefix_len` and `root_token` in place. A request whose `max_commit` is 0 is padding.
    Neither half synchronises or allocates, and each returns the same buffers every time: torch
    tensors if any argument here is one, and otherwise CuPy arrays.
    """

    def __init__(
        self,
        cache: Any,
        page_table: Any,
        prefix_len: Any,
        root_token: Any,
        *,
        depth: int,
        budget: int,
        vocabulary: int,
        min_score: float | None = None,
        pad_token: int = 0,
        stop_tokens: Any = None,
        max_commit: Any = None,
        temperature: Any = None,
        uniform: Any = None,
    ) -> None:
        caches = cache_arrays(cache)
        arrays = {
            **caches,
            "page_table": page_table,
            "prefix_len": prefix_len,
            "root_token": root_token,
            "stop_tokens": stop_tokens,
            "max_commit": max_commit,
            "temperature": temperature,
            "uniform": uniform,
            "workspace": None,
        }
        self._plan = plan = Plan(arrays, None, None)
        (batch,) = plan.input("prefix_len", "int32", "B").shape
        budget = integer("budget on the GPU", budget, 0, MAX_GPU_BUDGET)
        draft_rows = Rows(batch, integer("depth", depth, 0), vocabulary)
        target_rows = Rows(batch, budget + 1, vocabulary)
        plan.own_workspace(logits_workspace_size(batch * max(depth, budget + 1), vocabulary))

        topk.add_draft_topk(plan, draft_rows, min(budget, vocabulary))
        add_tree_build(plan, budget, min_score, pad_token)
        _add_positions(plan)
        self._draft = _Half("draft_logits", plan, draft_rows, topk.kernels)

        pick.add_target_pick(plan, target_rows)
        add_tree_accept(plan)
        add_kv_compact(plan, list(caches))
        _add_advance(plan)
        self._commit = _Half("target_logits", plan, target_rows, pick.kernels)

        self._drafted, self._committed = _result(plan, Draft), _result(plan, Commit)

    def bind(self, *, draft_logits: Any = None, target_logits: Any = None) -> None:
        """Name the arrays that `draft()` and `commit()` read when they are given none."""
        for half, logits in ((self._draft, draft_logits), (self._commit, target_logits)):
            if logits is not None:
                half.bind(logits, self._plan.stream)

    def draft(self, draft_logits: Any = None, *, stream: object = None) -> Draft[Any]:
        """From [B, depth, V] logits to the tokens, positions and mask of the target's pass."""
        self._draft.run(draft_logits, stream)
        return self._drafted

    def commit(self, target_logits: Any = None, *, stream: object = None) -> Commit[Any]:
        """From [B, budget + 1, V] logits to the committed tokens, ready for the next step."""
        self._commit.run(target_logits, stream)
        return self._committed


def _add_positions(plan: Plan) -> None:
    arguments = (
        pointer(plan.view("prefix_len")),
        pointer(plan.view("depths")),
        pointer(plan.optional("max_commit", "int32", "B")),
        np.int32(plan.sizes["N"]),
        pointer(plan.output("positions", "int32", "B N")),
        pointer(plan.view("num_nodes")),
    )
    plan.launches.append(Launch(POSITIONS, (plan.sizes["B"],), THREADS, arguments))


def _add_advance(plan: Plan) -> None:
    arguments = (
        *(pointer(plan.view(name)) for name in ("proposed", "commit_len")),
        *(np.int32(plan.sizes[axis]) for axis in ("B", "N")),
        *(pointer(plan.view(name)) for name in ("prefix_len", "root_token")),
    )
    plan.launches.append(Launch(ADVANCE, (-(-plan.sizes["B"] // THREADS),), THREADS, arguments))


def _result(plan: Plan, result_type: type[Result]) -> Result:
    result: Any = plan.result(result_type)
    if plan.uses_torch:
        tensors = {
            name: sys.modules["torch"].from_dlpack(
                array.view("int32") if array.dtype == "uint32" else array
            )
            for name, array in vars(result).items()
            if isinstance(array, load_cupy().ndarray)
        }
        result = dataclasses.replace(result, **tensors)
    return result  # type: ignore[no-any-return]
