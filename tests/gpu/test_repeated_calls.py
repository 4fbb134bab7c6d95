"""A call with `out=` is planned once, and what is kept for it can never give a wrong answer."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device import assert_exact, fetch, golden

from kdtr import InputError, gpu, reference
from kdtr.bench.workload import upload
from kdtr.fixtures.registry import OPS
from kdtr.gpu.runtime import repeat
from kdtr.gpu.runtime.plan import Plan

pytestmark = pytest.mark.gpu


@pytest.fixture
def plans(monkeypatch):
    """The names of the ops that have been planned."""
    made, plan = [], Plan.__init__
    monkeypatch.setattr(repeat, "_cache", type(repeat._cache)())
    monkeypatch.setattr(Plan, "__init__", lambda *a: made.append(a[1].name) or plan(*a))
    return made


@pytest.fixture
def logits(cupy):
    return cupy.asarray(np.random.default_rng(0).standard_normal((2, 2, 8), np.float32))


def assert_top(result, logits, k):
    wanted = reference.draft_topk(logits.get(), k).top_token_ids
    np.testing.assert_array_equal(result.top_token_ids.get(), wanted)


@pytest.mark.parametrize("op", OPS)
def test_a_repeated_call_is_not_planned_again(cupy, plans, op):
    expected = golden(f"{op}/default")
    function, arguments = getattr(gpu, op), upload(expected.inputs)
    out = function(**arguments)
    function(**arguments, out=out)
    fresh = upload(expected.inputs)
    for name, buffer in vars(out).items():
        buffer.view("uint8")[...] = fresh[name].view("uint8") if name in fresh else 0x7F
    plans.clear()
    result = function(**arguments, out=out)
    assert not plans
    assert all(getattr(result, name) is buffer for name, buffer in vars(out).items())
    assert_exact(expected, fetch(result))


def test_other_arrays_at_the_same_address_are_read_as_they_are(logits, plans):
    out = gpu.draft_topk(logits, 3)
    views = logits, logits.transpose(1, 0, 2), logits[..., :5], logits.view("float16")[..., 1:]
    logits.view("uint32")[...] &= 0xBFFFBFFF  # finite as float16 too
    for view in (*views, logits.view("float16")[..., :8], *views):
        assert_top(gpu.draft_topk(view, 3, out=out), view, 3)
    assert len(plans) == 6


@pytest.mark.hardware
def test_every_tensor_of_a_list_is_checked_again(torch, plans):
    with torch.device("cuda"):
        layers = [torch.arange(16.0).view(1, 4, 4).clone() for _ in range(3)]
        table, prefix_len = torch.zeros(1, 1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
        path, commit_len = torch.tensor([[0, 2]]), torch.tensor([2])

    def compact():
        gpu.kv_compact(layers, table, prefix_len, path, commit_len, out={"cache": layers})

    whole = layers[-1].view(4, 4)
    compact()
    layers[0] = layers[0].view(1, 4, 4)  # another object, but the same tensor
    compact()
    assert len(plans) == 1

    whole.copy_(torch.arange(16).view(4, 4))
    layers[-1].as_strided_((1, 4, 2), (16, 4, 1))
    compact()
    assert whole[1].tolist() == [8, 9, 6, 7]
    layers[-1] = layers[-1].view(torch.float16)[..., :2]
    whole.copy_(torch.arange(16).view(4, 4))
    compact()
    assert whole[1].tolist() == [8, 5, 6, 7]
    layers[-1] = layers[-1][:, :3]
    with pytest.raises(InputError, match="has shape"):
        compact()


def test_a_repeated_call_is_still_checked(logits):
    out = gpu.draft_topk(logits, 1)
    gpu.draft_topk(logits, 1, out=out)
    for arguments, message in [
        ((logits, True), "k must be an integer"),
        ((logits, 1.0), "k must be an integer"),
        ((logits, 2), "has shape"),
        ((logits[:1], 1), "has shape"),
        ((logits.view("int32"), 1), "has type int32"),
        ((logits[..., ::2], 1), "must be contiguous"),
    ]:
        with pytest.raises(InputError, match=message):
            gpu.draft_topk(*arguments, out=out)


def test_outputs_that_out_leaves_out_are_new_each_time(logits):
    out = {"top_token_ids": gpu.draft_topk(logits, 3).top_token_ids}
    first, second = (gpu.draft_topk(logits, 3, out=out) for _ in range(2))
    assert first.top_log_probs.data.ptr != second.top_log_probs.data.ptr


def test_the_cache_is_bounded_and_keeps_no_array_alive(logits, plans, monkeypatch):
    monkeypatch.setattr(repeat, "MOST_CALLS", 3)
    out, copies = gpu.draft_topk(logits, 3), [logits.copy() for _ in range(5)]
    for index in range(5):
        gpu.draft_topk(copies[index], 3, out=out)
    assert len(repeat._cache.calls) == 3
    last = weakref.ref(copies.pop())
    assert last() is None


def test_a_growing_batch_pins_little_scratch_memory(cupy, monkeypatch):
    monkeypatch.setattr(repeat._cache, "calls", {})
    for batch in range(1, 25):
        logits = cupy.asarray(np.zeros((batch, 1, 40), np.float32))
        gpu.draft_topk(logits, 3, out=gpu.draft_topk(logits, 3))
    held = {id(call.scratch) for call in repeat._cache.calls.values()}
    assert len(repeat._cache.calls) == 24
    assert len(held) <= 6


@pytest.mark.hardware
def test_threads_on_one_stream_share_no_workspace(cupy):
    def work(seed):
        logits = cupy.asarray(np.random.default_rng(seed).standard_normal((1, 4, 9000), "f4"))
        outs = [gpu.draft_topk(logits, 8) for _ in range(50)]
        for out in outs * 10:
            gpu.draft_topk(logits, 8, out=out)
        for out in outs:
            assert_top(out, logits, 8)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.hardware
def test_a_cached_call_follows_its_stream_and_can_be_captured(cupy, logits):
    out = gpu.draft_topk(logits, 3)
    gpu.draft_topk(logits, 3, out=out)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        gpu.draft_topk(logits, 3, out=out)
        graph = stream.end_capture()
        logits *= -1
        graph.launch()
        assert_top(out, logits, 3)
