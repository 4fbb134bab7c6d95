"""Replays a DFlash model of the `dflash` package against the logged tables.

DFlash 2 has no table. Its nodes must be among the candidates, the `top_k` best of their rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kdtr.audit.findings import Finding, Stage
from kdtr.audit.replay.local import LocalModel, load
from kdtr.audit.replay.noise import Flipping
from kdtr.audit.replay.rows import FLIP_MARGIN, MARGIN, distance, table_error
from kdtr.audit.replay.target import Floats
from kdtr.audit.trace import History, Step
from kdtr.checkpoints import load_draft_model
from kdtr.errors import InputError

TRIED = 4  # steps on which a cause must give the engine's numbers


@dataclass(frozen=True)
class Setup:
    """How an engine may feed its drafter."""

    layers: Callable[[list[int]], list[int]] = list
    # How many tokens of context a step has, from the roots' positions up to its own.
    context: Callable[[list[int]], int] = lambda roots: roots[-1]
    first_row: int = 1
    short_block: bool = False  # the block ends with the table's last row
    tempered: bool = False


SOUND = [Setup(short_block=s, tempered=t) for s in (False, True) for t in (False, True)]
CAUSES: dict[str, dict[str, Any]] = {
    "it is given the layers before the right ones": {"layers": lambda ids: [i - 1 for i in ids]},
    "it is given the layers after the right ones": {"layers": lambda ids: [i + 1 for i in ids]},
    "it is given the layers in reverse order": {"layers": lambda ids: ids[::-1]},
    "its context is stale by one token": {"context": lambda roots: max(roots[-1] - 1, 1)},
    "its context is stale by one step": {"context": lambda roots: roots[-2:][0]},
    "its context is stale: it stays the prompt's": {"context": lambda roots: roots[0]},
    "its rows are read one early": {"first_row": 0},
    "its rows are read one late": {"first_row": 2},
}


class Drafter:
    def __init__(self, name: str, target: LocalModel) -> None:
        self._model, self._target = load(load_draft_model, name, "--drafter"), target
        config, theirs = self._model.config, target.model.config.get_text_config()
        ours = config.hidden_size, config.num_target_layers
        if ours != (theirs.hidden_size, theirs.num_hidden_layers):
            raise InputError(f"--drafter {name} needs a model of hidden size and layers {ours}")
        self._settings = config.to_dict() | getattr(config, "dflash_config", {})
        self._selector = getattr(self._model, "candidate_selector", None)

    def steps(self, history: History) -> list[Step]:
        """Those that show something of the drafter's work."""
        return [step for step in history.steps if step.start > 1 and (self._ids(step) >= 0).any()]

    def _ids(self, step: Step) -> NDArray[np.int64]:
        """[D, K]: the table's tokens, or else DFlash 2's nodes, in a row for each depth."""
        if step.top_token_ids is not None:
            return step.top_token_ids
        depths = np.array((self._selector and step.depths) or [0])
        return np.where(depths == np.arange(depths.max())[:, None] + 1, step.tokens or 0, -1)

    def judge(self, requests: Sequence[History]) -> Finding | None:
        """The first step whose table is further from the replay than rounding explains."""
        errors: dict[Step, float] = {}
        noises: dict[Step, float] = {}
        for history in filter(self.steps, requests):
            for step, error, noise in self._measured(history):
                errors[step], noises[step] = error, noise
        typical = np.median([*noises.values()] or 0)
        limits = {step: MARGIN * max(noise, typical) for step, noise in noises.items()}
        wrong = [step for step in errors if errors[step] > limits[step]]
        proof = np.inf if self._target.has_experts else max(limits.values(), default=0)
        if len(wrong) <= len(errors) / 3 and all(errors[step] <= proof for step in wrong):
            return None
        step = min(wrong, key=lambda each: each.index)
        detail = (
            f"a node's logit is {errors[step]:.3g} below the drafter's last candidate"
            if step.top_token_ids is None
            else f"a log-prob of the table is {errors[step]:.3g} from the drafter's"
        )
        detail += f", where rounding explains {limits[step]:.2g}. "
        detail += f"{len(wrong)} of {len(errors)} drafts are wrong"
        history = next(each for each in requests if each.request is step.request)
        if cause := self._cause(history, step, limits):
            detail += f". A replay of the drafter gives the engine's numbers if {cause}"
        return Finding(Stage.DRAFT, step.request.id, step.index, None, detail)

    def _measured(self, history: History) -> Iterator[tuple[Step, float, float]]:
        """Each step with its error, and with how far rounding or flipped experts move its table."""
        steps, request, states = self.steps(history), history.request, self._hidden_states(history)
        setup = min(SOUND, key=lambda s: max(self._errors(history, states, s, steps[:1])))
        exact = flipped = list(self._tables(history, states, setup, steps))
        with self._target.rounding(request.precision, self._model):
            rounded = list(self._tables(history, self._hidden_states(history), setup, steps))
        if self._target.has_experts:
            with Flipping(request.precision):
                flipped = list(self._tables(history, self._hidden_states(history), setup, steps))
        errors = list(map(_error, steps, exact))
        if any(len(self._ids(step)) + 1 < self._model.block_size for step in steps):
            other = replace(setup, short_block=not setup.short_block)  # as in a last step
            errors = list(map(min, errors, self._errors(history, states, other, steps)))
        measures = zip(steps, errors, exact, rounded, flipped, strict=True)
        for step, error, ours, near, far in measures:
            flips = distance(far, ours, request.dtype) * FLIP_MARGIN / MARGIN
            yield step, error, max(distance(near, ours, request.dtype), flips)

    def _cause(self, history: History, first: Step, limits: dict[Step, float]) -> str:
        """The one that best gives the engine's tables from `first` on, if any does."""
        steps = [each for each in self.steps(history) if each.index >= first.index][:TRIED]
        states, fits = self._hidden_states(history), []
        for (cause, changes), sound in product(CAUSES.items(), SOUND):
            errors = self._errors(history, states, replace(sound, **changes), steps)
            if all(error <= limits[step] for error, step in zip(errors, steps, strict=True)):
                fits.append((sum(errors), cause))
        return min(fits)[1] if fits else ""

    def _hidden_states(self, history: History) -> Sequence[Tensor]:
        keywords = {"output_hidden_states": True, "logits_to_keep": 1}
        return list(self._target.run([history.text], **keywords).hidden_states)

    def _errors(
        self, history: History, states: Sequence[Tensor], setup: Setup, steps: list[Step]
    ) -> list[float]:
        return list(map(_error, steps, self._tables(history, states, setup, steps)))

    def _tables(
        self, history: History, states: Sequence[Tensor], setup: Setup, steps: list[Step]
    ) -> Iterator[Floats]:
        """Log-probs of the steps' `_ids`, or with no table their lead on the last candidate."""
        model, target, device = self._model, self._target.model, self._model.device
        layers = setup.layers(list(model.target_layer_ids))
        features = torch.cat([states[min(layer + 1, len(states) - 1)] for layer in layers], -1)
        cache, held, drafted = self._target.new_cache(), 0, self.steps(history)
        for step in steps:
            ids, root = self._ids(step), step.start - 1
            if ids.max() >= self._target.vocabulary:
                raise InputError(f"a table has token {ids.max()}, which the model lacks")
            size = len(ids) + 1 if setup.short_block else max(model.block_size, len(ids) + 1)
            known = setup.context([each.start - 1 for each in drafted if each.index <= step.index])
            block = [history.text[root]] + [model.mask_token_id] * (size - 1)
            embedded = target.get_input_embeddings().weight[block][None]
            positions = [*range(held, known), *range(root, root + size)]
            hidden = model(
                position_ids=torch.tensor([positions], device=device),
                noise_embedding=embedded * self._settings.get("input_embedding_scale", 1),
                target_hidden=features[:, held:known],
                past_key_values=cache,
                use_cache=True,
            )[0, setup.first_row :][: len(ids)]
            cache.crop(-size)
            held = known
            logits = model.compute_logits(hidden, target.get_output_embeddings())
            if setup.tempered:
                logits = logits / (history.request.temperature or 1)
            if self._selector and step.top_token_ids is None:
                logits = logits - logits.topk(self._selector.top_k).values[:, -1:]
            else:
                logits = logits.log_softmax(-1)
            ids = ids[: len(logits)]
            yield np.take_along_axis(logits.cpu().numpy(), ids, 1)[ids >= 0]


def _error(step: Step, ours: Floats) -> float:
    if not len(ours):
        return np.inf
    if step.top_token_ids is None or step.top_log_probs is None:
        return max(-float(ours.min()), 0)
    values = step.top_log_probs[step.top_token_ids >= 0]
    return table_error(values[: len(ours)], ours, step.request.dtype)
