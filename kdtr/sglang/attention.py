"""The backend `kdtr`: verify passes run kdtr's attention, and other passes one of SGLang's.

SGLang's pools serve as they are: `req_to_token` is a page table whose pages hold one token.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.layers.attention.base_attn_backend import SharedReadEnds
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.speculative.dflash_info import DFlashVerifyInput

import kdtr.torch as ops
from kdtr.errors import InputError
from kdtr.sglang.algorithm import ALGORITHM, BACKEND
from kdtr.spec.masks import pack_mask


@dataclass
class TreeInput(DFlashVerifyInput):
    """The `spec_info` of a pass over trees. Any other verify pass is over a block."""

    visibility: torch.Tensor = None
    num_nodes: torch.Tensor = None


def attention_layers(runner: Any) -> list[Any]:
    return [each for each in runner.model.modules() if isinstance(each, RadixAttention)]


def layer_caches(runner: Any, layer_id: int) -> list[torch.Tensor]:
    """The latent cache, or the keys and the values, as [pages, 1, ...]."""
    pool = runner.token_to_kv_pool.layer_router.read(layer_id)
    return [pool.key()] if runner.use_mla_backend else [pool.key()[:, None], pool.value()[:, None]]


def _refuse_unserved_model(runner: Any) -> None:
    config, pool, layers = runner.model_config, runner.token_to_kv_pool, attention_layers(runner)
    algorithm = runner.spec_algorithm.name
    unserved = {
        f"--speculative-algorithm {algorithm}": algorithm not in ("NONE", "DFLASH", ALGORITHM),
        "recurrent layers": mambaish_config(config) is not None,
        "a multimodal model": config.is_multimodal,
        "cross-attention": config.is_encoder_decoder,
        "sliding windows": any(layer.sliding_window_size > 0 for layer in layers),
        "chunked attention": any(layer.use_irope for layer in layers),
        "attention sinks": any("sink" in name for name, _ in runner.model.named_parameters()),
        "an attention temperature": any(layer.xai_temperature_len > 0 for layer in layers),
        f"a KV cache of {pool.dtype}": pool.dtype != runner.dtype,
        f"a {type(pool).__name__}": type(pool) not in (MHATokenToKVPool, MLATokenToKVPool),
    }
    if found := next((name for name, holds in unserved.items() if holds), None):
        model = "drafter" if runner.is_draft_worker else "model"
        raise InputError(f"kdtr's attention does not serve {found}, which this {model} runs with")


class _VerifyAttention:
    """Comes before one of SGLang's backends. A verify pass needs none of that one's metadata,
    since the kernels plan their work on the device."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)  # type: ignore[call-arg]
        self._runner, self._table = runner, runner.req_to_token_pool.req_to_token
        self._block_masks: dict[tuple[int, bool], tuple[torch.Tensor, torch.Tensor]] = {}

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

    def _block_mask(self, batch: int, nodes: int, causal: bool) -> tuple[torch.Tensor, ...]:
        """Made once for the largest batch, because graphs keep its address."""
        if (nodes, causal) not in self._block_masks:
            most = max(batch, len(self._table))
            visible = np.tri(nodes, k=0 if causal else nodes, dtype=np.bool_)
            words = self._table.new_tensor(pack_mask(visible).view(np.int32))
            self._block_masks[nodes, causal] = (
                words.repeat(most, 1, 1),
                words.new_full([most], nodes),
            )
        return tuple(each[:batch] for each in self._block_masks[nodes, causal])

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
        if unserved := [name for name, value in more.items() if value is not None]:
            raise InputError(f"kdtr's attention does not serve this model's {unserved[0]}")
        if save_kv_cache:
            pool = self._runner.token_to_kv_pool.layer_router.layer(layer.layer_id)
            pool.store(layer, KVWriteLoc.for_batch(batch), k, v)
        q = q.reshape(batch.batch_size, -1, layer.tp_q_head_num, layer.qk_head_dim)
        if isinstance(batch.spec_info, TreeInput):
            mask: tuple[Any, ...] = batch.spec_info.visibility, batch.spec_info.num_nodes
        else:
            causal = layer.attn_type != AttentionType.ENCODER_ONLY
            mask = self._block_mask(len(q), q.shape[1], causal)
        attend = ops.verify_attn_mla if self._runner.use_mla_backend else ops.verify_attn_gqa
        attended = attend(
            *(q, *layer_caches(self._runner, layer.layer_id), self._table, batch.seq_lens, *mask),
            scale=layer.scaling,
            v_dim=layer.v_head_dim,
            softcap=layer.logit_cap or None,
            request_rows=batch.req_pool_indices,
        )
        return attended.output.flatten(0, 1).flatten(1)


def attention_backend(runner: Any) -> Any:
    _refuse_unserved_model(runner)
    if runner.device == "cpu":
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Base

        if runner.use_mla_backend:  # that backend has only the absorbed form
            from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

            handlers.AttentionBackendRegistry.register(
                BACKEND, lambda *_: handlers.AttnForwardMethod.MLA
            )
    else:
        from sglang.srt.layers.attention.triton_backend import TritonAttnBackend as Base
    return type("KdtrAttnBackend", (_VerifyAttention, Base), {})(runner)
