"""Refuses at start-up the models and drafters that the plug-in would serve wrongly."""

from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.speculative.dflash_utils import is_dmtp_draft_config
from sglang.srt.utils import cpu_has_amx_support

from kdtr.errors import InputError
from kdtr.sglang.algorithm import ALGORITHM
from kdtr.sglang.caches import FP8_TYPES
from kdtr.spec.limits import MAX_DEPTH, MAX_LATTICE_WIDTH

POOLS = MHATokenToKVPool, MLATokenToKVPool, SWAKVPool, HybridLinearKVPool
HYBRIDS = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"


def _refuse(message: str, unserved: dict[str, Any]) -> None:
    if found := next((name for name, holds in unserved.items() if holds), None):
        raise InputError(message.format(found))


def refuse_unserved_attention(runner: Any, layers: list[Any], is_scaled: bool) -> None:
    pool, algorithm = runner.token_to_kv_pool, runner.spec_algorithm.name
    views = [pool.layer_router.layer(each.layer_id).view for each in layers]
    has_windows = any(each.sliding_window_size > 0 for each in layers)
    shares_caches = any(each.graph_layer_id != each.layer_id for each in layers)
    unserved = {
        f"--speculative-algorithm {algorithm}": algorithm not in ("NONE", "DFLASH", ALGORITHM),
        "cross-attention": runner.model_config.is_encoder_decoder,
        "sliding windows over a latent cache": has_windows and runner.use_mla_backend,
        "chunked attention": any(each.use_irope or each.window_anchor_at_start for each in layers),
        "an attention temperature": any(each.xai_temperature_len > 0 for each in layers),
        f"a KV cache of {pool.dtype}": pool.dtype not in (runner.dtype, *FP8_TYPES),
        "SGLANG_USE_HND_KVCACHE": any(getattr(each, "use_hnd", False) for each in views),
        # Triton's prefill reads such a layer's new keys from the cache, and does not scale them.
        "fp8 scales on a KV cache that layers share": is_scaled and shares_caches,
        **{f"a {type(each).__name__}": type(each) not in POOLS for each in (pool, *views)},
    }
    model = "drafter" if runner.is_draft_worker else "model"
    _refuse(f"kdtr's attention does not serve {{}}, which this {model} runs with", unserved)


def refuse_unserved_hybrid(runner: Any) -> None:
    config = mambaish_config(runner.model_config)
    kind = config.model_type
    _refuse(f"{ALGORITHM} does not serve {{}}", {f"{kind}'s recurrent layers": kind not in HYBRIDS})
    types = config.mamba2_cache_params.dtype
    unserved = {
        "--mamba-ssm-dtype float16": types.temporal == torch.float16,
        "a SGLANG_MAMBA_CONV_DTYPE other than the model's type": types.conv != runner.dtype,
        "weights packed for AMX": runner.device == "cpu" and cpu_has_amx_support(),
    }
    _refuse(f"{ALGORITHM} does not serve recurrent layers with {{}}", unserved)


def refuse_unserved_drafter(worker: Any) -> None:
    model, block = worker.draft_model, worker.block_size
    width = model.draft_config.selector_top_k
    unserved = {
        "a corrector head": worker.has_corrector or model.lilicorr is not None,
        "a Domino head": model.draft_config.is_domino,
        "an MTP head": is_dmtp_draft_config(model.config),
        "an embedding of its own": model.embed_tokens is not None,
        f"a block of {block}": not 2 <= block <= MAX_DEPTH + 1,
        f"a selector_top_k above {MAX_LATTICE_WIDTH}": width > MAX_LATTICE_WIDTH,
    }
    _refuse(f"{ALGORITHM} does not serve a drafter with {{}}", unserved)
