"""An SGLang plug-in that gives kdtr's the faults named in the file `KDTR_TEST_FAULTS`.

The file is read at each use, so one server without graphs can try them all in turn.
"""

import dataclasses
import os
import sys
from pathlib import Path
from unittest.mock import Mock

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
    plant(f"{step}.compact", "no-compaction")(lambda *_: None)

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
