"""The decode loop: draft, verify, commit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdtr.decode.backends import HostStep, backend_for
from kdtr.decode.batch import Batch
from kdtr.decode.cache import PagedCache
from kdtr.decode.recording import Recording, StepRecorder
from kdtr.decode.recurrent import RecurrentStates
from kdtr.decode.support import REAL_TYPES, check_length, check_model, recurrent_layers
from kdtr.decode.target import TargetModel
from kdtr.errors import InputError
from kdtr.gpu import DecodeStep
from kdtr.results import Commit, Draft
from kdtr.spec.limits import MAX_DEPTH, MAX_GPU_BUDGET
from kdtr.spec.values import bind_axes, integer

Drafter = Callable[[list[list[int]]], Any]
"""From each request's tokens so far to [B, D, V] logits for its next D positions."""


@dataclass(frozen=True)
class Generated:
    """Each list has an entry for each request."""

    tokens: list[list[int]]  # the new ones, with the stop token if there was one
    paths: list[list[tuple[int, ...]]]  # for each step, the nodes that it kept, root first
    ranks: list[list[tuple[int, ...]]]  # their places among their siblings, without the root


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    drafter: Drafter,
    *,
    max_new_tokens: int | Sequence[int],
    budget: int = 32,
    stop_tokens: Sequence[int] | None = None,
    temperature: float | Sequence[float] = 0.0,
    seed: int | None = None,
    page_size: int = 16,
    record: Recording | None = None,
) -> Generated:
    """Continue each prompt, a list of token ids, as the transformers causal model `model` would.

    The drafter decides only how many steps that takes. `stop_tokens` defaults to the model's
    end-of-sequence tokens. A request whose `temperature` is above 0 is sampled, by `seed`.
    """
    check_model(model)
    batch = Batch(model, prompts, max_new_tokens, stop_tokens, temperature)
    check_length(model, max(batch.full_lengths, default=0))
    budget = integer("budget", budget, 0, MAX_GPU_BUDGET)
    page_size = integer("page_size", page_size, 1)
    rng = np.random.default_rng(None if seed is None else integer("seed", seed, 0, 2**64 - 1))
    if not callable(drafter):
        raise InputError(f"drafter must be callable, not {type(drafter).__name__}")
    if isinstance(record, Recording):
        record.check(model.config.num_hidden_layers)
    elif record is not None:
        raise InputError(f"record must be a Recording, not {type(record).__name__}")

    result = Generated(batch.outputs, [[] for _ in batch.prompts], [[] for _ in batch.prompts])
    if any(batch.remaining):
        with torch.no_grad():
            loop = _Loop(model, batch, budget, page_size, rng)
            while any(batch.remaining):
                _collect(batch, result, *loop.step(drafter(batch.sequences()), record))
    return result


class _Loop:
    def __init__(
        self, model: Any, batch: Batch, budget: int, page_size: int, rng: np.random.Generator
    ) -> None:
        self._batch, self._budget, self._rng, self._device = batch, budget, rng, model.device
        self._backend = backend_for(self._device)
        self._sizes = {"B": len(batch.prompts), "V": model.config.vocab_size}
        self._cache = PagedCache([n + budget for n in batch.full_lengths], page_size, self._device)
        modules = recurrent_layers(model)
        self._recurrent = RecurrentStates(modules, len(batch.prompts)) if modules else None
        self._target = TargetModel(model, self._backend, self._cache, self._recurrent)
        self._target.prefill(batch.prompts)
        self._state = batch.state(budget, self._device)
        self._steps_done = 0

    def step(self, drafted: Any, record: Recording | None) -> tuple[Draft[Tensor], Commit[Tensor]]:
        state = self._state
        state.max_commit.copy_(torch.tensor(self._batch.remaining, device="cpu"))
        if state.uniform is not None:
            state.uniform.copy_(torch.from_numpy(self._rng.random(state.uniform.shape, np.float32)))
        draft_logits = self._draft_logits(drafted)
        draft = self._decode_step.draft(draft_logits)
        recorder = None
        if record and self._steps_done in record.steps:
            recorder = StepRecorder(record, self._steps_done, state, self._cache, draft)
        target_logits = self._target.logits(
            tokens=draft.tokens,
            # Deeper nodes are never committed, and the model may have no position for them.
            positions=draft.positions.clamp(max=max(self._batch.full_lengths) - 2),
            prefix_len=state.prefix_len,
            visibility=draft.visibility,
            parents=draft.parents,
            num_nodes=draft.num_nodes,
            observer=recorder.verify if recorder else None,
        )
        commit = self._decode_step.commit(target_logits)
        if recorder:
            recorder.finish(draft_logits, target_logits, commit)
        self._steps_done += 1
        return draft, commit

    @cached_property
    def _decode_step(self) -> DecodeStep | HostStep:
        """Made on first use, because the depth is known only once the drafter has answered."""
        return self._backend.step(
            cache=self._cache.tensors(),
            page_table=self._cache.page_table,
            depth=self._sizes["D"],
            budget=self._budget,
            vocabulary=self._sizes["V"],
            **vars(self._state),
            **(self._recurrent.allocate(self._budget + 1) if self._recurrent else {}),
        )

    def _draft_logits(self, drafted: Any) -> Tensor:
        try:
            logits = torch.as_tensor(drafted, device=self._device).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the drafter must return a tensor of logits: {error}") from error
        bind_axes(self._sizes, "the drafter's result", logits.shape, "B D V")
        integer("the drafter's depth D", self._sizes["D"], 0, MAX_DEPTH)
        if not logits.is_floating_point():
            raise InputError(f"the drafter must return real logits, not {logits.dtype}")
        logits = logits if logits.dtype in REAL_TYPES else logits.float()
        # A finished request's rows may hold anything.
        return logits.masked_fill(self._state.max_commit[:, None, None] == 0, 0).contiguous()


def _collect(batch: Batch, result: Generated, draft: Draft[Tensor], commit: Commit[Tensor]) -> None:
    arrays = torch.stack([draft.parents, commit.accepted_path, commit.proposed], dim=1).tolist()
    for b, length in enumerate(commit.commit_len.tolist()):
        if length:
            parents, path, proposed = arrays[b]
            batch.extend(b, proposed[:length])
            result.paths[b].append(tuple(path[:length]))
            result.ranks[b].append(tuple(parents[:n].count(parents[n]) for n in path[1:length]))
