"""The names `DDTREE` and `kdtr` among SGLang's flags, and the other flags that they go with."""

import json
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from kdtr.errors import InputError

ALGORITHM, BACKEND = "DDTREE", "kdtr"
MOST_CHOSEN_NODES, MOST_NODES = 128, 1025
DEFAULT_BLOCK, DEFAULT_RUNNING_REQUESTS = 16, 48  # as under DFLASH

# The attention that `kdtr` leaves prefill to, and so the backends that a user may also name.
PREFILL_BACKENDS = BACKEND, "triton", "torch_native", "intel_amx"
# Flags that are served only with one of these values, or left unset.
SERVED_VALUES: dict[str, tuple[object, ...]] = {
    "attention_backend": PREFILL_BACKENDS,
    "speculative_draft_attention_backend": PREFILL_BACKENDS,
    "disaggregation_mode": ("null",),
    "moe_a2a_backend": ("none",),
    **dict.fromkeys(
        ["pp_size", "ep_size", "dcp_size", "attn_cp_size", "attn_dp_size", "lm_head_vp_size"], (1,)
    ),
    **dict.fromkeys(
        [
            "prefill_attention_backend",
            "decode_attention_backend",
            "enable_attn_tp_input_scattered",
            "enable_deterministic_inference",
            "enable_eplb",
            "enable_hierarchical_cache",
            "enable_hisparse",
            "enable_kv_cache_sharding",
            "enable_layernorm_sp",
            "enable_lora",
            "lora_paths",
            "enable_memory_saver",
            "enable_nvidia_megakernel",
            "enable_page_major_kv_layout",
            "enable_return_hidden_states",
            "enable_return_routed_experts",
            "enable_torch_compile",
            "enable_two_batch_overlap",
            "enable_unified_memory",
            "enable_watermark",
            "speculative_dflash_draft_kv_ring",
            "speculative_draft_window_size",
        ],
        (),
    ),
}


def draft_block_size(args: Any) -> int:
    """The positions that the drafter fills in one pass, the root included."""
    from sglang.srt.hf_transformers import get_config
    from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config

    config = get_config(
        args.speculative_draft_model_path,
        trust_remote_code=args.trust_remote_code,
        revision=args.speculative_draft_model_revision,
        model_override_args=json.loads(args.json_model_override_args),
    )
    parsed = parse_dflash_draft_config(draft_hf_config=config)
    return int(parsed.resolve_block_size(default=DEFAULT_BLOCK))


def _refuse_unserved_flags(args: Any) -> None:
    from kdtr.sglang.private import given_value

    for name, served in SERVED_VALUES.items():
        if (value := given_value(args, name)) and value not in served:
            flag = f"--{name.replace('_', '-')}" + f" {value}" * (value is not True)
            raise InputError(f"{ALGORITHM} does not serve {flag}: leave that flag out")
    if args.speculative_draft_model_path is None:
        raise InputError(f"{ALGORITHM} needs a DFlash model in --speculative-draft-model-path")
    if args.device not in ("cuda", "cpu"):
        raise InputError(
            f"{ALGORITHM} runs on CUDA and on the CPU, not with --device {args.device}"
        )
    if not 2 <= args.speculative_num_draft_tokens <= MOST_NODES:
        raise InputError(
            f"--speculative-num-draft-tokens counts a tree's nodes, root included: it must be from "
            f"2 to {MOST_NODES}, not {args.speculative_num_draft_tokens}"
        )


class DDTree(CustomSpecAlgo):
    """To the scheduler it is DFLASH, whose drafter, draft cache and prefill it shares."""

    def _yes(self) -> bool:
        return True

    is_dflash = is_dflash_family = uses_block_verify = _yes
    supports_target_verify_for_draft = supports_sampling_barrier = _yes
    supports_prefill_shared_read_done = _yes

    def handle_server_args(self, args: Any) -> None:
        if args.speculative_num_draft_tokens is None:  # the scheduler reserves this many slots
            args.speculative_num_draft_tokens = MOST_CHOSEN_NODES
        _refuse_unserved_flags(args)
        args.attention_backend = args.speculative_draft_attention_backend = BACKEND
        args.speculative_num_steps = args.speculative_eagle_topk = 1
        args.max_running_requests = args.max_running_requests or DEFAULT_RUNNING_REQUESTS
        if args.speculative_dflash_block_size is None:
            args.speculative_dflash_block_size = draft_block_size(args)

    def resolve_max_speculative_num_draft_tokens(self, server_args: Any) -> int:
        """The drafter's block needs its slots too, even if the tree is smaller."""
        from sglang.srt.arg_groups.model_override_base import resolving_view

        args = resolving_view(server_args)
        return int(max(args.speculative_num_draft_tokens, args.speculative_dflash_block_size))


def _worker(_: Any) -> Any:
    from kdtr.sglang.worker import DDTreeWorker

    return DDTreeWorker


def _backend(runner: Any) -> Any:
    from kdtr.sglang.attention import attention_backend

    return attention_backend(runner)


def register_names() -> None:
    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=DDTree)(_worker)
    choices.add_attention_backend_choices([BACKEND])
    choices.add_draft_attention_backend_choices([BACKEND])
    register_attention_backend(BACKEND)(_backend)
