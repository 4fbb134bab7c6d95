"""The backend `kdtr`: verify passes run kdtr's attention, and other passes SGLang's Triton kernels.

Under the CPU engine all passes run the references, since SGLang's own attention there knows no
sinks, soft caps, scales or window pool.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from torch import Tensor

import kdtr.torch as ops
from kdtr.errors import InputError
from kdtr.results import Attention, Tree
from kdtr.sglang.algorithm import BACKEND
from kdtr.sglang.caches import Caches, Pages
from kdtr.sglang.support import refuse_unserved_attention
from kdtr.spec.masks import pack_mask
from kdtr.torch.blocks import with_later_keys


@dataclass
class TreeInput(DFlashVerifyInput):
    """The `spec_info` of a pass over trees. Any other verify pass is over a block."""

    tree: Tree[Tensor] = field(kw_only=True)
    state_slots: Tensor | None = None
    activations: list[list[Tensor]] = field(default_factory=list)  # which recurrent layers add to


def _block_mask(like: Tensor, batch: int, nodes: int, causal: bool) -> tuple[Tensor, Tensor]:
    """`visibility` and `num_nodes`."""
    visible = np.tri(nodes, k=0 if causal else nodes, dtype=np.bool_)
    words = like.new_tensor(pack_mask(visible).view(np.int32))
    return words.repeat(batch, 1, 1), words.new_full([batch], nodes)


def _refuse_options(options: dict[str, Any]) -> None:
    if unserved := [name for name, value in options.items() if value is not None]:
        raise InputError(f"kdtr's attention does not serve this model's {unserved[0]}")


class _VerifyAttention:
    """Comes before one of SGLang's backends. A verify pass needs none of that one's metadata,
    since the kernels plan their work on the device."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)  # type: ignore[call-arg]
        self._is_mla, self._caches = runner.use_mla_backend, Caches(runner)
        self._block_masks: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        windows = (each.sliding_window_size for each in self._caches.window_layers)
        self._behind = max(windows, default=0)

    def init_forward_metadata(self, batch: Any) -> None:
        if not batch.forward_mode.is_target_verify():
            super().init_forward_metadata(batch)  # type: ignore[misc]

    def init_forward_metadata_out_graph(self, batch: Any, in_capture: bool = False) -> None:
        if not batch.forward_mode.is_target_verify():
            super().init_forward_metadata_out_graph(batch, in_capture)  # type: ignore[misc]

    def init_forward_metadata_in_graph(self, batch: Any) -> None:
        if not batch.forward_mode.is_target_verify():
            super().init_forward_metadata_in_graph(batch)  # type: ignore[misc]

    def get_fused_kv_write_buffers(self, layer: Any, batch: Any) -> Any:
        if batch.forward_mode.is_target_verify():
            return None
        return super().get_fused_kv_write_buffers(layer, batch)  # type: ignore[misc]

    def shared_read_ends(self, mode: Any) -> Any:
        """Every layer reads `req_to_token`, so the scheduler must not write it until the end."""
        if mode.is_target_verify():
            return SharedReadEnds.UNKNOWN
        return super().shared_read_ends(mode)  # type: ignore[misc]

    def _kept_block_mask(self, batch: int, nodes: int, causal: bool) -> tuple[Tensor, ...]:
        """Made once for the largest batch, because graphs keep its address."""
        if (nodes, causal) not in self._block_masks:
            table = self._caches.table
            most = max(batch, len(table))
            self._block_masks[nodes, causal] = _block_mask(table, most, nodes, causal)
        return tuple(each[:batch] for each in self._block_masks[nodes, causal])

    def _locate(
        self, layer: Any, rows: Tensor, prefix_len: Tensor, slots: Tensor, reuse: bool = False
    ) -> tuple[Pages, Any]:
        """The requests' pages and the new tokens' slots, in the layer's pool. With `reuse`, a
        pass's first window layer works them out for the others."""
        caches = self._caches
        if layer not in caches.window_layers:
            return caches.pages(rows, prefix_len), slots
        if not reuse or layer is caches.window_layers[0]:
            pages = caches.window_pages(rows, prefix_len, len(slots) // len(rows), self._behind)
            self._in_window_pool = pages, caches.window_slots(slots)
        return self._in_window_pool

    def _attend(
        self, q: Tensor, layer: Any, pages: Pages, mask: tuple[Tensor, ...], sinks: Tensor | None
    ) -> Attention[Tensor]:
        options: dict[str, Any] = self._caches.scales(layer)
        if layer.sliding_window_size > 0:  # SGLang's count leaves out the token itself
            options["window"] = layer.sliding_window_size + 1
        attend = ops.verify_attn_mla if self._is_mla else ops.verify_attn_gqa
        return attend(
            *(q, *self._caches.tensors(layer), pages.page_table, pages.prefix_len, *mask),
            scale=layer.scaling,
            v_dim=layer.v_head_dim,
            softcap=layer.logit_cap or None,
            sinks=None if sinks is None else sinks.float(),
            request_rows=pages.request_rows,
            **options,
        )

    def forward_extend(
        self,
        q: Any,
        k: Any,
        v: Any,
        layer: Any,
        batch: Any,
        save_kv_cache: bool = True,
        **more: Any,
    ) -> Any:
        if not batch.forward_mode.is_target_verify():
            return super().forward_extend(q, k, v, layer, batch, save_kv_cache, **more)  # type: ignore[misc]
        sinks, info = more.pop("sinks", None), batch.spec_info
        _refuse_options(more)
        requests = batch.req_pool_indices, batch.seq_lens, batch.out_cache_loc
        pages, slots = self._locate(layer, *requests, reuse=True)
        if save_kv_cache:
            self._caches.store(layer, slots, k, v)
        q = q.reshape(batch.batch_size, -1, layer.tp_q_head_num, layer.qk_head_dim)
        sees_ahead, window = (
            layer.attn_type == AttentionType.ENCODER_ONLY,
            layer.sliding_window_size,
        )
        if isinstance(info, TreeInput):
            mask: tuple[Tensor, ...] = info.tree.visibility, info.tree.num_nodes
        else:
            mask = self._kept_block_mask(len(q), q.shape[1], window > 0 or not sees_ahead)
        seen = self._attend(q, layer, pages, mask, sinks)
        output = seen.output
        if sees_ahead and window > 0:  # which that mask has left out
            k, v = (each.unflatten(0, q.shape[:2]) for each in (k, v))
            output = with_later_keys(seen, q, k, v, window + 1, layer.scaling)
        return output.flatten(0, 1).flatten(1)


class _HostPrefill(AttentionBackend):
    """A request's new tokens are a chain."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool

    def init_forward_metadata(self, batch: Any) -> None:
        pass

    def forward_extend(
        self,
        q: Any,
        k: Any,
        v: Any,
        layer: Any,
        batch: Any,
        save_kv_cache: bool = True,
        **more: Any,
    ) -> Any:
        sinks, outputs, start = more.pop("sinks", None), [], 0
        _refuse_options(more)
        q = q.reshape(1, -1, layer.tp_q_head_num, layer.qk_head_dim)
        is_decode = batch.forward_mode.is_decode()
        for b, count in enumerate([1] * q.shape[1] if is_decode else batch.extend_seq_lens_cpu):
            own, start = slice(start, start + count), start + count
            rows, prefix_len = batch.req_pool_indices[b, None], batch.seq_lens[b, None] - count
            pages, slots = self._locate(layer, rows, prefix_len, batch.out_cache_loc[own])
            if save_kv_cache:
                self._caches.store(layer, slots, k[own], v[own])
            mask = _block_mask(self._caches.table, 1, count, causal=True)
            outputs.append(self._attend(q[:, own], layer, pages, mask, sinks).output[0])
        return torch.cat(outputs).flatten(1)

    forward_decode = forward_extend


def attention_backend(runner: Any) -> Any:
    caches = Caches(runner)
    caches.settle_scales()
    is_scaled = any(set(caches.scales(each).values()) - {1} for each in caches.layers)
    refuse_unserved_attention(runner, caches.layers, is_scaled)
    # On Blackwell cards, SGLang lists the backends that a hybrid model may run with.
    runner.prefill_attention_backend_str = runner.decode_attention_backend_str = "triton"
    if runner.use_mla_backend and (runner.device == "cpu" or is_scaled):
        # Only the absorbed form has a reference, and SGLang's other form stores rows unscaled.
        from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

        handlers.AttentionBackendRegistry.register(
            BACKEND, lambda *_: handlers.AttnForwardMethod.MLA
        )
    if runner.device == "cpu":
        prefill: type = _HostPrefill
    else:
        from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

        prefill = TritonAttnBackend
    return type("KdtrAttnBackend", (_VerifyAttention, prefill), {})(runner)
