"""The target model's pass, with kdtr's attention, recurrent ops and caches in place of its own."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from kdtr.decode.backends import run
from kdtr.decode.cache import PagedCache
from kdtr.decode.dflash import BlockDrafter
from kdtr.decode.recurrent import RecurrentStates
from kdtr.decode.support import latent_layers, text_config
from kdtr.errors import InputError
from kdtr.spec.limits import MAX_GPU_BUDGET
from kdtr.spec.masks import pack_mask

# A prefill pass takes about this many tokens of the batch, which bounds its memory. Each request's
# chunk stays within the range, whose end is the largest tree that the kernels take.
PREFILL_TOKENS = 4096
PREFILL_CHUNK = 128, MAX_GPU_BUDGET
IMPLEMENTATION = "kdtr"
# The arguments of transformers' attention interface that are options of `verify_attn_gqa`.
GQA_OPTIONS = {"sliding_window": "window", "softcap": "softcap", "s_aux": "sinks"}
# Those that a model only passes along. Dropout is 0 outside training.
NO_EFFECT = {
    *("dropout", "position_ids", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}

Observer = Callable[[int, str, Mapping[str, Any]], None]
"""Called with the layer, the op and the arguments of each call that verifies the trees."""


@dataclass
class _Pass:
    """Attention for each layer in turn. Tensors come as [B, heads, N, size]."""

    cache: PagedCache
    slots: Tensor
    trees: Mapping[str, Tensor]
    observer: Observer | None
    capped: bool  # whether the model's own attention applies the soft cap that it is passed
    layers_done: int = field(default=0, init=False)
    windows: dict[int, int | None] = field(default_factory=dict, init=False)  # by layer

    def mla(self, module: Any, q: Tensor, latent: Tensor, rotary: Tensor, scale: float) -> Tensor:
        """Absorbed MLA: the key up-projection is applied to `q`, and the value's to the output."""
        plain, rank = module.qk_nope_head_dim, latent.shape[-1]
        weight = module.kv_b_proj.weight.view(q.shape[1], -1, rank)
        absorbed = torch.einsum("bhnc,hcr->bhnr", q[..., :plain], weight[:, :plain])
        q = torch.cat([absorbed, q[..., plain:]], dim=-1)
        rows = {"kv_cache": torch.cat([latent, rotary], dim=-1)[:, 0]}
        output = self.attend("verify_attn_mla", q, rows, {"scale": scale, "v_dim": rank})
        return torch.einsum("bnhr,hvr->bnhv", output, weight[:, plain:])

    def attend(
        self, op: str, q: Tensor, rows: dict[str, Tensor], scalars: dict[str, Any]
    ) -> Tensor:
        own = self.cache.write(self.layers_done, self.slots, rows) | scalars
        own |= {"q": q.transpose(1, 2).contiguous(), "page_table": self.cache.page_table}
        output = self.verify("prefix_len visibility num_nodes", op, own)
        self.windows[self.layers_done] = scalars.get("window")
        self.layers_done += 1
        return output

    def verify(self, shared: str, op: str, own: Mapping[str, Any]) -> Tensor:
        """`shared` names the fields of the trees that the op takes."""
        arguments = {**own, **{name: self.trees[name] for name in shared.split()}}
        if self.observer:
            self.observer(self.layers_done, op, arguments)
        return run(op, arguments).output


_current: ContextVar[_Pass] = ContextVar("kdtr_pass")


def _this_pass() -> _Pass:
    if (current := _current.get(None)) is None:
        raise InputError("kdtr.decode.generate is using this model in another thread: wait for it")
    return current


def _check_thread(module: Any, inputs: tuple[Tensor, ...]) -> None:
    """Stops another thread's pass before it goes without its masks."""
    _this_pass()


