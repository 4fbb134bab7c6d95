"""Workloads of the ops that read logits: bfloat16, over Qwen3's vocabulary."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from kdtr.bench.data import cold_copies, normal
from kdtr.bench.workload import Workload
from kdtr.fixtures.logits.inputs.draws import anywhere
from kdtr.fixtures.logits.params import LogitsParams, pick, topk
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs.recorded import real_drafts
from kdtr.spec.values import HostArray

VOCABULARY = 151_936
BATCHES = (1, 8, 64)
DEPTH, WIDTH, NODES = 15, 64, 65
SAMPLED_ROWS = 4
RECORDED, RECORDED_ROWS = 256, 30
TAIL_SPREAD, TOP_LOGIT = 2.5, 20
FILTERS: dict[str, dict[str, Any]] = {
    "none": {},
    "top-k 20 + top-p 0.95": {"top_k": (20,), "top_p": (0.95,)},
    "top-p 0.95": {"top_p": (0.95,)},
}


def sampling(batch: int, filters: str) -> LogitsParams:
    shape = batch, NODES, VOCABULARY
    return pick(shape, temperature=(1,), draws=(anywhere,), **FILTERS[filters])


def settings(params: LogitsParams) -> Arrays:
    """Every argument but the logits, which would be slow to make as the cases do."""
    return {n: a for n, a in replace(params, V=2).inputs(Rng(0)).items() if n != "logits"}


def real_rows(batch: int, count: int, vocabulary: int = VOCABULARY) -> HostArray:
    """A model's recorded 256 best log-probs in each row, above a normal tail."""
    best = real_drafts()["top_log_probs"].reshape(-1, RECORDED)[:RECORDED_ROWS]
    rows = TAIL_SPREAD * normal((RECORDED_ROWS, vocabulary), 0).astype(np.float32)
    places = np.argpartition(-rows, RECORDED - 1)[:, :RECORDED]
    rows += best[:, -1:] - np.take_along_axis(rows, places[:, -1:], 1)
    np.put_along_axis(rows, places, best, 1)
    return np.resize((rows + TOP_LOGIT).astype("bfloat16"), (batch, count, vocabulary))


def _normal_rows(batch: int, count: int, vocabulary: int) -> HostArray:
    """These are hard for top-p, which keeps three quarters of them."""
    return normal((batch, count, vocabulary), 0)


def _masked_rows(batch: int, count: int, vocabulary: int) -> HostArray:
    """As a grammar leaves them: all but four logits are -inf."""
    rows = _normal_rows(batch, count, vocabulary)
    rows[..., np.arange(vocabulary) % (vocabulary // 4) != vocabulary // 8] = -np.inf
    return rows


def _workload(params: LogitsParams, **label: Any) -> Workload:
    kinds = {"normal": _normal_rows, "real": real_rows, "masked": _masked_rows}
    make = kinds[label.get("logits", "normal")]
    shape = params.B, params.row_count, params.V
    return Workload(
        params.op,
        {"batch": params.B, "rows": params.row_count, "vocabulary": params.V, **label},
        lambda: cold_copies({"logits": make(*shape), **settings(params)}),
        bytes_moved=2 * math.prod(shape),
        sample=_sample,
    )


def draft(batch: int, k: int, kind: str, vocabulary: int = VOCABULARY) -> Workload:
    return _workload(topk((batch, DEPTH, vocabulary), k), k=k, logits=kind)


def _draws(batch: int, kind: str, filters: str) -> Workload:
    return _workload(sampling(batch, filters), logits=kind, filters=filters)


def target(shape: tuple[int, int, int], top_k: int = 0) -> Workload:
    """Greedy without `top_k`."""
    if not top_k:
        return _workload(pick(shape))
    params = pick(shape, temperature=(1,), draws=(anywhere,), top_k=(top_k,))
    return _workload(params, logits="normal", filters=f"top-k {top_k}")


def _sample(arrays: Arrays) -> Arrays:
    last: Any = np.s_[-1:, -SAMPLED_ROWS:]
    return {name: value[(*last[: value.ndim], ...)] for name, value in arrays.items()}


LARGE_TOP_K = [target((12, 33, size), k) for size in (VOCABULARY, 32_000) for k in (0, 200, 1024)]
WORKLOADS = [
    *(draft(batch, WIDTH, "real") for batch in BATCHES),
    *(draft(1, k, "real") for k in (256, 1024)),
    *(draft(1, k, "masked") for k in (WIDTH, 256, 1024)),
    *(target((batch, NODES, VOCABULARY)) for batch in BATCHES),
    *(_draws(batch, "normal", filters) for filters in FILTERS for batch in BATCHES),
    *(_draws(batch, "real", "top-p 0.95") for batch in BATCHES),
    *LARGE_TOP_K,
]
