"""SGLang's KV pools, as kdtr's ops take them: pages of one token, which `req_to_token` lists.

Window layers may have a smaller pool of their own, to which SGLang maps the slots in a window.
"""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, layer_window_locs
from torch import Tensor

import kdtr.torch as ops
from kdtr.results import Acceptance

FP8_TYPES = torch.float8_e4m3fn, torch.float8_e5m2


class Pages(NamedTuple):
    """The ops' arguments that locate each request's keys."""

    page_table: Tensor
    prefix_len: Tensor
    request_rows: Tensor | None = None


class Caches:
    def __init__(self, runner: Any) -> None:
        self._runner, self._pool = runner, runner.token_to_kv_pool
        self._router, self.table = self._pool.layer_router, runner.req_to_token_pool.req_to_token
        self.layers = [each for each in runner.model.modules() if isinstance(each, RadixAttention)]
        self.window_layers = [
            each
            for each in self.layers
            if self._router.plays(each.layer_id, IdSpaceKind.SLIDING_WINDOW)
        ]
        self.is_fp8 = self._pool.dtype in FP8_TYPES

    def tensors(self, layer: Any) -> list[Tensor]:
        """The latent cache, or the keys and the values, as [pages, 1, ...]."""
        own = self._router.read(layer.layer_id)
        if self._runner.use_mla_backend:
            return [own.key()]
        return [own.key()[:, None], own.value()[:, None]]

    def window_slots(self, slots: Tensor) -> Tensor:
        return self._runner.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)

    def pages(self, rows: Tensor, prefix_len: Tensor) -> Pages:
        return Pages(self.table, prefix_len, rows)

    def window_pages(self, rows: Tensor, prefix_len: Tensor, nodes: int, behind: int) -> Pages:
        """The window pool's table, from `behind` tokens before the root. The keys are already
        rotated, so that a request may start there, and the table stays short."""
        last = self.table.shape[1] - 1
        kept = prefix_len.clamp(max=behind)
        columns = torch.arange(min(behind, last) + nodes, device=rows.device)
        positions = ((prefix_len - kept)[:, None] + columns).clamp(max=last)
        return Pages(self.window_slots(self.table[rows[:, None], positions].long()), kept)

    def settle_scales(self) -> None:
        """Leave each layer the scales that its cache really has, for SGLang's prefill reads them
        too. A 16-bit cache has none, and a latent row has one for both of its uses."""
        for layer in self.layers:
            if layer.k_scale is not None:
                if not self.is_fp8:
                    layer.k_scale_float = layer.v_scale_float = 1.0
                elif self._runner.use_mla_backend:
                    layer.v_scale_float = layer.k_scale_float
                layer.k_scale.data.fill_(layer.k_scale_float)
                layer.v_scale.data.fill_(layer.v_scale_float)

    def scales(self, layer: Any) -> dict[str, float]:
        scales = {"k_scale": layer.k_scale_float or 1.0, "v_scale": layer.v_scale_float or 1.0}
        return scales if self.is_fp8 else {}

    def store(self, layer: Any, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """`slots` are those of the layer's own pool."""
        if self.is_fp8:  # beyond its range a value would become NaN, and spoil the whole tree
            most = torch.finfo(self._pool.dtype).max
            k, v = (
                (each if scale == 1 else each / scale).clamp(-most, most)
                for each, scale in zip((k, v), self.scales(layer).values(), strict=True)
            )
        window = layer_window_locs(self._pool, layer.layer_id, slots)
        own = self._router.layer(layer.layer_id)
        own.store(layer, KVWriteLoc(slots, window_locs=window, physical=True), k, v)

    def compact(self, rows: Tensor, prefix_len: Tensor, walk: Acceptance[Tensor]) -> None:
        paths = {"accepted_path": walk.accepted_path, "commit_len": walk.commit_len}
        others = [each for each in self.layers if each not in self.window_layers]
        groups = [(others, self.pages(rows, prefix_len))] if others else []
        if self.window_layers:
            nodes = walk.accepted_path.shape[1]
            groups.append((self.window_layers, self.window_pages(rows, prefix_len, nodes, 0)))
        for layers, pages in groups:
            distinct = {each.layer_id: each for each in layers}.values()  # some share a cache
            tensors = [tensor for each in distinct for tensor in self.tensors(each)]
            ops.kv_compact(tensors, **pages._asdict(), **paths)
