"""FlashAttention-3, as vllm 0.22.0 builds it. Its operators are called directly, for `pack_gqa`."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.peers.attention import NotApplicableError, PeerInputs
from benchmarks.peers.cascade import Unmasked, bound_and_cascade

SPLITS = 1, 2, 3, 4, 6, 8, 16, 32, 64  # each is a limit, within which the planner chooses
MOST_GQA_SIZE = 256

_package = Path(next(iter(find_spec("vllm").submodule_search_locations)))
torch.ops.load_library(_package / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so")
fa3 = torch.ops._vllm_fa3_C


def _planned(inputs: PeerInputs, end: int, splits: int) -> Callable[[], tuple[Tensor, Tensor]]:
    q, keys, q_v = inputs.q.flatten(0, 1).to(inputs.keys.dtype), inputs.keys, None
    if inputs.is_mla:  # the channels that are also values are scored apart, against `q_v`
        cut = inputs.value_size
        q_v, q, keys = q[..., :cut], q[..., cut:], keys[..., cut:]
    offsets = torch.arange(inputs.batch + 1, dtype=torch.int32, device="cuda") * inputs.nodes
    shared = {
        "max_seqlen_q": inputs.nodes,
        "max_seqlen_k": end - inputs.first,
        "cu_seqlens_q": offsets,
        "seqused_k": inputs.for_each_request(end - inputs.first),
        **dict.fromkeys(("cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "leftpad_k")),
        "is_causal": False,
        "window_size_left": -1,
        "window_size_right": -1,
        "num_splits": splits,
        "pack_gqa": True,
        "sm_margin": 0,
    }
    plan = fa3.get_scheduler_metadata(
        batch_size=inputs.batch,
        num_heads=inputs.heads,
        num_heads_k=inputs.kv_heads,
        headdim=q.shape[-1],
        headdim_v=inputs.value_size,
        qkv_dtype=q.dtype,
        page_size=inputs.page_size,
        max_seqlen_k_new=0,
        has_softcap=False,
        **shared,
    )
    descale = None
    if inputs.is_fp8:
        descale = torch.full((inputs.batch, inputs.kv_heads), inputs.cache_scale, device="cuda")
    unused = "k_new v_new out kv_batch_idx rotary_cos rotary_sin seqlens_rotary q_descale s_aux"
    forward = partial(
        fa3.fwd,
        q=q,
        k=keys,
        v=inputs.values,
        q_v=q_v,
        page_table=inputs.arguments["page_table"][:, inputs.first_page :].contiguous(),
        k_descale=descale,
        v_descale=descale,
        softmax_scale=inputs.scale,
        softcap=0.0,
        is_rotary_interleaved=True,
        scheduler_metadata=plan,
        cp_world_size=1,
        cp_rank=0,
        cp_tot_seqused_k=None,
        **dict.fromkeys(unused.split()),
        **shared,
    )

    def call() -> tuple[Tensor, Tensor]:
        output, lse, *_ = forward()
        requests = inputs.batch, inputs.nodes
        return output.unflatten(0, requests), lse.mT.unflatten(0, requests)

    return call


def _settings(inputs: PeerInputs) -> list[Unmasked]:
    if inputs.is_fp8 if inputs.is_mla else inputs.key_size > MOST_GQA_SIZE:
        raise NotApplicableError
    # More splits than that would only be partial results to allocate.
    most = 2 * torch.cuda.get_device_properties().multi_processor_count // inputs.batch
    return [partial(_planned, splits=n) for n in SPLITS if n * inputs.kv_heads <= most or n <= 4]


PEERS = dict.fromkeys(
    ("verify_attn_mla", "verify_attn_gqa"), bound_and_cascade("FlashAttention-3", _settings)
)
