"""DFlash, the block diffusion drafter that DDTree is defined on.

Its layers attend to the target's hidden states of the prefix, and to a block: the root, followed by
mask tokens. A token's key and value depend only on its hidden states and its position. So they are
cached for every node, like those of further target layers, and `kv_compact` keeps the path.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen3.modeling_qwen3 import rotate_half

from kdtr.decode.backends import run
from kdtr.decode.batch import State
from kdtr.decode.cache import PagedCache
from kdtr.decode.support import text_config
from kdtr.errors import InputError
from kdtr.spec.limits import MAX_DEPTH
from kdtr.spec.masks import pack_mask
from kdtr.spec.values import integer
from kdtr.torch.blocks import with_later_keys

Rotary = tuple[Tensor, Tensor]  # the cosines and sines of RoPE, each [B, N, C]


class DFlashDrafter:
    """A drafter for `generate`, from a `DFlashDraftModel` or `DFlash2DraftModel` of `dflash`.

    It holds no state between calls of `generate`, and leaves the model as it was.
    """

    def __init__(self, draft_model: Any) -> None:
        if not all(hasattr(draft_model, name) for name in ("target_layer_ids", "compute_logits")):
            raise InputError(
                "draft_model must be a DFlashDraftModel or DFlash2DraftModel of the dflash "
                f"package, not {type(draft_model).__name__}"
            )
        integer("the draft model's block_size", draft_model.block_size, 1, MAX_DEPTH + 1)
        self.model = draft_model


def check_pair(draft: Any, target: Any) -> None:
    ours, theirs = draft.config, text_config(target)
    for name, expected, found in (
        ("hidden size", ours.hidden_size, theirs.hidden_size),
        ("layer count", ours.num_target_layers, theirs.num_hidden_layers),
        ("vocabulary", ours.vocab_size, theirs.vocab_size),
        ("type", draft.dtype, target.dtype),
        ("device", draft.device, target.device),
    ):
        if expected != found:
            raise InputError(f"the draft model needs a target of {name} {expected}, not {found}")
    integer("the draft model's mask_token_id", draft.mask_token_id, 0, theirs.vocab_size - 1)
    for layer in draft.target_layer_ids:
        integer("each of target_layer_ids", layer, 0, theirs.num_hidden_layers - 1)


class BlockDrafter:
    """A DFlash model at work on one batch. Nothing here waits for the GPU."""

    def __init__(self, model: Any, target: Any, cache: PagedCache) -> None:
        self._model, self._target, self._cache = model, target, cache
        self._attentions = [layer.self_attn for layer in model.layers]
        self._offsets = torch.arange(model.block_size, device=model.device)
        shape = len(cache.page_table), model.block_size, model.block_size
        chain = np.broadcast_to(np.tri(model.block_size, dtype=bool), shape)
        self._chain, self._whole_block = (
            torch.from_numpy(pack_mask(each).view(np.int32)).to(model.device)
            for each in (chain, np.ones(shape, bool))
        )

    def absorb(self, hidden_states: Sequence[Tensor], positions: Tensor, slots: Tensor) -> None:
        """Cache the nodes of a target's pass. The first of `hidden_states` is the embedding."""
        model = self._model
        features = torch.cat([hidden_states[i + 1] for i in model.target_layer_ids], dim=-1)
        context = model.hidden_norm(model.fc(features))
        rotary = model.rotary_emb(context, positions)
        for attention in self._attentions:
            self._cache.write(attention, slots, _keys_and_values(attention, context, rotary))

    def propose(self, state: State) -> dict[str, Tensor]:
        """`draft_logits`, or for DFlash 2 the `edge_log_probs` and `top_token_ids` of a lattice."""
        model, root = self._model, state.root_token.long()
        tokens = torch.where(self._offsets == 0, root[:, None], model.mask_token_id)
        # The raw rows: some targets' embedding modules scale them.
        hidden = self._target.get_input_embeddings().weight[tokens] * _embedding_scale(model.config)
        rotary = model.rotary_emb(hidden, state.prefix_len[:, None] + self._offsets)
        num_nodes = (state.max_commit > 0).int() * model.block_size
        slots = self._cache.slots(state.prefix_len, num_nodes, model.block_size)
        requests = {"prefix_len": state.prefix_len, "num_nodes": num_nodes}
        for layer in map(copy.copy, model.layers):  # each copy shares its layer's weights
            attention = partial(self._attend, layer.self_attn, rotary, slots, requests)
            vars(layer)["self_attn"] = attention
            hidden = layer(hidden_states=hidden)
        hidden = model.norm(hidden[:, 1:])
        logits = model.compute_logits(hidden, self._target.get_output_embeddings())
        if selector := getattr(model, "candidate_selector", None):
            return _lattice(selector, hidden, logits, root)
        return {"draft_logits": logits}

    def _attend(
        self,
        attention: Any,
        rotary: Rotary,
        slots: Tensor,
        requests: dict[str, Tensor],
        hidden_states: Tensor,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """In place of an attention module."""
        q = _rotated(attention.q_norm(_heads(attention, attention.q_proj(hidden_states))), rotary)
        rows = _keys_and_values(attention, hidden_states, rotary)
        window, scale = attention.sliding_window, attention.scaling
        # The op measures a window from a node's depth, which only a chain's mask gives it.
        causal = attention.is_causal or window is not None
        arguments = {
            "q": q,
            **self._cache.write(attention, slots, rows),
            "page_table": self._cache.page_table,
            **requests,
            "visibility": self._chain if causal else self._whole_block,
            "scale": scale,
            "window": window,
        }
        seen = run("verify_attn_gqa", arguments)
        output = seen.output
        if causal and not attention.is_causal:
            output = with_later_keys(seen, q, rows["k_cache"], rows["v_cache"], window, scale)
        return attention.o_proj(output.flatten(2)), None


def _embedding_scale(config: Any) -> float:
    name = "input_embedding_scale"
    return float(getattr(config, "dflash_config", {}).get(name, getattr(config, name, 1)))


def _heads(attention: Any, projected: Tensor) -> Tensor:
    return projected.unflatten(-1, (-1, attention.head_dim))


def _rotated(heads: Tensor, rotary: Rotary) -> Tensor:
    cos, sin = (each[:, :, None] for each in rotary)
    return heads * cos + rotate_half(heads) * sin


def _keys_and_values(attention: Any, hidden: Tensor, rotary: Rotary) -> dict[str, Tensor]:
    keys = _rotated(attention.k_norm(_heads(attention, attention.k_proj(hidden))), rotary)
    return {"k_cache": keys, "v_cache": _heads(attention, attention.v_proj(hidden))}


def _lattice(selector: Any, hidden: Tensor, logits: Tensor, root: Tensor) -> dict[str, Tensor]:
    """The selector's distribution over each row's candidates, after each one of the row before."""
    unary, candidates = logits.topk(selector.top_k)
    roots = root[:, None, None].expand(-1, 1, selector.top_k)
    before = selector.predecessor_codebook(torch.cat([roots, candidates], dim=1)[:, :-1])
    before = before * selector.hidden_projection(hidden)[:, :, None]
    scores = unary[:, :, None] + before @ selector.successor_codebook(candidates).mT
    return {"edge_log_probs": scores.float().log_softmax(-1), "top_token_ids": candidates.int()}