def _unexpanded(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """In place of an MLA layer's `expand_kv`, so that attention gets these as key and value."""
    return latent, rotary


def _recurrent(states: RecurrentStates, module: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    current = _this_pass()
    output = states.forward(module, hidden_states, partial(current.verify, "parents num_nodes"))
    current.layers_done += 1
    return output


def _attention(
    module: Any, q: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **more: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface. It passes no mask to a custom implementation."""
    current = _this_pass()
    given = {name: each for name, each in more.items() if each is not None}
    if given.get("is_causal"):  # as the loop's attention always is
        del given["is_causal"]
    is_latent = vars(module).get("expand_kv") is _unexpanded
    applied = set() if is_latent else GQA_OPTIONS.keys()
    if unknown := given.keys() - NO_EFFECT - applied:
        raise InputError(
            f"{type(module).__name__} passes {', '.join(sorted(unknown))} to attention, "
            "which the loop cannot apply"
        )
    if is_latent:
        return current.mla(module, q, key, value, scaling), None
    if not current.capped:
        given.pop("softcap", None)
    options = {ours: given[theirs] for theirs, ours in GQA_OPTIONS.items() if theirs in given}
    if "sinks" in options:
        options["sinks"] = options["sinks"].float()
    rows = {"k_cache": key.transpose(1, 2), "v_cache": value.transpose(1, 2)}
    return current.attend("verify_attn_gqa", q, rows, {"scale": scaling, **options}), None


AttentionInterface.register(IMPLEMENTATION, _attention)


class TargetModel:
    def __init__(
        self,
        model: Any,
        cache: PagedCache,
        states: RecurrentStates | None,
        drafter: BlockDrafter | None,
        longest: int,
    ) -> None:
        self._model, self._cache, self._states = model, cache, states
        self._drafter, self._latent_layers = drafter, latent_layers(model)
        # The layers whose cache in transformers' `generate` would drop keys of the longest request.
        self._kept_keys = {
            index: layer.sliding_window
            for index, layer in enumerate(DynamicCache(config=model.config).layers)
            if getattr(layer, "sliding_window", longest) < longest - 1
        }
        self._stand_ins = {}  # copies that share a recurrent module's weights and hooks
        for name, module in model.named_modules():
            if states and module in states.modules:
                self._stand_ins[name] = copy.copy(module)
                self._stand_ins[name].forward = partial(_recurrent, states, module)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        """Cache the prompts. A chunk is a tree that happens to be a chain."""
        lengths = np.array([len(prompt) for prompt in prompts])
        tokens = np.zeros((len(prompts), lengths.max()), np.int32)
        tokens[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(prompts)
        size = np.clip(PREFILL_TOKENS // len(prompts), *PREFILL_CHUNK)
        for start in range(0, lengths.max(), size):
            chunk = tokens[:, start : start + size]
            batch, width = chunk.shape
            arrays = {
                "tokens": chunk,
                "positions": np.tile(np.arange(start, start + width), (batch, 1)),
                "prefix_len": np.full(batch, start),
                "visibility": pack_mask(np.tile(np.tri(width, dtype=bool), (batch, 1, 1))),
                "parents": np.tile(np.arange(width) - 1, (batch, 1)),
                "num_nodes": (lengths - start).clip(0, width),
            }
            tensors = {
                name: torch.from_numpy(array.astype(np.int32, order="C")).to(self._model.device)
                for name, array in arrays.items()
            }
            if self._states:
                self._states.allocate(width)
            self.logits(tensors, last_only=True)
            if self._states:
                # A prompt's last token is the first root, which the states must not absorb yet.
                kept = tensors["num_nodes"].new_tensor((lengths - 1 - start).clip(0, width))
                paths = {"accepted_path": tensors["parents"] + 1, "commit_len": kept}
                for op, arguments in self._states.commits().items():
                    run(op, arguments | paths)

    def logits(
        self, trees: Mapping[str, Tensor], observer: Observer | None = None, last_only: bool = False
    ) -> Tensor:
        """Cache the nodes of a `Draft`'s fields and `prefix_len`. Return their [B, N, V] logits."""
        tokens, positions = trees["tokens"], trees["positions"]
        slots = self._cache.slots(trees["prefix_len"], trees["num_nodes"], tokens.shape[1])
        # Releases that run Gemma 2 with sdpa drop its soft cap there.
        capped = text_config(self._model)._attn_implementation != "sdpa"
        current = _Pass(self._cache, slots, trees, observer, capped)
        with self._plugged_in(current):
            output = self._model(
                input_ids=tokens.long(),
                position_ids=positions.long(),
                use_cache=False,
                return_dict=True,
                output_hidden_states=self._drafter is not None,
                logits_to_keep=int(last_only),
            )
        self._check(current)
        if self._drafter:
            self._drafter.absorb(output.hidden_states, positions, slots)
        return output.logits

    def _check(self, done: _Pass) -> None:
        name = type(self._model).__name__
        if done.layers_done != (layers := text_config(self._model).num_hidden_layers):
            raise InputError(
                f"{name} has {layers} layers, but called transformers' "
                f"attention interface {done.layers_done} times"
            )
        for layer, kept in self._kept_keys.items():
            if (window := done.windows.get(layer)) is None or window > kept:
                raise InputError(
                    f"{name}'s config cuts layer {layer}'s cache to {kept} keys, but its attention "
                    "has no such window: set sliding_window and attention_chunk_size to None"
                )

    @contextmanager
    def _plugged_in(self, current: _Pass) -> Iterator[None]:
        """Switch the model to kdtr's ops for one pass only: a drafter may use it too."""
        model, config = self._model, text_config(self._model)
        with ExitStack() as undo:
            undo.callback(_current.reset, _current.set(current))
            undo.enter_context(model.base_model.register_forward_pre_hook(_check_thread))
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = IMPLEMENTATION
            for layer in self._latent_layers:
                layer.expand_kv = _unexpanded
                undo.callback(delattr, layer, "expand_kv")
            for name, stand_in in self._stand_ins.items():
                undo.callback(model.set_submodule, name, model.get_submodule(name))
                model.set_submodule(name, stand_in)
            yield
