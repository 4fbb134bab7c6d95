"""SGLang serves random models through trees, and gives transformers' tokens.

The vocabulary is smaller than the tree, so even a random drafter has most steps accept a node.
"""

import itertools
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from decoding import DEVICES, torch
from serving_models import BLOCK, SMALL, saved_pair
from sglang_server import serving, shortfalls

VOCABULARY = 40
RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(VOCABULARY, size=size).tolist() for size in (1, 5, 23, 64, 150)]


@pytest.fixture(scope="module", params=DEVICES)
def gqa(request, tmp_path_factory):
    """Pages of 16, prefill in chunks, and so small a pool that requests are retracted."""
    folder = tmp_path_factory.mktemp("gqa")
    model, *paths = saved_pair(folder, "qwen3")
    flags = {"page_size": 16, "chunked_prefill_size": 64, "max_total_tokens": 2560}
    flags |= {"speculative_num_draft_tokens": 64, "schedule_conservativeness": 0.01}
    with serving(folder, request.param, *paths, faults="", **SMALL, **flags) as server:
        yield model, server


def wrong_share(model, server, prompts=PROMPTS, **sampling):
    sampling = {"max_new_tokens": 40} | sampling
    replies = server.generate(prompts, *[sampling] * len(prompts))
    assert [len(each["output_ids"]) for each in replies] == [sampling["max_new_tokens"]] * len(
        prompts
    )
    steps = sum(each["meta_info"]["spec_verify_ct"] for each in replies)
    assert steps < 0.9 * (sampling["max_new_tokens"] - 1) * len(prompts), "few drafts were accepted"
    outputs = (each["output_ids"] for each in replies)
    gaps = [shortfalls(model, *pair, sampling) for pair in zip(prompts, outputs, strict=True)]
    return np.mean(np.concatenate(gaps) > server.rounding)


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"repetition_penalty": 1.5},
        {"frequency_penalty": 0.3, "presence_penalty": 0.7},
        {"logit_bias": {"3": 2.0, "7": -50.0}},
    ],
    ids=str,
)
def test_greedy_output_is_the_models_own(gqa, sampling):
    assert wrong_share(*gqa, **sampling) == 0


@pytest.mark.parametrize("gqa", ["cpu"], indirect=True)
@pytest.mark.parametrize("fault", ["no-compaction", "causal-mask"])
def test_a_planted_fault_changes_the_output(gqa, fault):
    gqa[1].plant(fault)
    share = wrong_share(*gqa)
    gqa[1].plant("")
    assert share > 0.1


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 1.3}, {"temperature": 0.8, "top_k": 9, "top_p": 0.7, "min_p": 0.2}],
    ids=str,
)
def test_sampled_output_has_the_models_distribution(gqa, sampling):
    """Each token's place in its own distribution, spread over its share, must be uniform."""
    model, server = gqa
    replies = server.generate(PROMPTS[1], *[sampling | {"max_new_tokens": 40}] * 60)
    tokens = torch.tensor([PROMPTS[1] + each["output_ids"] for each in replies])
    logits = model(tokens).logits[:, len(PROMPTS[1]) - 1 : -1].detach().flatten(0, 1)
    probs, ids = (logits / sampling["temperature"]).softmax(-1).sort(descending=True)
    kept = (probs.cumsum(-1) - probs <= sampling.get("top_p", 1)) & (
        (torch.arange(VOCABULARY) < sampling.get("top_k", VOCABULARY))
        & (probs >= sampling.get("min_p", 0) * probs[:, :1])
    )
    probs = probs * kept / (probs * kept).sum(-1, keepdim=True)
    drawn = ids == tokens[:, len(PROMPTS[1]) :].reshape(-1, 1)
    assert (~kept[drawn]).float().mean() <= server.rounding / 5
    places = probs.cumsum(-1)[drawn].numpy() - probs[drawn].numpy() * RNG.random(len(probs))
    distance = np.abs(np.sort(places) - np.linspace(0, 1, len(places))).max()
    assert distance < 2.7 / len(places) ** 0.5  # Kolmogorov's bound, for a false alarm in a million


