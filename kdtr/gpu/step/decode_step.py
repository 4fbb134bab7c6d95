"""One object that runs everything around the target model's pass."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kdtr.errors import InputError
from kdtr.gpu.cache.compact import compact_launches
from kdtr.gpu.logits.pick import pick_launches
from kdtr.gpu.logits.rows import Rows, logits_workspace_size
from kdtr.gpu.logits.topk import topk_launches
from kdtr.gpu.recurrent.conv import ConvPlan, commit_conv_launches
from kdtr.gpu.recurrent.delta import commit_delta_launches
from kdtr.gpu.runtime.arrays import ArrayView, CudaArray
from kdtr.gpu.runtime.device import is_torch, load_cupy, using
from kdtr.gpu.runtime.launch import BoundLaunch, Launch, bind, launch_all
from kdtr.gpu.runtime.plan import Plan, Result
from kdtr.gpu.runtime.streams import resolve_stream
from kdtr.gpu.tree.accept import accept_launches
from kdtr.gpu.tree.build import build_launches
from kdtr.gpu.tree.build_lattice import lattice_launches
from kdtr.results import Commit, Draft
from kdtr.spec.cache import KV_COMPACT
from kdtr.spec.step import (
    LATTICE_STEP,
    LOGITS,
    BaseStep,
    group_compactions,
    recurrent_commits,
    refuse_draft_logits,
    step_spec,
)

FirstStage = Callable[[Plan, Rows], Sequence[Launch]]

RECURRENT_STAGES = {
    "commit_conv": (ConvPlan, commit_conv_launches),
    "commit_delta_rule": (Plan, commit_delta_launches),
}


class _Half:
    """Stages that are planned once, apart from the first, which follows its logits' layout."""

    def __init__(self, plan: Plan, logits: str, first: FirstStage, rest: Sequence[Launch]) -> None:
        self._plan, self._field = plan, LOGITS[logits]
        self._first_stage, self._rest = first, bind(rest, plan.device)
        self._rows: Rows | None = None
        self._launches: list[BoundLaunch] = []

    def bind(self, logits: CudaArray, stream: Any) -> None:
        plan, field = self._plan, self._field
        plan.stream = stream  # for a DLPack producer to wait on
        array: ArrayView = plan.array(field, field.name, logits)
        if self._rows is None or not self._rows.move_to(array):
            plan.bind(field, logits)
            plan.check_input(field)
            rows = Rows(array)
            self._launches = [*bind(self._first_stage(plan, rows), plan.device), *self._rest]
            self._rows = rows

    def run(self, logits: CudaArray | None, stream: object) -> None:
        plan = self._plan
        stream = resolve_stream(stream, plan.device, plan.uses_torch or is_torch(logits, "Tensor"))
        if logits is not None:
            self.bind(logits, stream)
        if self._rows is None:
            raise InputError(f"there are no {self._field.name} yet: pass them, or bind them")
        launch_all(self._launches, plan.device, stream)


class _LatticeHalf:
    """The first half of a step that was given a lattice, and so takes no logits."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._launches = plan, bind(lattice_launches(plan), plan.device)

    def bind(self, logits: CudaArray, stream: Any) -> None:
        refuse_draft_logits(logits)

    def run(self, logits: CudaArray | None, stream: object) -> None:
        refuse_draft_logits(logits)
        device = self._plan.device
        launch_all(self._launches, device, resolve_stream(stream, device, self._plan.uses_torch))


class DecodeStep(BaseStep[CudaArray]):
    """A decode step for a fixed batch: `draft`, then the target model's pass, then `commit`.

    The arrays given here stay the caller's, and are read anew by every step. `commit` updates
    `cache`, `prefix_len`, `root_token` and any recurrent states in place. A request whose
    `max_commit` is 0 is padding.

    Neither half synchronises or allocates, and each returns the same buffers every time: torch
    tensors if any argument here is one, and otherwise CuPy arrays.
    """

    def _prepare(self, arguments: dict[str, Any]) -> None:
        step = step_spec(arguments)
        plan = Plan(step, arguments)
        rows = plan.sizes["B"] * max(plan.sizes["D"], plan.sizes["N"])
        plan.own_workspace(logits_workspace_size(rows, plan.sizes["V"]))
        self._stream = plan.stream
        paths = {name: plan.outputs[name] for name in ("accepted_path", "commit_len")}
        shared = paths | {"stream": plan.stream}
        groups = [Plan(KV_COMPACT, own | shared) for own in group_compactions(arguments)]
        self._further = list(groups)  # plans keep their arrays alive
        commits = accept_launches(plan, advance=True)
        commits += compact_launches(plan, *groups, advanced=True)
        for spec, own in recurrent_commits(arguments).items():
            plan_type, launches = RECURRENT_STAGES[spec.name]
            self._further.append(plan_type(spec, own | shared))
            commits += launches(self._further[-1])
        plan.uses_torch |= any(each.uses_torch for each in self._further)
        self._draft: _Half | _LatticeHalf
        if step is LATTICE_STEP:
            self._draft = _LatticeHalf(plan)
            plan.outputs |= {"top_log_probs": None, "top_token_ids": arguments["top_token_ids"]}
        else:
            self._draft = _Half(plan, "draft_logits", topk_launches, build_launches(plan))
        self._commit = _Half(plan, "target_logits", pick_launches, commits)
        with using(plan.device):
            self._drafted, self._committed = _result(plan, Draft), _result(plan, Commit)

    def bind(
        self, *, draft_logits: CudaArray | None = None, target_logits: CudaArray | None = None
    ) -> None:
        """Name the arrays that `draft()` and `commit()` read when they are given none."""
        for half, logits in ((self._draft, draft_logits), (self._commit, target_logits)):
            if logits is not None:
                half.bind(logits, self._stream)

    def draft(self, draft_logits: CudaArray | None = None, *, stream: object = None) -> Draft[Any]:
        """From [B, D, V] logits to the tokens, positions and mask of the target's pass."""
        self._draft.run(draft_logits, stream)
        return self._drafted

    def commit(
        self, target_logits: CudaArray | None = None, *, stream: object = None
    ) -> Commit[Any]:
        """From [B, N, V] logits to the committed tokens, ready for the next step."""
        self._commit.run(target_logits, stream)
        return self._committed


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
