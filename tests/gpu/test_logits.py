"""What no golden of `draft_topk` or `target_pick` can hold: views, illegal rows, huge batches."""

import ml_dtypes
import numpy as np
import pytest
from device import assert_exact, fetch, run

from kdtr import InputError, gpu
from kdtr.bench.workload import upload
from kdtr.fixtures.registry import OPS

pytestmark = pytest.mark.gpu

TYPES = pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
K = np.array(40, np.int32)


def noise(shape, dtype):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def both(logits):
    return (
        (OPS["draft_topk"].golden("", "", {"logits": logits, "k": K}), {"k": int(K)}),
        (OPS["target_pick"].golden("", "", {"logits": logits}), {}),
    )


@TYPES
def test_rows_at_every_alignment_among_loud_neighbours(cupy, dtype):
    wide = np.full((2, 9, 3007), 99, dtype)
    wide[:, 1:, 3:-5] = noise((2, 8, 2999), dtype)
    for golden, more in both(wide[:, 1:, 3:-5].copy()):
        result = getattr(gpu, golden.op.name)(cupy.asarray(wide)[:, 1:, 3:-5], **more)
        assert_exact(golden, fetch(result))


@TYPES
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("vocabulary", [40, 4001])
def test_an_illegal_row_gets_ids_in_range(dtype, bad, vocabulary):
    logits = noise((1, 3, vocabulary), dtype)
    logits[0, 0], logits[0, 1, ::2], logits[0, 2, -1] = bad, bad, bad
    ids = run("draft_topk", {"logits": logits, "k": K})["top_token_ids"][0]
    assert all(len(set(row) & set(range(vocabulary))) == K for row in ids.tolist())
    for temperature, uniform in ((0, 0), (1, 0.5), (np.nan, np.nan), (np.inf, 1), (1e-38, -1)):
        draws = {"temperature": np.float32([temperature]), "uniform": np.float32([[uniform] * 3])}
        picks = run("target_pick", {"logits": logits, **draws})["target_predict"]
        assert ((picks >= 0) & (picks < vocabulary)).all()


def test_a_workspace_of_the_stated_size_serves_whatever_it_holds(cupy):
    logits = noise((2, 3, 3065), np.float32)
    workspace = cupy.asarray(np.full(gpu.logits_workspace_size(6, 3065), 0x7F, np.uint8))
    for golden, more in both(logits):
        function = getattr(gpu, golden.op.name)
        assert_exact(golden, fetch(function(cupy.asarray(logits), **more, workspace=workspace)))
        with pytest.raises(InputError, match="workspace has 16 bytes"):
            function(cupy.asarray(logits), **more, workspace=workspace[:16])


def test_draft_tree_takes_that_workspace_at_its_widest(cupy):
    inputs = {"logits": noise((1, 2, 1100), np.float32), "root_token": np.int32([1])}
    inputs |= {"budget": np.array(9, np.int32), "k": np.array(1024, np.int32)}
    workspace = cupy.asarray(np.full(gpu.logits_workspace_size(2, 1100), 0x7F, np.uint8))
    found = fetch(gpu.draft_tree(**upload(inputs), workspace=workspace))
    assert_exact(OPS["draft_tree"].golden("", "", inputs), found)
    assert (workspace.get()[-4:] != 0x7F).any()


def test_refusals(cupy):
    logits = cupy.empty((1, 2, 30), "float32")
    for message, call in {
        "k must be from 0 to 30, not 31": lambda: gpu.draft_topk(logits, 31),
        "depth D must be from 0 to 64": lambda: gpu.draft_topk(cupy.empty((1, 65, 2), "f4"), 1),
        "V must be from 1 to 1048576": lambda: gpu.target_pick(cupy.empty((1, 1, 2**20 + 1), "f2")),
        "last axis of logits must be contiguous": lambda: gpu.target_pick(logits[..., ::2]),
        "logits has type float64": lambda: gpu.target_pick(cupy.empty((1, 1, 2), "f8")),
        "needs uniform": lambda: gpu.target_pick(logits, temperature=cupy.empty(1, "f4")),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.hardware
def test_logits_past_two_to_the_31_elements(cupy):
    vocabulary = 2**20 - 1
    logits = cupy.zeros((33, 64, vocabulary), "float16")
    winners = np.arange(33 * 64).reshape(33, 64) * 491
    logits.reshape(-1, vocabulary)[cupy.arange(winners.size), cupy.asarray(winners.ravel())] = 1
    assert (gpu.target_pick(logits).target_predict.get() == winners).all()
    assert (gpu.draft_topk(logits, 2).top_token_ids.get()[..., 0] == winners).all()