def test_log_probs_are_those_of_the_committed_path(gqa):
    model, server = gqa
    options = {"return_logprob": True, "top_logprobs_num": 2}
    replies = server.generate(PROMPTS[:3], *[{"max_new_tokens": 20}] * 3, **options)
    for prompt, reply in zip(PROMPTS, replies, strict=False):
        logits = model(torch.tensor([prompt + reply["output_ids"]])).logits.detach()
        wanted, found = logits[0, len(prompt) - 1 : -1].log_softmax(-1), reply["meta_info"]
        assert [each[1] for each in found["output_token_logprobs"]] == reply["output_ids"]
        rows = zip(
            wanted, found["output_token_logprobs"], found["output_top_logprobs"], strict=True
        )
        for row, own, best in rows:
            for log_prob, token, _ in (own, *best):
                assert log_prob == pytest.approx(row[token].item(), abs=server.rounding)


def test_a_stream_ends_at_the_first_stop_token(gqa):
    model, server = gqa
    whole = server.generate(PROMPTS[2], {"max_new_tokens": 30})[0]["output_ids"]
    stop = list(dict.fromkeys(whole))[4]
    *_, last = parts = list(
        server.stream(PROMPTS[2], {"stop_token_ids": [stop], "max_new_tokens": 30})
    )
    assert len(parts) > 1
    assert last["output_ids"].index(stop) == len(last["output_ids"]) - 1
    assert shortfalls(model, PROMPTS[2], last["output_ids"]).max() <= server.rounding


def test_a_request_may_run_to_the_end_of_its_context(gqa):
    model, server = gqa
    prompt = PROMPTS[4] + PROMPTS[3] + PROMPTS[2]
    output = server.generate(prompt, {"max_new_tokens": 256 - len(prompt) - 2})[0]["output_ids"]
    assert len(prompt + output) == 256 - 2
    assert shortfalls(model, prompt, output).max() <= server.rounding


def test_a_thousand_mixed_requests_are_right_and_leak_no_slot(gqa):
    """SGLang counts the slots whenever it is idle, and stops if one is lost."""
    model, server = gqa
    kinds = [{}, {}, {"temperature": 1}, {"presence_penalty": 1}, {"stop_token_ids": [1, 2, 3]}]

    def request(i):
        prompt = PROMPTS[i % 5] + [i % 7] * (i % 3)
        sampling = kinds[i // 5 % 5] | {"max_new_tokens": 100 if i % 100 < 12 else 1 + i % 6}
        if i % 50 == 0:
            stream = server.stream(prompt, sampling, rid=f"r{i}")
            first = next(stream)
            server.open("/abort_request", {"rid": f"r{i}"}).close()
            *_, reply = first, *stream
        else:
            (reply,) = server.generate(prompt, sampling)
        greedy = "temperature" not in sampling
        assert (
            not greedy
            or shortfalls(model, prompt, reply["output_ids"], sampling).max() <= server.rounding
        )
        return reply["meta_info"]

    with ThreadPoolExecutor(32) as clients:
        facts = list(clients.map(request, range(1000)))
    assert any(each["cached_tokens"] for each in facts)
    assert any(each["num_retractions"] for each in facts)
    assert any(each["finish_reason"]["type"] == "abort" for each in facts)
    server.plant("")
    assert wrong_share(model, server) == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        # It chooses its sizes. A larger batch of experts would need sglang-kernel.
        ("kimi_k2", {"max_running_requests": 4}),
        ("qwen3", {"speculative_num_draft_tokens": 3, "disable_overlap_schedule": True}),
    ],
)
def test_other_models_and_sizes(tmp_path, device, family, flags):
    model, *paths = saved_pair(tmp_path, family)
    with serving(tmp_path, device, *paths, traced=True, **SMALL, **flags) as server:
        server.generate(PROMPTS[0][:3], {"max_new_tokens": 0}, return_logprob=True)  # not traced
        replies = server.generate(PROMPTS, *[{"max_new_tokens": 60}] * 5)
    traced = defaultdict(list)
    for record in map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines()):
        traced[record["request"]] += record.get("committed", [])
    assert traced == {each["meta_info"]["id"]: each["output_ids"] for each in replies}
    pairs = zip(PROMPTS, (each["output_ids"] for each in replies), strict=True)
    gaps = np.concatenate([shortfalls(model, *pair) for pair in pairs])
    # In bfloat16, a near-tie in a router sends a few tokens to another expert.
    assert np.mean(gaps > server.rounding) <= (0.03 if device == "cuda" else 0)
    assert sum(each["meta_info"]["spec_verify_ct"] for each in replies) < 59 * 5
    facts, width = replies[0]["meta_info"], flags.get("speculative_num_draft_tokens", BLOCK)
    assert facts["spec_num_proposed_drafts"] == facts["spec_verify_ct"] * (width - 1)


