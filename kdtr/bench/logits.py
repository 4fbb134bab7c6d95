"""Workloads of the ops that read logits: bfloat16, over Qwen3's vocabulary."""

from functools import partial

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


def real_rows(batch: int) -> HostArray:
    """A model's recorded 256 best log-probs in each row, above a normal tail."""
    best = real_drafts()["top_log_probs"].reshape(-1, RECORDED)[:RECORDED_ROWS]
    rows = TAIL_SPREAD * normal((RECORDED_ROWS, VOCABULARY), 0).astype(np.float32)
    places = np.argpartition(-rows, RECORDED - 1)[:, :RECORDED]
    rows += best[:, -1:] - np.take_along_axis(rows, places[:, -1:], 1)
    np.put_along_axis(rows, places, best, 1)
    return np.resize((rows + TOP_LOGIT).astype("bfloat16"), (batch, DEPTH, VOCABULARY))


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


def _sample(arrays: Arrays) -> Arrays:
    return {k: value[-1:, -SAMPLED_ROWS:] if value.ndim else value for k, value in arrays.items()}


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
]
