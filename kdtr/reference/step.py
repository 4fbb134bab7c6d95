"""`kdtr.gpu.DecodeStep` on the host: the same stages, each run by its reference."""

import dataclasses
from collections.abc import Sequence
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
    STEP_POSITIONS,
    BaseStep,
    group_compactions,
    recurrent_commits,
    refuse_draft_logits,
    step_spec,
)
from kdtr.spec.values import HostArray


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
            if stage is STEP_POSITIONS:
                self._place(values["max_commit"], values["num_nodes"])
            elif stage is STEP_ADVANCE:
                self._advance(values["accepted_path"], values["commit_len"])
            else:
                values |= vars(getattr(reference, stage.name)(**plain_arguments(stage, values)))
        return {field.name: values[field.name] for field in dataclasses.fields(result_type)}

    def _place(self, max_commit: HostArray | None, num_nodes: HostArray) -> None:
        values = self._values
        active = np.ones(len(num_nodes), np.bool_) if max_commit is None else max_commit > 0
        num_nodes *= active
        values["positions"] = (values["prefix_len"][:, None] + values["depths"]) * active[:, None]

    def _advance(self, accepted_path: HostArray, commit_len: HostArray) -> None:
        values, grown = self._values, commit_len > 0
        paths = {"accepted_path": accepted_path, "commit_len": commit_len}
        for spec, own in self._further:  # compaction needs the prefix as it was
            getattr(reference, spec.name)(**plain_arguments(spec, own | paths))
        values["prefix_len"] += commit_len
        values["root_token"][grown] = values["proposed"][grown, commit_len[grown] - 1]
