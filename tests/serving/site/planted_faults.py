"""An SGLang plug-in that gives kdtr's the faults named in the file `KDTR_TEST_FAULTS`.

The file is read at each use, so one server without graphs can try them all in turn.
"""

import copy
import dataclasses
import os
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def plant(target, fault):
    def hook(faulty):
        def choose(sound, *args, **kwargs):
            if fault in Path(os.environ["KDTR_TEST_FAULTS"]).read_text().split():
                return faulty(sound, *args, **kwargs)
            return sound(*args, **kwargs)

        HookRegistry.register(target, choose, HookType.AROUND)
        return faulty

    return hook


def register():
    step, processor = "kdtr.sglang.step.Step", "sglang.srt.layers.logits_processor.LogitsProcessor"
    caches, recurrent = "kdtr.sglang.caches.Caches", "kdtr.sglang.recurrent.RecurrentLayers"
    plant(f"{caches}.compact", "no-compaction")(lambda *_: None)

    @plant(f"{caches}.compact", "window-pool-not-compacted")
    def full_pool_only(sound, self, *args):
        others = copy.copy(self)
        others.layers = [each for each in self.layers if each not in self.window_layers]
        others.window_layers = []
        sound(others, *args)

    @plant(f"{caches}.settle_scales", "kv-scales")
    def calibrated(sound, self):
        """No fault: the scales that a quantized checkpoint would load. Each has its own."""
        for layer in () if self._runner.is_draft_worker else self.layers:
            for name, scale in (("k_scale", 0.05), ("v_scale", 0.2)):
                scale *= 1 + layer.layer_id
                setattr(layer, name, torch.tensor(scale, device=self.table.device))
                setattr(layer, f"{name}_float", scale)
        sound(self)

    def attending(fault, op="verify_attn_gqa", **edits):
        @plant(f"kdtr.torch.{op}", fault)
        def edited(sound, *args, **options):
            given = {name for name in edits if options.get(name) is not None}
            return sound(*args, **options | {name: edits[name](options[name]) for name in given})

    attending("no-sinks", sinks=lambda _: None)
    attending("no-softcap", softcap=lambda _: None)
    attending("narrower-window", window=lambda window: window - 1)
    for op in ("verify_attn_gqa", "verify_attn_mla"):
        attending("scales-not-read", op, k_scale=lambda _: 1.0)
    plant("kdtr.sglang.attention.with_later_keys", "no-later-keys")(
        lambda _, seen, *__: seen.output
    )

    @plant(f"{step}.lattice", "unary-scores")
    def unary(sound, self, hidden, top, roots):
        return top.top_log_probs[:, :, None].expand_as(sound(self, hidden, top, roots))

    @plant(f"{step}.verify", "chain-parents")
    def chain(sound, self, requests, drafted):
        parents = torch.ones_like(drafted.tree.parents).cumsum(1) - 2
        tree = dataclasses.replace(drafted.tree, parents=parents)
        return sound(self, requests, drafted._replace(tree=tree))

    @plant(f"{recurrent}.absorb", "first-nodes-absorbed")
    def first_nodes(sound, self, slots, activations, path, lengths):
        sound(self, slots, activations, torch.ones_like(path).cumsum(1) - 1, lengths)

    @plant(f"{recurrent}.absorb", "whole-path-tracked")
    def whole_path(sound, self, slots, activations, path, lengths):
        sound(self, slots, activations, path, (path >= 0).sum(1) * (lengths > 0))

    # SGLang's own CPU kernel returns no states for the radix cache, but the stand-in does.
    tracking = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    plant(tracking, "cpu-state-tracking")(lambda _: True)

    @plant("sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.configure", "cpu-fp8")
    def with_a_gpus_pools(sound, *args, **kwargs):
        """SGLang's CPU engine has an fp8 cache only for its AMX kernels."""
        with patch.object(sys.modules[sound.__module__].current_platform, "is_cpu", lambda: False):
            return sound(*args, **kwargs)

    @plant("kdtr.sglang.worker.DDTreeWorker._prepared", "cpu-padding")
    def padded_as_graphs_are(sound, self, *sizes):
        self._graphs[sizes] = sound(self, *sizes)
        return self._graphs[sizes]

    def index_by_item(_, tensor, scope):
        """Triton's interpreter, which copies those states, counts on an older numpy's `int`."""
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter = "triton.runtime.interpreter._patch_lang_tensor"
    HookRegistry.register(interpreter, index_by_item, HookType.AFTER)

    @plant(f"{step}.verify", "causal-mask")
    def causal(sound, self, requests, drafted):
        mask = drafted.tree.visibility
        nodes, words = (torch.arange(size, device=mask.device) for size in mask.shape[1:])
        rows = (1 << (nodes[:, None] + 1 - 32 * words).clamp(0, 32)) - 1
        tree = dataclasses.replace(drafted.tree, visibility=rows.int().expand_as(mask))
        return sound(self, requests, drafted._replace(tree=tree))

    # On a GPU a verify pass leaves its logits in shards. SGLang's CPU engine would gather them.
    plant(f"{processor}._can_defer_plain_gather", "shards")(lambda *_: True)

    @plant(f"{processor}.deferred_local_argmax", "shards")
    def local_argmax(_, self, logits):  # its kernel does not run in Triton's interpreter
        first = torch.distributed.get_rank() * logits.shape[1]
        best, column = logits[:, : self.vocab_size - first].max(1)
        return torch.stack([best, (first + column).float()], 1)

    @plant(f"{processor}.finish_deferred_gather", "no-gathering")
    def gathered(*_):
        raise AssertionError("the target's logits were gathered")

    @plant(f"{step}.verify", "whole-head")
    def without_gathering(sound, self, *args):
        with patch.object(self._parts.logits_processor, "_logits_gatherer", gathered):
            return sound(self, *args)

    @plant("sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends", "sm_120")
    def on_blackwell(sound, self):
        with (
            patch("sglang.srt.utils.is_blackwell", lambda: True),
            patch("sglang.srt.layers.attention.attention_registry.get_platform"),
        ):
            return sound(self)

    @plant("kdtr.sglang.worker.DDTreeWorker.init_cuda_graphs", "no-shared-logits")
    def without_shared_logits(sound, self):
        """On a GPU, SGLang's prefill graphs would allocate them."""
        assert self.model_runner.graph_shared_output is None
        sound(self)

    @plant("kdtr.sglang.attention.attention_backend", "triton-prefill")
    def prefilling_as_on_a_gpu(sound, runner):
        from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

        with patch("kdtr.sglang.attention._HostPrefill", TritonAttnBackend):
            return sound(runner)

    @plant(f"{step}.draft_logits", "noisy-ranks")
    @plant(f"{step}.whole_logits", "noisy-ranks")
    def noisy(sound, *args):
        logits = sound(*args)
        return logits + torch.randn_like(logits) * torch.distributed.get_rank()

    @plant(f"{step}.gather", "own-picks")
    def own(sound, self, tensor):
        return tensor[None] if tensor.dtype == torch.int32 else sound(self, tensor)

    @plant("sglang.srt.arg_groups.speculative_hook._handle_dflash", "any-device")
    def on_any_device(sound, args):
        """SGLang's own DFLASH is the chain that trees must beat. It refuses the CPU."""
        hook = sys.modules[sound.__module__]
        platform, hook.current_platform = hook.current_platform, Mock()
        sound(args)
        hook.current_platform = platform

    # Its rehearsal of a sampled step needs FlashInfer.
    rehearsal = "sglang.srt.speculative.dflash_worker_v2.DFlashWorkerV2.prewarm_sampling"
    plant(rehearsal, "any-device")(lambda _, self: self.model_runner.prewarm_sampling())

    if not torch.cuda.is_available():
        torch.Tensor.record_stream = lambda *_: None  # which DFLASH calls on any device
