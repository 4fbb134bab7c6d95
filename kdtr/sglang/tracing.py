"""Writes the trace that `KDTR_TRACE` asks for, which `kdtr audit` reads.

Under the overlap scheduler a step runs before the last one's result is known, and may be thrown
away. So a step's record waits until the request's output shows its tokens.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kdtr.audit.trace import dtype_name
from kdtr.audit.writer import TraceWriter
from kdtr.sglang.step import Committed, Drafted, Requests

VARIABLE = "KDTR_TRACE"
SETTINGS = "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"


@dataclass
class _Traced:
    request: Any
    length: int = 0  # of the output, once every waiting step is added
    waiting: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # with their starts


def _can_be_traced(request: Any) -> bool:
    """A trace has no keys for these edits of the logits, so an audit would take them for faults."""
    settings = request.sampling_params
    if settings.max_new_tokens == 0:  # it only scores its prompt, as `audit --server` does
        return False
    edits = request.grammar, request.custom_logit_processor, settings.logit_bias
    return not any(edits) and not settings.min_new_tokens and request.input_embeds is None


def _dtypes(runner: Any) -> dict[str, str | None]:
    """What an audit must allow for. `--quantization fp8` leaves no sign in the checkpoint."""
    return {
        "dtype": dtype_name(runner.dtype),
        "kv_cache_dtype": dtype_name(runner.kv_cache_dtype),
        "linear_dtype": "float8_e4m3fn" if "fp8" in str(runner.model_config.quantization) else None,
    }


class Tracer:
    def __init__(self, path: str, rank: int, runner: Any) -> None:
        self._writer, self._rank, self._dtypes = (
            TraceWriter(path, append=True),
            rank,
            _dtypes(runner),
        )
        self._traced: dict[str, _Traced] = {}

    def prefilled(self, batch: Any, tokens: Tensor) -> None:
        for request, token in zip(batch.reqs, tokens.tolist(), strict=True):
            if request is batch.chunked_req or not _can_be_traced(request):
                continue
            if request.rid not in self._traced:
                self._start(request)
            traced = self._traced[request.rid]
            traced.length, traced.waiting = len(request.output_ids), []  # after a retraction
            self._add(request, committed=[token])

    def _start(self, request: Any) -> None:
        settings = request.sampling_params
        self._traced[request.rid] = _Traced(request)
        self._writer.write(
            request=request.rid,
            rank=self._rank,
            prompt=list(request.origin_input_ids),
            **self._dtypes,
            temperature=settings.temperature * (settings.top_k > 1),
            top_k=settings.top_k,
            **{name: getattr(settings, name) for name in SETTINGS},
        )

    def stepped(
        self,
        batch: Any,
        requests: Requests,
        drafted: Drafted,
        committed: Committed,
        **by_node: Tensor,
    ) -> None:
        tree, table = drafted.tree, drafted.table
        by_node |= {"tokens": tree.tokens, "parents": tree.parents, "positions": drafted.positions}
        whole = (vars(table) if table else {}) | {"prefix_len": requests.prefix_len}
        nodes, others = (
            {n: each.tolist() for n, each in part.items()} for part in (by_node, whole)
        )
        counts, lengths = tree.num_nodes.tolist(), committed.commit_len.tolist()
        for b, (request, tokens) in enumerate(
            zip(batch.reqs, committed.tokens.tolist(), strict=True)
        ):
            record = {name: rows[b][: counts[b]] for name, rows in nodes.items()}
            record |= {name: rows[b] for name, rows in others.items()}
            self._add(request, **record, committed=tokens[: lengths[b]])

    def _add(self, request: Any, **record: Any) -> None:
        if traced := self._traced.get(request.rid):
            traced.waiting.append((traced.length, record))
            traced.length += len(record["committed"])

    def flush(self) -> None:
        for name, traced in list(self._traced.items()):
            known = len(traced.request.output_ids_through_stop)
            while traced.waiting and traced.waiting[0][0] < known:
                start, record = traced.waiting.pop(0)
                record["committed"] = record["committed"][: known - start]
                self._writer.write(request=name, rank=self._rank, **record)
            if traced.request.finished():
                del self._traced[name]
