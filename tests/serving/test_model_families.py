"""Kimi, hybrids, windows, sinks, fp8 caches and DFlash 2 in SGLang, as `kdtr audit` judges them.

With so few tokens, trees hold most of two levels, and so steps keep several tokens.
"""

import json
import time
from collections import defaultdict
from urllib.error import HTTPError

import numpy as np
import pytest
from click.testing import CliRunner
from decoding import DEVICES, decode
from drafting import dflash
from serving_models import SMALL, saved_pair
from sglang_server import serving, shortfalls

from kdtr.cli import main

VOCABULARY, NODES, INTERVAL = 7, 48, 64
PROMPTS = [np.random.default_rng(0).integers(VOCABULARY, size=n).tolist() for n in (1, 45, 90)]
WINDOWS = {"use_sliding_window": True, "sliding_window": 6}
WINDOWS["layer_types"] = ["sliding_attention", "full_attention"]
STATES = {"mamba_track_interval": INTERVAL, "max_mamba_cache_size": 40}
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
# The checkpoint's layout, the drafter's settings and the server's flags.
SETUPS = {
    "kimi_k25": ("kimi_k25", {}, {"tp_size": 2}),
    "qwen3_5": ("qwen3_5", WINDOWS | {"lattice": True, "is_causal": False}, STATES),
    "hybrid-experts": ("qwen3_5_moe_text", {"lattice": True}, STATES | {"tp_size": 2}),
    "gpt_oss": ("gpt_oss", WINDOWS, {"page_size": 4}),
    "gemma2": ("gemma2", {}, {}),
    "gemma3": ("gemma3", WINDOWS | {"is_causal": False}, {}),
    "gemma4": ("gemma4_text", {}, {"tp_size": 2}),
    "fp8-gqa": ("qwen3", {}, FP8),
    "fp8-mla": ("kimi_k2", {}, FP8),
}
FAULTS = {
    "kimi_k25": ["no-compaction"],
    "qwen3_5": ["chain-parents"],
    "hybrid-experts": ["first-nodes-absorbed"],
    "gpt_oss": ["no-sinks", "window-pool-not-compacted", "narrower-window"],
    "gemma2": ["no-softcap"],
    "gemma3": ["no-later-keys"],
    "gemma4": ["window-pool-not-compacted"],
    "fp8-gqa": ["scales-not-read"],
    "fp8-mla": ["scales-not-read"],
}


class Served:
    def __init__(self, name, model, server, ranks):
        self.name, self.model, self.server, self.ranks = name, model, server, ranks

    def run(self, prompts, tokens, *sampling):
        """The replies, whose trace alone is then in `run.jsonl`."""
        settings = [{"max_new_tokens": tokens} | each for each in sampling or [{}] * len(prompts)]
        replies, folder = self.server.generate(prompts, *settings), self.server.folder
        names = {each["meta_info"]["id"] for each in replies}
        for _ in range(600):  # rank 0 may answer before another has written its last steps
            lines = (folder / "trace.jsonl").read_text().split("\n")[:-1]
            own = [each for each in map(json.loads, lines) if each["request"] in names]
            if len({sum(each["rank"] == r for each in own) for r in range(self.ranks)}) == 1:
                break
            time.sleep(0.1)
        (folder / "run.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in own))
        return replies

    def findings(self):
        folder = self.server.folder
        flags = "--model", folder / "model", "--drafter", folder / "drafter"
        words = "audit", folder / "run.jsonl", *flags, "--json", folder / "report.json"
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code in (0, 1), result.output
        report = json.loads((folder / "report.json").read_text())
        assert not {"verify", "commit", "pick", "draft"} & set(report["unchecked"])
        return report["findings"]


def steps_of(path):
    steps = defaultdict(list)
    for record in map(json.loads, path.read_text().splitlines()):
        steps[record["request"]] += [record] * ("parents" in record and not record.get("rank"))
    return list(steps.values())


def paths_of(step):
    paths = [()]
    for token, parent in zip(step["tokens"][1:], step["parents"][1:], strict=True):
        paths.append((*paths[parent], token))
    return paths


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=SETUPS)
def served(request, device, tmp_path_factory):
    (family, drafter, flags), folder = SETUPS[request.param], tmp_path_factory.mktemp("family")
    model, *paths = saved_pair(folder, family, VOCABULARY, **drafter)
    flags = SMALL | flags | {"speculative_num_draft_tokens": NODES, "max_running_requests": 4}
    flags["cuda_graph_bs_decode"], faults = 4, "cpu-state-tracking cpu-padding no-shared-logits"
    faults += " whole-head" * ("gemma" in family) + " sm_120" * (device == "cpu")
    if device == "cuda":
        flags["tp_size"] = 1
        if family == "gpt_oss":  # SGLang takes its weights' type from the config
            model.config.dtype = "bfloat16"
            model.config.save_pretrained(paths[0])
    if "kv_cache_dtype" in flags:  # Triton's interpreter has no bfloat16
        flags["dtype"] = "float16" if device == "cpu" else "bfloat16"
        faults += " cpu-fp8 kv-scales"
    with serving(folder, device, *paths, faults=faults, traced=True, **flags) as server:
        yield Served(request.param, model, server, flags.get("tp_size", 1))


