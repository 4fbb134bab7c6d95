"""A decode step's work on the device, in stages that can each be captured in a CUDA graph.

Ranks agree by construction. Each builds its tree from the same gathered candidates. Each walks it
with the same picks: those that come from the gathered maxima of the shards, or else rank 0's.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, compute_spec_mrope_positions
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_forward, get_parallel
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_utils import draft_tp_context
from torch import Tensor

import kdtr.torch as ops
from kdtr.results import Acceptance, TopK, Tree
from kdtr.sglang.attention import TreeInput
from kdtr.sglang.caches import Caches
from kdtr.sglang.private import WorkerParts
from kdtr.torch.sharded import merged_topk

if TYPE_CHECKING:
    from kdtr.sglang.recurrent import RecurrentLayers


class Requests(NamedTuple):
    """[B] int64 each. All 0 for a padding request: SGLang keeps row 0 and slot 0 for those."""

    rows: Tensor  # of `req_to_token`
    prefix_len: Tensor
    root_token: Tensor
    track_slot: Tensor  # where the radix cache wants a copy of the recurrent state, or 0


class Sampling(NamedTuple):
    """[B] each, in SGLang's terms: a top-k of 1 is greedy."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


class Drafted(NamedTuple):
    table: TopK[Tensor] | None  # a lattice has no table
    tree: Tree[Tensor]
    positions: Tensor  # [B, N]


class Verified(NamedTuple):
    logits: Tensor  # [B * N, V], or this rank's shard of them
    hidden: Tensor  # [B * N, ...], the layers that the drafter reads
    activations: list[list[Tensor]]  # of each recurrent layer, as [B, N, ...]

    def first(self, size: int, nodes: int) -> "Verified":
        """Without the padding requests."""
        activations = [[each[:size] for each in layer] for layer in self.activations]
        return Verified(self.logits[: size * nodes], self.hidden[: size * nodes], activations)


class Finished(NamedTuple):
    picks: Tensor  # [B, N]
    packed: Tensor  # for `unpack`


class Step:
    def __init__(self, worker: Any, recurrent: "RecurrentLayers | None") -> None:
        self._target, self._drafter = worker.model_runner, worker.draft_model_runner
        self._draft_layout, self._block = worker.draft_parallel_layout, worker.block_size
        self._parts, self._ranks = WorkerParts(worker), get_parallel().tp_group
        self._caches = Caches(self._target)
        self._table = self._caches.table
        self._recurrent, self._selector = recurrent, worker.selector
        processor = self._parts.logits_processor
        processor.defer_plain_gather = True  # a verify pass returns its shard
        if getattr(self._target.model.lm_head, "tp_size", 1) == 1:
            # SGLang would take whole logits for a shard, and leave their cast and soft cap to us.
            processor.do_tensor_parallel_all_gather = False
        head, ranks = self._parts.draft_head, self._ranks.world_size
        self._vocabulary = getattr(head, "org_vocab_size", None) or len(head.weight)
        if getattr(head, "tp_size", 1) > 1:
            self._first_token = head.shard_indices.org_vocab_start_index
            self._columns = slice(head.shard_indices.num_org_elements)
        else:  # every rank has the whole head, as in Gemma 3, and is given a part of its logits
            rank = self._ranks.rank_in_group
            self._first_token, end = (self._vocabulary * r // ranks for r in (rank, rank + 1))
            self._columns = slice(self._first_token, end)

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
            positions=info.positions.clone(),  # which Gemma 3 changes in place
            req_pool_indices=requests.rows,
            seq_lens=requests.prefix_len,
            seq_lens_sum=None,
            out_cache_loc=self._slots(requests, count)[1].flatten(),
            spec_algorithm=runner.spec_algorithm,
            spec_info=info,
            capture_hidden_mode=info.capture_hidden_mode,
        )
        if runner.model_config.model_is_mrope:  # text has one position on all axes
            batch.mrope_positions = compute_spec_mrope_positions(info.positions, None, size, None)
        runner.runner_ids.bind_runner_slots(batch)
        with (
            runner.model_context(),
            get_forward().scoped(forward_batch=batch),
            forward_context(ForwardContext(attn_backend=runner.attn_backend), forward_batch=batch),
        ):
            set_is_extend_in_batch(False)
            return runner.model.forward(batch.input_ids, batch.positions, batch, **inputs)

    def draft_hidden(self, requests: Requests) -> Tensor:
        """[B, block, C]."""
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
        return hidden.unflatten(0, (-1, self._block))

    def draft_logits(self, hidden: Tensor) -> Tensor:
        """[B, block - 1, V], or this rank's shard of them."""
        config = self._drafter.model.draft_config
        logits = self._parts.draft_logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        logits = logits[:, 1:, self._columns]
        if config.output_multiplier != 1:
            logits = logits * config.output_multiplier
        if cap := config.final_logit_softcapping:
            logits = (logits.float() / cap).tanh() * cap
        return logits

    def _candidates(self, hidden: Tensor, k: int) -> TopK[Tensor]:
        logits, k = self.draft_logits(hidden), min(k, self._vocabulary)
        if self._ranks.world_size > 1:
            return merged_topk(logits, k, self._first_token, self.gather)
        return ops.draft_topk(logits, k)

    def lattice(self, hidden: Tensor, top: TopK[Tensor], root_token: Tensor) -> Tensor:
        """DFlash 2's log-probs of each candidate after each one of the row before: rank 0's."""
        scores = self._selector.build_lattice(
            candidate_ids=top.top_token_ids.long(),
            unary_logits=top.top_log_probs,  # the softmax cancels what they lack of the logits
            hidden_states=hidden[:, 1:],
            anchor_token_ids=root_token,
        )
        return self.gather(scores.float().log_softmax(-1))[0]

    def draft(self, requests: Requests, nodes: int) -> Drafted:
        hidden, roots = self.draft_hidden(requests), requests.root_token
        if self._selector is None:
            table = top = self._candidates(hidden, nodes - 1)
            build, scores = ops.tree_build, top.top_log_probs
        else:
            table, top = None, self._candidates(hidden, self._selector.top_k)
            build, scores = ops.tree_build_lattice, self.lattice(hidden, top, roots)
        tree = build(scores, top.top_token_ids, roots, nodes - 1, pad_token=0)
        return Drafted(table, tree, requests.prefix_len[:, None] + tree.depths)

    def verify(self, requests: Requests, drafted: Drafted) -> Verified:
        tree = drafted.tree
        info = TreeInput(
            tree.tokens.long().flatten(),
            drafted.positions.flatten(),
            tree.tokens.shape[1],
            tree=tree,
            state_slots=self._recurrent.state_slots(requests.rows) if self._recurrent else None,
        )
        output = self._forward(self._target, requests, info)
        return Verified(output.next_token_logits, output.hidden_states, info.activations)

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

    def commit(self, requests: Requests, verified: Verified, walk: Acceptance[Tensor]) -> Tensor:
        """Keep the accepted path in both models' caches. Returns what `unpack` takes apart."""
        self._caches.compact(requests.rows, requests.prefix_len, walk)
        if self._recurrent:
            self._recurrent.commit(requests, verified.activations, walk)
        # No path is longer than the block. Rows past a path's end are overwritten by the next step.
        path = walk.accepted_path[:, : self._block].clamp(min=0)
        positions, slots = self._slots(requests, path.shape[1])
        hidden = verified.hidden.unflatten(0, walk.proposed.shape)
        hidden = hidden.take_along_dim(path[..., None].long(), 1)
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
        return Finished(picks, self.commit(requests, verified, self.walk(drafted, picks)))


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
