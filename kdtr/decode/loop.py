"""The decode loop: draft, verify, commit."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdtr.audit.writer import TraceWriter
from kdtr.decode.backends import step_type
from kdtr.decode.batch import Batch
from kdtr.decode.cache import PagedCache
from kdtr.decode.dflash import BlockDrafter, DFlashDrafter, check_pair
from kdtr.decode.graph import Readback, StepGraph, not_captured, upload
from kdtr.decode.recording import Recording, StepRecorder
from kdtr.decode.recurrent import RecurrentStates
from kdtr.decode.settings import RepetitionPenalty, check_settings
from kdtr.decode.support import REAL_TYPES, check_memory, check_model, recurrent_layers, text_config
from kdtr.decode.target import TargetModel
from kdtr.decode.tracing import write_requests, write_step
from kdtr.errors import InputError
from kdtr.results import Commit, Draft
from kdtr.spec.limits import MAX_DEPTH, MAX_GPU_BUDGET
from kdtr.spec.values import bind_axes, boolean, integer

Drafter = Callable[[list[list[int]]], Any]
"""From each request's tokens so far to [B, D, V] logits for its next D positions."""

# One lock for all models: they may share layers or a config, and a graph's capture sets a mode of
# the whole process. It is reentrant, so that a drafter may call `generate`.
_TURN = threading.RLock()


@dataclass(frozen=True)
class Generated:
    """Each list has an entry for each request."""

    tokens: list[list[int]]  # the new ones, with the stop token if there was one
    paths: list[list[tuple[int, ...]]]  # for each step, the nodes that it kept, root first
    ranks: list[list[tuple[int, ...]]]  # their places among their siblings, without the root


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    drafter: Drafter | DFlashDrafter,
    *,
    max_new_tokens: int | Sequence[int],
    budget: int = 32,
    stop_tokens: int | Sequence[int] | None = None,
    temperature: float | Sequence[float] = 0.0,
    top_k: int | Sequence[int] | None = 0,
    top_p: float | Sequence[float] | None = 1.0,
    min_p: float | Sequence[float] | None = 0.0,
    seed: int | None = None,
    page_size: int = 16,
    record: Recording | None = None,
    progress: Callable[[Generated], object] | None = None,
    graph: bool = True,
    trace: str | os.PathLike[str] | None = None,
) -> Generated:
    """Continue each prompt, a list of token ids, as the transformers causal model `model` would.

    The drafter decides only how many steps that takes. `stop_tokens` defaults to the model's
    end-of-sequence tokens. A request whose `temperature` is above 0 is sampled, by `seed`, from
    what `top_k`, `top_p` and `min_p` leave. `progress` gets the result so far after every step.
    On a GPU, steps are replayed from a CUDA graph unless `graph` is false. `trace` names a file to
    write for `kdtr audit`, and turns the graph off.

    The repetition penalty of `model.generation_config` is applied, and any other setting there that
    would change greedy output is refused. Calls from several threads take turns.
    """
    check_model(model)
    check_settings(model.generation_config)
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    batch = Batch(model, prompts, max_new_tokens, stop_tokens, temperature, filters)
    budget = integer("budget", budget, 0, MAX_GPU_BUDGET)
    page_size = integer("page_size", page_size, 1)
    rng = np.random.default_rng(None if seed is None else integer("seed", seed, 0, 2**64 - 1))
    graph = boolean("graph", graph) and trace is None
    if not isinstance(trace, str | os.PathLike | None):
        raise InputError(f"trace must be a path, not {type(trace).__name__}")
    if isinstance(drafter, DFlashDrafter):
        check_pair(drafter.model, model)
    elif hasattr(drafter, "target_layer_ids"):
        raise InputError(f"drafter is a bare {type(drafter).__name__}: wrap it in DFlashDrafter")
    elif not callable(drafter):
        raise InputError(f"drafter must be callable, not {type(drafter).__name__}")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be callable, not {type(progress).__name__}")
    if isinstance(record, Recording):
        record.check(text_config(model).num_hidden_layers)
    elif record is not None:
        raise InputError(f"record must be a Recording, not {type(record).__name__}")

    result = Generated(batch.outputs, [[] for _ in batch.prompts], [[] for _ in batch.prompts])
    tracing = nullcontext() if trace is None else closing(TraceWriter(trace))
    with _TURN, torch.no_grad(), tracing as writer:
        if writer:
            write_requests(writer, batch, model)
        if not any(batch.remaining):
            return result
        loop = _Loop(model, batch, drafter, budget, page_size, rng, record, graph, writer)
        queued: deque[Readback] = deque()
        while any(batch.remaining):
            # Every step adds a token, so no more steps are needed than tokens remain.
            while len(queued) < min(loop.most_queued, max(batch.remaining)):
                queued.append(loop.launch())
            _collect(batch, result, queued.popleft().wait())
            if progress:
                progress(result)
        for spare in queued:  # a step of padding alone, whose buffers must outlive it
            spare.wait()
    return result