@pytest.mark.gpu
@pytest.mark.hardware
def test_quantized_weights_are_served(tmp_path):
    """SGLang rounds them to fp8 as it loads, which moves the logits more than bfloat16 does."""
    model, *paths = saved_pair(tmp_path, "qwen3")
    flags = {"quantization": "fp8", "speculative_num_draft_tokens": 48, "max_running_requests": 4}
    with serving(tmp_path, "cuda", *paths, **SMALL, **flags) as server:
        server.rounding *= 4
        assert wrong_share(model, server) == 0


def test_two_ranks_agree_by_construction(tmp_path):
    """MLA with experts, over gloo. The second rank's shard of the vocabulary is mostly padding."""
    model, *paths = saved_pair(tmp_path, "kimi_k25")
    flags = {"tp_size": 2, "speculative_num_draft_tokens": 48}
    with serving(tmp_path, "cpu", *paths, faults="shards no-gathering", **SMALL, **flags) as server:
        assert wrong_share(model, server, PROMPTS[:3]) == 0
        server.plant("shards")
        assert wrong_share(model, server, PROMPTS[:3], presence_penalty=1) == 0
        server.plant("noisy-ranks")  # rank 1 sees other logits, as it may at a near-tie
        assert wrong_share(model, server, PROMPTS[:3]) == 0
        server.plant("noisy-ranks own-picks")
        *_, part = itertools.islice(server.stream(PROMPTS[2], {"max_new_tokens": 200}), 25)
        assert shortfalls(model, PROMPTS[2], part["output_ids"]).max() > 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"enable_lora": True}, "DDTREE does not serve --enable-lora"),
        ({"return_hidden_states_mode": "last"}, "--enable-return-hidden-states, which SGLang sets"),
        ({"speculative_num_draft_tokens": 1}, "must be from 2 to 1025, not 1"),
        ({"kv_cache_dtype": "bfloat16"}, "does not serve a KV cache of torch.bfloat16"),
    ],
    ids=["lora", "derived-flag", "one-node", "cache-type"],
)
def test_anything_else_is_refused_at_start_up(tmp_path, flags, message):
    _, model, drafter = saved_pair(tmp_path, "qwen3")
    with (
        pytest.raises(ChildProcessError, match=message),
        serving(tmp_path, "cpu", model, drafter, **SMALL, **flags),
    ):
        pass


def test_scales_on_a_shared_cache_are_refused(tmp_path):
    _, *paths = saved_pair(tmp_path, "gemma4_text")
    flags = SMALL | {"kv_cache_dtype": "fp8_e4m3", "dtype": "float16"}
    with (
        pytest.raises(ChildProcessError, match="fp8 scales on a KV cache that layers share"),
        serving(tmp_path, "cpu", *paths, faults="cpu-fp8 kv-scales", **flags),
    ):
        pass


def test_a_drafter_that_needs_the_models_mtp_head_is_refused(tmp_path):
    _, model, drafter = saved_pair(tmp_path, "qwen3")
    config = json.loads((drafter / "config.json").read_text())
    config["dflash_config"]["mtp_t1_residual"] = True
    (drafter / "config.json").write_text(json.dumps(config))
    with (
        pytest.raises(ChildProcessError, match="does not serve a drafter with an MTP head"),
        serving(tmp_path, "cpu", model, drafter, **SMALL),
    ):
        pass
