"""A decode step's work on the device, in stages that can each be captured in a CUDA graph.

Ranks agree by construction. Each builds its tree from the same gathered candidates. Each walks it
with the same picks: those that come from the gathered maxima of the shards, or else rank 0's.
"""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_forward, get_parallel
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_utils import draft_tp_context
from torch import Tensor

import kdtr.torch as ops
from kdtr.results import Acceptance, TopK, Tree
from kdtr.sglang.attention import TreeInput, attention_layers, layer_caches
from kdtr.sglang.private import WorkerParts
from kdtr.torch.sharded import merged_topk


class Requests(NamedTuple):
    """[B] int64 each. All 0 for a padding request: SGLang keeps row 0 and slot 0 for those."""

    rows: Tensor  # of `req_to_token`
    prefix_len: Tensor
    root_token: Tensor


class Sampling(NamedTuple):
    """[B] each, in SGLang's terms: a top-k of 1 is greedy."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


class Drafted(NamedTuple):
    table: TopK[Tensor]
    tree: Tree[Tensor]
    positions: Tensor  # [B, N]


class Verified(NamedTuple):
    logits: Tensor  # [B * N, V], or this rank's shard of them
    hidden: Tensor  # [B * N, ...], the layers that the drafter reads


class Finished(NamedTuple):
    picks: Tensor  # [B, N]
    packed: Tensor  # for `unpack`


class Step:
    def __init__(self, worker: Any) -> None:
        self._target, self._drafter = worker.model_runner, worker.draft_model_runner
        self._draft_layout, self._block = worker.draft_parallel_layout, worker.block_size
        self._parts, self._ranks = WorkerParts(worker), get_parallel().tp_group
        self._table = self._target.req_to_token_pool.req_to_token
        layer_ids = dict.fromkeys(layer.layer_id for layer in attention_layers(self._target))
        self._caches = [cache for i in layer_ids for cache in layer_caches(self._target, i)]
        self._parts.logits_processor.defer_plain_gather = True  # a verify pass returns its shard

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked. SGLang's own collective can be captured."""
        if self._ranks.world_size == 1:
            return tensor[None]
        gathered = tensor.new_empty(self._ranks.world_size * tensor.numel())
        self._ranks.all_gather_into_tensor(gathered, tensor.flatten())
        return gathered.view(-1, *tensor.shape)

    def _slots(self, requests: Requests, count: int) -> tuple[Tensor, Tensor]:
        """The next `count` positions of each request, and the cache slots reserved for them."""
        positions = requests.prefix_len[:, None] + torch.arange(count, device=self._table.device)
        return positions, self._table[requests.rows[:, None], positions].long()

    def _forward(self, runner: Any, requests: Requests, info: Any, **inputs: Tensor) -> Any:
        """One verify pass of a model, as SGLang's graph runner would capture it."""
        size, count = len(requests.rows), info.draft_token_num
        batch = ForwardBatch(
            forward_mode=ForwardMode.TARGET_VERIFY,
            batch_size=size,
            input_ids=info.draft_token,
            positions=info.positions,
            req_pool_indices=requests.rows,
            seq_lens=requests.prefix_len,
            seq_lens_sum=None,
            out_cache_loc=self._slots(requests, count)[1].flatten(),
            spec_algorithm=runner.spec_algorithm,
            spec_info=info,
            capture_hidden_mode=info.capture_hidden_mode,
        )
        runner.runner_ids.bind_runner_slots(batch)
        with (
            runner.model_context(),
            get_forward().scoped(forward_batch=batch),
            forward_context(ForwardContext(attn_backend=runner.attn_backend), forward_batch=batch),
        ):
            set_is_extend_in_batch(False)
            return runner.model.forward(batch.input_ids, batch.positions, batch, **inputs)

    def draft_logits(self, requests: Requests) -> Tensor:
        """[B, block - 1, V], or this rank's shard of them."""
        positions, parts = self._slots(requests, self._block)[0].flatten(), self._parts
        block = torch.nn.functional.pad(
            requests.root_token[:, None], (0, self._block - 1), value=parts.mask_token
        ).flatten()
        embeds = self._target.model.get_input_embeddings()(block) * parts.embedding_scale
        info = DFlashVerifyInput(
            block, positions, self._block, capture_hidden_mode=CaptureHiddenMode.NULL
        )
        with draft_tp_context(self._draft_layout):
            hidden = self._forward(self._drafter, requests, info, input_embeds=embeds).hidden_states
        logits = parts.draft_logits(hidden).unflatten(0, (-1, self._block))
        return logits[:, 1:, : parts.draft_head.shard_indices.num_org_elements]

    def draft(self, requests: Requests, nodes: int) -> Drafted:
        logits, head = self.draft_logits(requests), self._parts.draft_head
        k = min(nodes - 1, head.org_vocab_size)
        if head.tp_size > 1:
            top = merged_topk(logits, k, head.shard_indices.org_vocab_start_index, self.gather)
        else:
            top = ops.draft_topk(logits, k)
        tree = ops.tree_build(
            top.top_log_probs, top.top_token_ids, requests.root_token, nodes - 1, pad_token=0
        )
        return Drafted(top, tree, requests.prefix_len[:, None] + tree.depths)

    def verify(self, requests: Requests, drafted: Drafted) -> Verified:
        tree = drafted.tree
        info = TreeInput(
            tree.tokens.long().flatten(),
            drafted.positions.flatten(),
            tree.tokens.shape[1],
            visibility=tree.visibility,
            num_nodes=tree.num_nodes,
        )
        output = self._forward(self._target, requests, info)
        return Verified(output.next_token_logits, output.hidden_states)

    def whole_logits(self, logits: Tensor) -> Tensor:
        processor = self._parts.logits_processor
        is_shard = processor.is_deferred_shard(logits)
        return processor.finish_deferred_gather(logits) if is_shard else logits

    def pick(self, drafted: Drafted, logits: Tensor, sampling: Sampling | None) -> Tensor:
        """[B, N]: the target's token after each node. Without `sampling`, the most probable."""
        shape, processor = drafted.positions.shape, self._parts.logits_processor
        if sampling is None and processor.is_deferred_shard(logits):
            return processor.deferred_argmax(logits).view(shape)
        options = {}
        if sampling is not None:
            options = sampling._asdict() | {
                "temperature": sampling.temperature * (sampling.top_k > 1),
                "uniform": torch.rand(shape, device=logits.device),
                "joint_filters": True,  # as SGLang's samplers apply top-k and top-p
            }
        picks = ops.target_pick(self.whole_logits(logits).unflatten(0, shape), **options)
        return self.gather(picks.target_predict)[0]

    def walk(self, drafted: Drafted, picks: Tensor, most: Tensor | None = None) -> Acceptance[Any]:
        tree = drafted.tree
        links = tree.next_token, tree.next_sibling
        return ops.tree_accept(tree.tokens, *links, tree.num_nodes, picks, max_commit=most)

    def compact(self, requests: Requests, walk: Acceptance[Tensor]) -> None:
        paths = walk.accepted_path, walk.commit_len
        ops.kv_compact(
            self._caches, self._table, requests.prefix_len, *paths, request_rows=requests.rows
        )

    def commit(self, requests: Requests, hidden: Tensor, walk: Acceptance[Tensor]) -> Tensor:
        """Keep the accepted path in both models' caches. Returns what `unpack` takes apart."""
        self.compact(requests, walk)
        # No path is longer than the block. Rows past a path's end are overwritten by the next step.
        path = walk.accepted_path[:, : self._block].clamp(min=0)
        positions, slots = self._slots(requests, path.shape[1])
        hidden = hidden.unflatten(0, walk.proposed.shape).take_along_dim(path[..., None].long(), 1)
        self._parts.append_draft_kv(
            target_hidden=hidden.flatten(0, 1),
            cache_loc=slots.flatten(),
            positions=positions.flatten(),
        )
        tokens, lengths = walk.proposed[:, : self._block].clamp(min=0), walk.commit_len.long()
        last = tokens.gather(1, lengths[:, None] - 1)[:, 0]
        return torch.cat([lengths, requests.prefix_len + lengths, last, tokens.flatten()])

    def finish(
        self, requests: Requests, drafted: Drafted, verified: Verified, sampling: Sampling | None
    ) -> Finished:
        picks = self.pick(drafted, verified.logits, sampling)
        return Finished(picks, self.commit(requests, verified.hidden, self.walk(drafted, picks)))


class Committed(NamedTuple):
    commit_len: Tensor  # [B]
    prefix_len: Tensor  # [B], the new one
    root_token: Tensor  # [B], the new one
    tokens: Tensor  # [B, the longest path]


def unpack(packed: Tensor, padded_batch: int, batch: int) -> Committed:
    """One copy takes all of a step's results out of its graph's memory."""
    packed = packed.clone()
    counts, tokens = packed[: 3 * padded_batch].view(3, -1), packed[3 * padded_batch :]
    lengths, prefix_len, root_token = counts[:, :batch]
    return Committed(lengths, prefix_len, root_token, tokens.view(padded_batch, -1)[:batch])