class _Loop:
    def __init__(
        self,
        model: Any,
        batch: Batch,
        drafter: Drafter | DFlashDrafter,
        budget: int,
        page_size: int,
        rng: np.random.Generator,
        record: Recording | None,
        graph: bool,
        writer: TraceWriter | None,
    ) -> None:
        self._batch, self._budget, self._rng, self._device = batch, budget, rng, model.device
        self._step_type, self._record, self._writer = step_type(self._device), record, writer
        self._sizes = {"B": len(batch.prompts), "V": text_config(model).vocab_size}
        self._function, self._dflash = None, None
        if isinstance(drafter, DFlashDrafter):
            self._sizes["D"] = drafter.model.block_size - 1
        room = max(budget, self._sizes.get("D", 0))
        capacities = [n + room for n in batch.full_lengths]
        check_memory(model, sum(capacities) + page_size)
        self._cache = PagedCache(capacities, page_size, self._device)
        self._penalty = None
        if (penalty := model.generation_config.repetition_penalty) not in (None, 1):
            longest = max(capacities) + 1
            self._penalty = RepetitionPenalty(penalty, batch.prompts, longest, self._device)
        if isinstance(drafter, DFlashDrafter):
            self._dflash = BlockDrafter(drafter.model, model, self._cache)
        else:
            self._function = drafter
            if graph and self._device.type == "cuda":
                not_captured("a drafter that takes lists of tokens, so each step waits for the GPU")
        modules = recurrent_layers(model)
        self._recurrent = RecurrentStates(modules, len(batch.prompts)) if modules else None
        self._target = TargetModel(
            model, self._cache, self._recurrent, self._dflash, max(batch.full_lengths)
        )
        self._target.prefill(batch.prompts)
        self._state = batch.state(budget, self._device)
        self._graph = StepGraph[tuple[Draft[Tensor], Commit[Tensor]]](self._device, graph)
        self._proposal: dict[str, Tensor] = {}  # the drafter's last answer, where a graph reads it
        self._steps_launched = 0

    @property
    def most_queued(self) -> int:
        """With two, the GPU runs a step while the host reads the one before it."""
        return 2 if self._graph.captured and self._dflash and not self._record else 1

    def launch(self) -> Readback:
        """Do the host's part of a step, and queue the rest."""
        if (uniform := self._state.uniform) is not None:
            upload(torch.from_numpy(self._rng.random(uniform.shape, np.float32)), uniform)
        if self._function is not None:
            logits = self._draft_logits(self._function(self._batch.sequences()))
            self._propose({"draft_logits": logits})
        if self._record and self._steps_launched in self._record.steps:
            draft, commit = self.step(self._record)
        else:
            draft, commit = self._graph.run(self.step)
        self._steps_launched += 1
        lengths = commit.commit_len[:, None].expand_as(draft.parents)
        return Readback(
            torch.stack([lengths, draft.parents, commit.accepted_path, commit.proposed], 1)
        )

    def step(self, record: Recording | None = None) -> tuple[Draft[Tensor], Commit[Tensor]]:
        state = self._state
        if self._dflash:
            self._propose(self._dflash.propose(state))
        draft = self._decode_step.draft(self._proposal.get("draft_logits"))
        recorder = None
        if record:
            recorder = StepRecorder(record, self._steps_launched, state, self._cache, draft)
        # Deeper nodes are never committed, and the model may have no position for them.
        positions = draft.positions.clamp(max=max(self._batch.full_lengths) - 2)
        trees = vars(draft) | {"positions": positions, "prefix_len": state.prefix_len}
        logits = self._target.logits(trees, recorder.verify if recorder else None)
        target_logits = self._penalty.apply(logits, draft) if self._penalty else logits
        commit = self._decode_step.commit(target_logits)
        if self._penalty:
            self._penalty.extend(commit, state.prefix_len)
        if recorder:
            recorder.finish(self._proposal, target_logits, commit)
        if self._writer:
            write_step(self._writer, draft, commit, logits, positions != draft.positions)
        state.count_down(commit.commit_len)
        return draft, commit

    def _propose(self, proposal: dict[str, Tensor]) -> None:
        if self._proposal:
            for name, each in proposal.items():
                self._proposal[name].copy_(each)
            return
        self._proposal = proposal  # only the drafter's first answer tells its depth and its kind
        self._decode_step = self._step_type(
            cache=self._cache.tensors(),
            page_table=self._cache.page_table,
            depth=self._sizes["D"],
            budget=self._budget,
            vocabulary=self._sizes["V"],
            **self._state.arguments(),
            **({} if "draft_logits" in proposal else proposal),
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
            raise InputError(f"the drafter must return floating-point logits, not {logits.dtype}")
        logits = logits if logits.dtype in REAL_TYPES else logits.float()
        # A finished request's rows may hold anything.
        return logits.masked_fill(self._state.max_commit[:, None, None] == 0, 0).contiguous()


def _collect(batch: Batch, result: Generated, step: list[list[list[int]]]) -> None:
    for b, ((length, *_), parents, path, proposed) in enumerate(step):
        if length:
            batch.extend(b, proposed[:length])
            result.paths[b].append(tuple(path[:length]))
            result.ranks[b].append(tuple(parents[:n].count(parents[n]) for n in path[1:length]))