def test_the_audit_is_clean_and_finds_each_planted_fault(served):
    """Three requests, so that a graph's batch is padded. Penalties take the step out of graphs."""
    replies = served.run(PROMPTS, 30, {}, {"temperature": 1}, {})
    assert served.findings() == []
    steps = [each for request in steps_of(served.server.folder / "run.jsonl") for each in request]
    deep = [each for each in steps if len(each["committed"]) > 2]
    later = [each for each in deep if each["committed"][0] != each["tokens"][1]]
    assert len(later) >= 10, "few steps kept several tokens below a later child"
    for prompt, reply in zip(PROMPTS[::2], replies[::2], strict=True):
        if served.server.device == "cpu" and "fp8" not in served.name:  # which runs in float32
            assert shortfalls(served.model, prompt, reply["output_ids"]).max() <= 1e-3
    served.run(PROMPTS, 10, {"presence_penalty": 1}, {}, {})
    assert served.findings() == []
    for fault in FAULTS[served.name] if served.server.device == "cpu" else ():
        served.server.plant(fault)
        served.run(PROMPTS[1:2], 16)
        served.server.plant("")
        assert served.findings(), fault


@pytest.mark.parametrize("served", ["qwen3_5"], indirect=True)
def test_a_radix_hit_restores_the_state_that_a_step_passed(served):
    def findings_after_a_hit(fault):
        served.server.plant(fault)
        prompts = [PROMPTS[2][i : i + INTERVAL - 8] for i in range(3)]
        outputs = (each["output_ids"] for each in served.run(prompts, 16))
        replies = served.run([a + b[:10] for a, b in zip(prompts, outputs, strict=True)], 8)
        assert [each["meta_info"]["cached_tokens"] for each in replies] == [INTERVAL] * 3
        return served.findings()

    assert "intermediate_ssm" not in served.server.log
    assert served.server.device == "cuda" or findings_after_a_hit("whole-path-tracked")
    assert findings_after_a_hit("") == []


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("served", ["qwen3_5"], indirect=True)
def test_dflash_2_builds_the_trees_of_the_decode_loop(served):
    """A trace has no keys for a lattice. That loop's is compared with the `dflash` package's."""
    folder = served.server.folder
    drafter = decode.DFlashDrafter(dflash.DFlash2DraftModel.from_pretrained(folder / "drafter"))
    options = {"max_new_tokens": 24, "budget": NODES - 1, "trace": folder / "own.jsonl"}
    decode.generate(served.model, PROMPTS[1:2], drafter, **options)

    def trees(name):
        return {each["prefix_len"]: set(paths_of(each)) for each in steps_of(folder / name)[0]}

    for fault in ("unary-scores", ""):
        served.server.plant(fault)
        served.run(PROMPTS[1:2], 24)
        found, wanted = trees("run.jsonl"), trees("own.jsonl")
        same = [found[prefix] == wanted[prefix] for prefix in found.keys() & wanted.keys()]
        assert len(same) >= 4
        assert all(same) == (not fault)


@pytest.mark.parametrize("served", ["qwen3_5"], indirect=True)
def test_an_image_is_refused(served):
    with pytest.raises(HTTPError) as refusal:
        served.server.generate(PROMPTS[1], {}, image_data=["data:image/png;base64,AAAA"])
    assert b"Multimodal inputs are not supported" in refusal.value.read()


@pytest.mark.parametrize(
    ("family", "faults", "flags"),
    [
        ("gpt_oss", "triton-prefill", {"page_size": 4, "chunked_prefill_size": 32}),
        ("qwen3_next", "cpu-state-tracking", STATES),
    ],
    ids=["triton-prefill", "qwen3_next"],
)
def test_tokens_are_the_models_own_after_a_radix_hit(tmp_path, family, faults, flags):
    """Triton's interpreter runs the prefill of a GPU, into the pools that the trees then read."""
    model, *paths = saved_pair(tmp_path, family, VOCABULARY)
    flags = SMALL | flags | {"speculative_num_draft_tokens": NODES, "max_running_requests": 4}
    with serving(tmp_path, "cpu", *paths, faults=faults, **flags) as server:
        for _ in range(2):
            replies = server.generate(PROMPTS, *[{"max_new_tokens": 24}] * 3)
            for prompt, reply in zip(PROMPTS, replies, strict=True):
                assert shortfalls(model, prompt, reply["output_ids"]).max() <= server.rounding
    assert replies[2]["meta_info"]["cached_tokens"] >= INTERVAL
