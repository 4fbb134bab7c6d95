"""The names `DDTREE` and `kdtr` among SGLang's flags, and the other flags that they go with."""

import json
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention import attention_registry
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
            "enable_linear_replayssm",
            "enable_linear_replayssm_spec",
            "enable_lora",
            "lora_paths",
            "enable_memory_saver",
            "enable_multimodal",
            "enable_nvidia_megakernel",
            "enable_page_major_kv_layout",
            "enable_return_aux_hidden_states",
            "enable_return_hidden_states",
            "enable_return_routed_experts",
            "enable_torch_compile",
            "enable_two_batch_overlap",
            "enable_unified_memory",
            "enable_watermark",
            "encoder_only",
            "kt_weight_path",
            "language_only",
            "moe_dense_tp_size",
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
        for value, advice in (
            (given_value(args, name), ": leave that flag out"),
            (getattr(args, name), ", which SGLang sets for this model or for another flag"),
        ):
            if value and value not in served:
                flag = f"--{name.replace('_', '-')}" + f" {value}" * (value is not True)
                raise InputError(f"{ALGORITHM} does not serve {flag}{advice}")
    if args.speculative_draft_model_path is None:
        raise InputError(f"{ALGORITHM} needs a DFlash model in --speculative-draft-model-path")
    if args.device not in ("cuda", "cpu"):
        raise InputError(
            f"{ALGORITHM} runs on CUDA and on the CPU, not with --device {args.device}"
        )
    if (nodes := args.speculative_num_draft_tokens) is not None and not 2 <= nodes <= MOST_NODES:
        raise InputError(
            f"--speculative-num-draft-tokens counts a tree's nodes, root included: it must be from "
            f"2 to {MOST_NODES}, not {nodes}"
        )


class DDTree(CustomSpecAlgo):
    """To the scheduler it is DFLASH, whose drafter, draft cache and prefill it shares."""

    def _yes(self) -> bool:
        return True

    is_dflash = is_dflash_family = uses_block_verify = _yes
    supports_target_verify_for_draft = supports_sampling_barrier = _yes
    supports_prefill_shared_read_done = _yes

    def handle_server_args(self, args: Any) -> None:
        _refuse_unserved_flags(args)
        args.speculative_draft_attention_backend = BACKEND
        args.speculative_num_steps = args.speculative_eagle_topk = 1
        args.max_running_requests = args.max_running_requests or DEFAULT_RUNNING_REQUESTS
        if args.speculative_dflash_block_size is None:
            args.speculative_dflash_block_size = draft_block_size(args)
        # SGLang's accept rate divides by this, and no step keeps more than the block.
        args.speculative_num_draft_tokens = (
            args.speculative_num_draft_tokens or args.speculative_dflash_block_size
        )

    def resolve_max_speculative_num_draft_tokens(self, server_args: Any) -> int:
        """The slots that the scheduler reserves: for the largest tree, and for the block."""
        from kdtr.sglang.private import given_value

        nodes = given_value(server_args, "speculative_num_draft_tokens") or MOST_CHOSEN_NODES
        return int(max(nodes, resolving_view(server_args).speculative_dflash_block_size))


def _is_ddtree(args: Any) -> bool:
    return (resolving_view(args).speculative_algorithm or "").upper() == ALGORITHM


def _choose_backend_and_text(args: Any, step: Callable[[Any], None]) -> None:
    """Before SGLang reads the model's config. It then refuses any request with an image."""
    if _is_ddtree(args):
        declare_resolution(args, BACKEND, attention_backend=BACKEND, language_model_only=True)
    step(args)


def _adjust_as_for_triton(args: Any, step: Callable[[Any], None]) -> None:
    """Some models, such as gpt-oss, list the backends that they take. Ours prefills on Triton's."""
    if resolving_view(args).attention_backend != BACKEND:
        return step(args)
    declare_resolution(args, BACKEND, attention_backend="triton")
    step(args)
    return declare_resolution(args, BACKEND, attention_backend=BACKEND)


def _let_any_model_be_text_only(args: Any, step: Callable[[Any], None]) -> None:
    """SGLang lists the models that then load no encoder. The others load one, and never run it."""
    if not _is_ddtree(args):
        return step(args)
    declare_resolution(args, BACKEND, language_model_only=False)
    step(args)
    return declare_resolution(args, BACKEND, language_model_only=True)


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
    attention_registry.register_attention_backend(BACKEND)(_backend)
    register_resolution_hook("handle_missing_default_values")(_choose_backend_and_text)
    register_resolution_hook("handle_model_specific_adjustments")(_adjust_as_for_triton)
    register_resolution_hook("handle_encoder_disaggregation")(_let_any_model_be_text_only)
