"""Saves the inputs of a step's ops, as bundles that `kdtr gen --from` makes goldens of."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdtr.container import save
from kdtr.decode.batch import State
from kdtr.decode.cache import PagedCache
from kdtr.errors import InputError
from kdtr.results import Commit, Draft
from kdtr.spec import OpSpec
from kdtr.spec.cache import KV_COMPACT
from kdtr.spec.logits import DRAFT_TOPK, DRAFT_TREE, TARGET_PICK
from kdtr.spec.recurrent import COMMIT_CONV, COMMIT_DELTA_RULE
from kdtr.spec.tree import GREEDY_STEP, TREE_ACCEPT, TREE_BUILD, TREE_BUILD_LATTICE
from kdtr.spec.values import integer, to_numpy

# The op that commits what each recurrent op has verified.
COMMITS = {"verify_conv": COMMIT_CONV, "verify_delta_rule": COMMIT_DELTA_RULE}


@dataclass(frozen=True)
class Recording:
    """Which steps to save under `folder`, and which layers' ops and caches, counted from 0."""

    folder: str | Path
    steps: Collection[int] = (0,)
    layers: Collection[int] = (0,)

    def check(self, layer_count: int) -> None:
        for name, values in ("steps", self.steps), ("layers", self.layers):
            if not isinstance(values, Collection) or not len(values):
                raise InputError(f"a recording's {name} must be a list of indices, not {values!r}")
        for step in self.steps:
            integer("a recorded step", step, 0)
        for layer in self.layers:
            integer("a recorded layer", layer, 0, layer_count - 1)


class StepRecorder:
    """Made after `draft` and before `commit`, which changes the state and the cache in place."""

    def __init__(
        self, recording: Recording, step: int, state: State, cache: PagedCache, draft: Draft[Tensor]
    ) -> None:
        self._recording, self._name = recording, f"step-{step}"
        self._state, self._draft = state, draft
        self._before = {name: vars(state)[name].clone() for name in ("prefix_len", "root_token")}
        self._pages, self._page_table = _pages_in_use(cache, state.prefix_len, draft.num_nodes)
        self._uncompacted: list[Tensor] = []
        self._uncommitted: dict[OpSpec, list[dict[str, Tensor]]] = {}  # each layer's arguments

    def verify(self, layer: int, op: str, arguments: Mapping[str, Any]) -> None:
        if layer not in self._recording.layers:
            return
        inputs = dict(arguments)
        if commit := COMMITS.get(op):
            kept = {f.name: inputs[f.name].clone() for f in commit.inputs if f.name in inputs}
            self._uncommitted.setdefault(commit, []).append(kept)
        else:
            caches = {n: each[self._pages] for n, each in arguments.items() if n.endswith("_cache")}
            self._uncompacted += caches.values()
            inputs.update(caches, page_table=self._page_table)
            inputs["visibility"] = to_numpy("visibility", inputs["visibility"]).view(np.uint32)
        self._save(op, f"-layer-{layer}", **inputs)

    def finish(
        self, proposal: dict[str, Tensor], target_logits: Tensor, commit: Commit[Tensor]
    ) -> None:
        draft, budget = self._draft, self._draft.tokens.shape[1] - 1
        values = self._state.arguments() | vars(draft) | vars(commit) | proposal | self._before
        values |= {"budget": budget, "page_table": self._page_table}

        def record(spec: OpSpec, **own: Any) -> None:
            self._save(spec.name, **{f.name: values.get(f.name) for f in spec.inputs} | own)

        if "draft_logits" in proposal:
            record(DRAFT_TREE, logits=proposal["draft_logits"])
            record(DRAFT_TOPK, logits=proposal["draft_logits"], k=draft.top_token_ids.shape[2])
            record(TREE_BUILD)
            record(GREEDY_STEP)
        else:
            record(TREE_BUILD_LATTICE)
        record(TARGET_PICK, logits=target_logits)
        record(TREE_ACCEPT)
        if self._uncompacted:
            record(KV_COMPACT, cache=torch.stack(self._uncompacted))
        for spec, layers in self._uncommitted.items():
            layered = (f.name for f in spec.inputs if f.layered and f.name in layers[0])
            stacked = {name: torch.stack([each[name] for each in layers]) for name in layered}
            record(spec, **layers[0] | stacked)

    def _save(self, op: str, suffix: str = "", /, **inputs: Any) -> None:
        path = Path(self._recording.folder, op, f"{self._name}{suffix}.kdtr")
        path.parent.mkdir(parents=True, exist_ok=True)
        entries = {
            f"in/{name}": _entry(name, each) for name, each in inputs.items() if each is not None
        }
        save(path, {"meta/op": op, **entries})


def _pages_in_use(cache: PagedCache, prefix_len: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The pages that the step reads, and the table of a cache that holds only those."""
    table = cache.page_table
    starts = torch.arange(table.shape[1], device=table.device) * cache.page_size
    used = starts < ((prefix_len + nodes) * (nodes > 0))[:, None]
    pages, renumbered = table[used].unique(return_inverse=True)
    small = torch.full_like(table, -1)
    small[used] = renumbered.int()
    return pages.long(), small


def _entry(name: str, value: Any) -> Any:
    if isinstance(value, int | float):
        return np.array(value, np.int32 if isinstance(value, int) else np.float32)
    return to_numpy(name, value)
