"""DFLASH's worker, with a tree in place of the chain in its decode step."""

import bisect
import logging
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.environ import envs
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import (
    get_exec,
    get_parallel,
    get_spec,
    max_speculative_num_draft_tokens,
)
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_utils import prepare_mamba_track_for_verify

from kdtr.audit.trace import dtype_name
from kdtr.audit.writer import best_log_probs
from kdtr.errors import InputError
from kdtr.results import Tree
from kdtr.sglang import gemma, private, support, tracing
from kdtr.sglang.algorithm import ALGORITHM
from kdtr.sglang.graphs import GraphStages, Stages
from kdtr.sglang.sizes import TreeSizes
from kdtr.sglang.step import Drafted, Finished, Requests, Sampling, Step, Verified, unpack

logger = logging.getLogger(__name__)

SHORT_PREFIX, LONG_PREFIX = 32, {"cuda": 32_768, "cpu": 256}  # at which a step is timed
TIMED_STEPS = {"cuda": 5, "cpu": 1}


class DDTreeWorker(DFlashWorkerV2):
    def __init__(self, server_args: Any, **arguments: Any) -> None:
        spec, self._most_nodes = get_spec(), max_speculative_num_draft_tokens()
        self._fixed_nodes = private.given_value(server_args, "speculative_num_draft_tokens")
        runner = arguments["target_worker"].model_runner
        gemma.adapt(runner.model)
        # Serving only text, SGLang leaves out the positions of three axes that some models read.
        runner.model_config.model_is_mrope = getattr(runner.model, "is_mrope_enabled", False)
        self._is_hybrid = mambaish_config(runner.model_config) is not None
        if self._is_hybrid:
            os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", dtype_name(runner.dtype))
            support.refuse_unserved_hybrid(runner)
            private.skip_states_for_draft_tokens()
        with spec.override(speculative_num_draft_tokens=spec.speculative_dflash_block_size):
            super().__init__(server_args, **arguments)
        support.refuse_unserved_drafter(self)
        if self.device == "cpu":  # in bfloat16 the drafter would launch a Triton kernel there too
            for layer in self.draft_model_runner.model.layers:
                layer.self_attn.use_table_qk_norm_rope = False
        if envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get():  # timing a step needs the whole cache
            raise InputError(f"{ALGORITHM} does not serve SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
        private.skip_sampling_warning(self)
        private.refuse_sampling_masks(f"{ALGORITHM} does not serve return_sampling_mask.")
        path = os.environ.get(tracing.VARIABLE)
        self._tracer = tracing.Tracer(path, get_parallel().tp_rank, runner) if path else None
        # SGLang's decode graphs have one width, and would go unused.
        target = self.target_worker
        target.init_cuda_graphs = partial(target.init_cuda_graphs, capture_decode_cuda_graph=False)
        # Its prefill graphs would still allocate those graphs' logits: gigabytes, for our trees.
        runner.max_shared_logits_buffer_rows = lambda: 0

    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        self._recurrent = None
        if self._is_hybrid:  # SGLang's module for those layers needs kernels that others may lack
            from kdtr.sglang.recurrent import RecurrentLayers

            self._recurrent = RecurrentLayers(self.model_runner)

    def init_cuda_graphs(self) -> None:
        self.draft_worker.init_cuda_graphs(capture_decode_cuda_graph=False)
        self._step, most = Step(self, self._recurrent), self.model_runner.max_running_requests
        self._requests = torch.zeros(
            (len(Requests._fields), most), dtype=torch.int64, device=self.device
        )
        ones = torch.ones(most, device=self.device)
        self._sampling = Sampling(ones, ones.int(), ones.clone(), ones * 0)
        self._graphs: dict[tuple[int, int], GraphStages] = {}
        config = get_exec().graph.cuda_graph_config.decode
        self._captures = self.device == "cuda" and config.backend != Backend.DISABLED
        if self._captures:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        sizes = config.bs if self._captures else (2**n for n in range(4))
        self._batch_sizes = sorted({min(size, most) for size in sizes})
        self._sizes = TreeSizes(self.block_size, self._most_nodes)
        if self._fixed_nodes:
            for batch in reversed(self._batch_sizes):
                self._prepared(batch, self._fixed_nodes)
        else:
            self._choose_sizes()

    def _stages(self, batch: int, nodes: int, kind: type[Stages] = Stages) -> Any:
        sampling = Sampling(*(each[:batch] for each in self._sampling))
        return kind(self._step, Requests(*self._requests[:, :batch]), sampling, nodes)

    def _prepared(self, batch: int, nodes: int) -> Stages:
        if not self._captures:
            return self._stages(batch, nodes)
        stages = self._graphs[batch, nodes] = self._stages(batch, nodes, GraphStages)
        stages.capture(self._pool, self._stream)
        return stages

    @contextmanager
    def _made_up_requests(self) -> Iterator[None]:
        """No request has come yet, so these may use any rows and any slots."""
        table = self.model_runner.req_to_token_pool.req_to_token
        rows, _, roots, _ = self._requests
        width, slots = table.shape[1], self.model_runner.token_to_kv_pool.size
        for row in range(1, len(rows) + 1):
            table[row] = torch.arange(row * width, (row + 1) * width, device=self.device) % slots
        rows.copy_(torch.arange(1, len(rows) + 1))
        roots.copy_(rows * 997 % self.model_runner.model_config.vocab_size)
        yield
        table.zero_(), self._requests.zero_()

    def _choose_sizes(self) -> None:
        longest = max(self.model_runner.model_config.context_len - self.block_size, 2)
        prefixes = min(SHORT_PREFIX, longest // 2), min(LONG_PREFIX[self.device], longest)
        device = torch.get_device_module(self.device)

        def seconds(batch: int, nodes: int) -> list[float]:
            stages, times = self._prepared(batch, nodes), []
            for prefix in prefixes:
                stages.requests.prefix_len.fill_(prefix)
                laps = []
                for _ in range(TIMED_STEPS[self.device]):
                    start = time.perf_counter()
                    stages.run_all(True)
                    device.synchronize()
                    laps.append(time.perf_counter() - start)
                times.append(statistics.median(laps))
            # Every rank must choose alike, so all go by the slowest.
            return self._step.gather(torch.tensor(times, device=self.device)).amax(0).tolist()

        with torch.inference_mode(), self._made_up_requests():
            self._sizes.measure(self._batch_sizes, prefixes, seconds)
        costs = self._sizes.costs
        self._graphs = {(b, n): each for (b, n), each in self._graphs.items() if n in costs[b]}
        logger.info(
            "%s nodes by batch size: %s", ALGORITHM, {b: [*costs[b]] for b in sorted(costs)}
        )

    def prewarm_sampling(self) -> Any:
        """DFLASH rehearses its own rule for sampled steps here."""
        return self.model_runner.prewarm_sampling()

    def forward_batch_generation(self, batch: Any, on_publish: Any = None, **more: Any) -> Any:
        if self._tracer:
            self._tracer.flush()
        if not batch.forward_mode.is_decode() or batch.is_extend_in_batch:
            result = super().forward_batch_generation(batch, on_publish, **more)
            if self._tracer:
                self._tracer.prefilled(batch, result.next_token_ids)
            return result
        facts, stages = batch.sampling_info.facts, self._load(batch)
        drafted, output = stages.draft(), LogitsProcessorOutput(next_token_logits=None)
        if facts.edits_logits or batch.return_logprob:
            finished = self._finish_through_sglang(batch, stages, drafted, output)
        else:
            finished = stages.finish(drafted, self._verify(stages, drafted), facts.all_greedy)
        committed = unpack(finished.packed, len(finished.picks), len(batch.reqs))
        if self._tracer:
            by_node = self._traced_log_probs | {"target_predict": finished.picks}
            self._tracer.stepped(batch, stages.requests, drafted, committed, **by_node)
        if on_publish is not None:
            on_publish(committed.prefix_len)
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=committed.tokens.flatten(),
            accept_lens=committed.commit_len,
            new_seq_lens=committed.prefix_len,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=committed.root_token, new_seq_lens=committed.prefix_len
            ),
            can_run_cuda_graph=isinstance(stages, GraphStages),
            speculative_num_draft_tokens=stages.nodes,
            speculative_output_stride=committed.tokens.shape[1],
        )

    def note_request_finished(self, **facts: Any) -> None:
        if self._tracer:
            self._tracer.flush()

    def _verify(self, stages: Stages, drafted: Drafted) -> Verified:
        verified = stages.verify(drafted)
        if self._tracer:  # before any penalty changes the logits
            logits = self._step.whole_logits(verified.logits).unflatten(0, drafted.positions.shape)
            self._traced_log_probs = best_log_probs(logits)
        return verified

    def _load(self, batch: Any) -> Stages:
        """Choose the step's sizes, and copy the batch to where its stages read it."""
        size, info = len(batch.reqs), batch.sampling_info
        index = bisect.bisect_left(self._batch_sizes, size)
        padded = self._batch_sizes[index] if index < len(self._batch_sizes) else size
        # The host's lengths lag by a step, but are the same on every rank.
        prefix = sum(request.kv.kv_committed_len for request in batch.reqs) / size
        nodes = self._fixed_nodes or self._sizes.best(padded, prefix)
        stages = self._graphs.get((padded, nodes)) or self._stages(size, nodes)

        if batch.seq_lens.is_cuda:  # the scheduler's stream made it
            batch.seq_lens.record_stream(torch.cuda.current_stream())
        sources = [batch.req_pool_indices, batch.seq_lens, batch.spec_info.bonus_tokens]
        targets = [*stages.requests[:3]]
        if self._is_hybrid:
            prepare_mamba_track_for_verify(batch)
            if batch.mamba_track_indices is not None:
                sources.append(batch.mamba_track_indices)
                targets.append(stages.requests.track_slot)
        if not info.facts.all_greedy:
            sources += info.temperatures, info.top_ks, info.top_ps, info.min_ps
            targets += stages.sampling
        for target, source in zip(targets, sources, strict=True):
            target[:size] = source.flatten()
        self._requests[:, size:padded] = 0
        return stages

    def _finish_through_sglang(
        self, batch: Any, stages: Stages, padded: Drafted, output: Any
    ) -> Finished:
        """The rest of a step with penalties, a grammar, logit bias or log-probs. SGLang's own code
        applies those along each node's path, outside graphs."""
        size, step = len(batch.reqs), self._step
        tree = Tree(**{name: array[:size] for name, array in vars(padded.tree).items()})
        drafted, own = (
            padded._replace(tree=tree, positions=padded.positions[:size]),
            self._stages(size, stages.nodes),
        )
        tokens, *links = (each.long() for each in (tree.tokens, tree.next_token, tree.next_sibling))
        rows = VerifyRows(tokens, drafted.positions.flatten(), *links, None, full_mask=False)
        sampler = self.model_runner.sampling_pipeline.bind_verify(batch, rows)
        # The host works on the tree while the target runs.
        on_host = HostVerifyTree.from_device(*links, tokens) if sampler.needs_host_tree else None
        verified = self._verify(stages, padded).first(*tokens.shape)

        output.replace_next_token_logits(step.whole_logits(verified.logits))
        barrier = self.target_worker.sampling_barrier
        logits, info = sampler.adjust(output, host_tree=on_host, barrier=barrier)
        picks = step.pick(drafted, logits, None if info.facts.all_greedy else own.sampling)
        walk = step.walk(drafted, picks)
        path = walk.accepted_path[:, : self.block_size]
        first = torch.arange(0, tokens.numel(), stages.nodes, device=self.device)[:, None]
        accept = TreeAccept(picks.flatten(), walk.commit_len, (first + path).where(path >= 0, -1))
        lengths = sampler.commit(accept, logits_output=output).accept_lens
        if lengths is not walk.commit_len:  # a custom logit processor has cut some short
            walk = step.walk(drafted, picks, lengths)
        output.replace_next_token_logits(None)
        return Finished(picks, step.commit(own.requests, verified, walk))
