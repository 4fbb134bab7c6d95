"""`kdtr.gpu.DecodeStep` on the host: the same stages, each run by its reference."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kdtr import reference
from kdtr.results import Commit, Draft
from kdtr.spec import HostCall, OpSpec
from kdtr.spec.cache import KV_COMPACT
from kdtr.spec.engine import engine_spec, plain_arguments
from kdtr.spec.step import (
    HALVES,
    LATTICE_HALF,
    LATTICE_STEP,
    STEP_ADVANCE,
    BaseStep,
    group_compactions,
    recurrent_commits,
    refuse_draft_logits,
    step_spec,
)
from kdtr.spec.values import HostArray


def step_positions(
    prefix_len: HostArray, depths: HostArray, max_commit: HostArray | None, num_nodes: HostArray
) -> dict[str, HostArray]:
    active = np.ones(len(num_nodes), np.bool_) if max_commit is None else max_commit > 0
    num_nodes *= active
    return {"positions": (prefix_len[:, None] + depths) * active[:, None]}


def step_advance(
    proposed: HostArray, commit_len: HostArray, prefix_len: HostArray, root_token: HostArray
) -> dict[str, HostArray]:
    grown = commit_len > 0
    prefix_len += commit_len
    root_token[grown] = proposed[grown, commit_len[grown] - 1]
    return {}


_OWN_STAGES: dict[str, Callable[..., dict[str, HostArray]]] = {
    "step_positions": step_positions,
    "step_advance": step_advance,
}


class ReferenceStep(BaseStep[HostArray]):
    def _prepare(self, arguments: dict[str, Any]) -> None:
        self._spec = step_spec(arguments)
        sizes = HostCall(engine_spec(self._spec, arguments), arguments).sizes
        self._values: dict[str, Any] = dict(arguments, top_log_probs=None)
        if self._spec is not LATTICE_STEP:
            self._values["k"] = sizes["k"]
        self._further = [(KV_COMPACT, own) for own in group_compactions(arguments)]
        self._further += recurrent_commits(arguments).items()
        nothing = np.zeros((sizes["B"], sizes["N"]), np.int32)
        for spec, own in self._further:
            HostCall(
                engine_spec(spec, own),
                own | {"accepted_path": nothing, "commit_len": nothing[:, 0]},
            )

    def draft(self, draft_logits: HostArray | None = None) -> Draft[HostArray]:
        if self._spec is LATTICE_STEP:
            refuse_draft_logits(draft_logits)
            return Draft(**self._run(LATTICE_HALF, None, Draft))
        return Draft(**self._run(HALVES["draft_logits"], draft_logits, Draft))

    def commit(self, target_logits: HostArray) -> Commit[HostArray]:
        return Commit(**self._run(HALVES["target_logits"], target_logits, Commit))

    def _run(
        self, half: Sequence[OpSpec], logits: HostArray | None, result_type: type
    ) -> dict[str, HostArray]:
        values = self._values
        values["logits"] = logits
        for stage in half:
            arguments = plain_arguments(stage, values)
            if stage is STEP_ADVANCE:  # compaction needs the prefix as it was
                paths = {name: values[name] for name in ("accepted_path", "commit_len")}
                for spec, own in self._further:
                    getattr(reference, spec.name)(**plain_arguments(spec, own | paths))
            if stage.name in _OWN_STAGES:
                values |= _OWN_STAGES[stage.name](**arguments)
            else:
                values |= vars(getattr(reference, stage.name)(**arguments))
        return {field.name: values[field.name] for field in dataclasses.fields(result_type)}
