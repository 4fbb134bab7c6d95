"""Workloads of the ops that read logits: bfloat16, over Qwen3's vocabulary."""

from functools import partial
from typing import Any

import numpy as np

from kdtr.bench.data import cold_copies, normal
from kdtr.bench.workload import Arguments, Workload
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.tree.inputs.recorded import real_drafts
from kdtr.spec.values import HostArray

VOCABULARY = 151_936
BATCHES = (1, 8, 64)
DEPTH, WIDTH, NODES = 15, 64, 65
SAMPLED_ROWS = 4
RECORDED, RECORDED_ROWS = 256, 30
TAIL_SPREAD, TOP_LOGIT = 2.5, 20
FILTERS: dict[str, Arrays] = {
    "none": {},
    "top-k 20 + top-p 0.95": {"top_k": np.array(20, np.int32), "top_p": np.array(0.95, np.float32)},
    "top-p 0.95": {"top_p": np.array(0.95, np.float32)},
}


def request_settings(batch: int, filters: str) -> Arrays:
    settings = {"temperature": np.array(1, np.float32), **FILTERS[filters]}
    return {name: np.full(batch, value) for name, value in settings.items()}


def real_rows(batch: int, count: int = DEPTH) -> HostArray:
    """A model's recorded 256 best log-probs in each row, above a normal tail."""
    best = real_drafts()["top_log_probs"].reshape(-1, RECORDED)[:RECORDED_ROWS]
    rows = TAIL_SPREAD * normal((RECORDED_ROWS, VOCABULARY), 0).astype(np.float32)
    places = np.argpartition(-rows, RECORDED - 1)[:, :RECORDED]
    rows += best[:, -1:] - np.take_along_axis(rows, places[:, -1:], 1)
    np.put_along_axis(rows, places, best, 1)
    return np.resize((rows + TOP_LOGIT).astype("bfloat16"), (batch, count, VOCABULARY))


def masked_rows(batch: int) -> HostArray:
    """As a grammar leaves them: all but four logits are -inf."""
    rows = normal((batch, DEPTH, VOCABULARY), 0)
    rows[..., np.arange(VOCABULARY) % (VOCABULARY // 4) != VOCABULARY // 8] = -np.inf
    return rows


def _topk(batch: int, k: int, kind: str) -> Workload:
    rows = {"real": real_rows, "masked": masked_rows}[kind]
    return Workload(
        "draft_topk",
        {"batch": batch, "rows": DEPTH, "vocabulary": VOCABULARY, "k": k, "logits": kind},
        lambda: cold_copies({"logits": rows(batch), "k": np.array(k, np.int32)}),
        bytes_moved=2 * batch * DEPTH * VOCABULARY,
        sample=_sample,
    )


def _pick_argument_sets(batch: int) -> list[Arguments]:
    return cold_copies({"logits": normal((batch, NODES, VOCABULARY), 0)})


def _draws(batch: int, kind: str, filters: str) -> Workload:
    """Normal logits are hard for top-p, which keeps three quarters of them."""

    def argument_sets() -> list[Arguments]:
        shape = batch, NODES, VOCABULARY
        logits = real_rows(batch, NODES) if kind == "real" else normal(shape, 0)
        uniform = np.random.default_rng(0).random(shape[:2], np.float32)
        settings = request_settings(batch, filters)
        return cold_copies({"logits": logits, "uniform": uniform} | settings)

    return Workload(
        "target_pick",
        {
            "batch": batch,
            "rows": NODES,
            "vocabulary": VOCABULARY,
            "logits": kind,
            "filters": filters,
        },
        argument_sets,
        bytes_moved=2 * batch * NODES * VOCABULARY,
        sample=_sample,
    )


def _sample(arrays: Arrays) -> Arrays:
    last: Any = np.s_[-1:, -SAMPLED_ROWS:]
    return {name: value[(*last[: value.ndim], ...)] for name, value in arrays.items()}


WORKLOADS = [
    *(_topk(batch, WIDTH, "real") for batch in BATCHES),
    *(_topk(1, k, "real") for k in (256, 1024)),
    *(_topk(1, k, "masked") for k in (WIDTH, 256, 1024)),
    *(
        Workload(
            "target_pick",
            {"batch": batch, "rows": NODES, "vocabulary": VOCABULARY},
            partial(_pick_argument_sets, batch),
            bytes_moved=2 * batch * NODES * VOCABULARY,
            sample=_sample,
        )
        for batch in BATCHES
    ),
    *(_draws(batch, "normal", filters) for filters in FILTERS for batch in BATCHES),
    *(_draws(batch, "real", "top-p 0.95") for batch in BATCHES),
]
