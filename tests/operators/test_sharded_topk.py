"""`sharded_draft_topk` gives every rank `draft_topk`'s outputs for the whole vocabulary."""

import multiprocessing
import os

import pytest
from decoding import DEVICES, torch

import kdtr.torch as ops
from kdtr.torch.sharded import merged_topk

SHARDS = {2: [700, 300], 8: [128, 128, 3, 300, 0, 1, 240, 200]}
KS = 0, 1, 64, 1000


def whole():
    """With ties across shards, a row of few finite logits, and one that lies in a single shard."""
    logits = torch.randn(3, 4, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    logits[0, 0] = 1
    logits[0, 1, torch.arange(1000) % 100 != 7] = -torch.inf
    logits[0, 2, :900] = -torch.inf
    return logits


def shards(ranks, padding):
    starts = torch.tensor([0, *SHARDS[ranks]]).cumsum(0).tolist()
    parts = (
        torch.nn.functional.pad(each, (0, padding * bool(each.shape[-1])), value=-torch.inf)
        for each in whole().split(SHARDS[ranks], -1)
    )
    return list(zip(parts, starts, strict=False))


def assert_whole(found, k):
    wanted = ops.draft_topk(whole(), k)
    assert torch.equal(found.top_token_ids.cpu(), wanted.top_token_ids)
    tolerance = 2e-6 if found.top_log_probs.is_cuda else 0
    torch.testing.assert_close(
        found.top_log_probs.cpu(), wanted.top_log_probs, atol=tolerance, rtol=0
    )


def run_rank(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for padding in 0, 24:
        logits, first_token = shards(ranks, padding)[-1 - rank]  # in any order
        for k in KS:
            assert_whole(ops.sharded_draft_topk(logits, k, first_token), k)


@pytest.mark.parametrize("ranks", SHARDS)
def test_every_process_gets_the_whole_answer(ranks, tmp_path):
    start, store = multiprocessing.get_context("fork").Process, (tmp_path / "store").as_uri()
    processes = [start(target=run_rank, args=(i, ranks, store), daemon=True) for i in range(ranks)]
    for each in processes:
        each.start()
    for each in processes:
        each.join(120)
    assert [each.exitcode for each in processes] == [0] * ranks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("k", KS)
def test_the_shards_messages_merge_on_any_device(device, k):
    messages = []
    for logits, first_token in shards(8, 24):
        gather = lambda message: messages.append(message) or torch.stack(messages)  # noqa: E731
        found = merged_topk(logits.to(device), k, first_token, gather)
    assert_whole(found, k)
