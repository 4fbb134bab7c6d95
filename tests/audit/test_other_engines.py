"""Replays of code that we didn't write, of SmolLM2's traces, and through a real SGLang server."""

import gzip
import json
from unittest.mock import patch

import pytest
from build_cache import ROOT
from click.testing import CliRunner
from decoding import decode, random_model, seed_weights, torch
from drafting import random_drafter, small_target
from sglang_server import serving
from toy_engine import replayed, run

from kdtr import InputError
from kdtr.cli import main

pytestmark = pytest.mark.slow
PROMPT = [3, 1, 4, 1, 5, 2, 6]
SMALL = {"skip_tokenizer_init": True, "context_length": 256, "grammar_backend": "none"}


def table(logits, prefix):
    values, ids = logits.float().log_softmax(-1).topk(3)
    return {f"{prefix}_token_ids": ids.tolist(), f"{prefix}_log_probs": values.tolist()}


def chains(target, generate, **settings):
    """The trace of a loop that verifies chains, from the target's passes."""
    passes = []

    def spy(module, arguments, keywords, output):
        tokens = (arguments or [keywords["input_ids"]])[0][0, -output.logits.shape[1] :]
        cache = keywords.get("cache", keywords.get("past_key_values"))
        passes.append((cache.get_seq_length() - len(tokens), tokens, output.logits[0].clone()))

    with target.register_forward_hook(spy, with_kwargs=True):
        text = generate(torch.tensor([PROMPT]))[0].tolist()
    ends = [root for root, _, _ in passes[1:]] + [len(text)]
    return [{"prompt": PROMPT, "dtype": str(target.dtype)} | settings] + [
        {"tokens": tokens.tolist(), "committed": text[root + 1 : end + 1], "prefix_len": root}
        | table(logits, "target")
        for (root, tokens, logits), end in zip(passes, ends, strict=True)
    ]


def command(folder, records, *flags):
    (path := folder / "trace.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    words = ["audit", path, "--json", folder / "report.json", *flags]
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code in (0, 1), result.output
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(
    ("dtype", "temperature", "fault", "words"),
    [
        ("float32", 0, None, None),
        ("float32", 1, None, None),
        ("bfloat16", 0, None, None),
        ("float32", 0, "layer", "layers after"),
        ("bfloat16", 0, "stale", "stale by one token"),
    ],
)
def test_the_dflash_packages_loop(tmp_path, dtype, temperature, fault, words):
    target = small_target(dtype=dtype, num_hidden_layers=3)
    target.save_pretrained(tmp_path / "model")
    (draft := random_drafter(target, selector_rank=None)).save_pretrained(tmp_path / "drafter")
    draft.target_layer_ids = [1, 2] if fault == "layer" else [0, 1]
    tables, contexts, forward = [], [], draft.forward

    def drafting(target_hidden, noise_embedding, position_ids, **more):
        hidden = forward(position_ids, None, noise_embedding, target_hidden, **more)
        if fault == "stale":
            contexts.append(target_hidden)
            root, context = position_ids[0, -hidden.shape[1]], torch.cat(contexts, 1)[:, :-1]
            positions = torch.tensor([[*range(root - 1), *range(root, root + hidden.shape[1])]])
            hidden = forward(positions, None, noise_embedding, context)
        tables.append(table(target.lm_head(hidden[0, 1:]), "top"))
        return hidden

    torch.manual_seed(0)
    with patch.object(draft, "forward", drafting):
        first, prefill, *steps = chains(
            target,
            lambda ids: draft.spec_generate(target, ids, 60, None, temperature),
            temperature=temperature,
        )
    steps = [step | each for step, each in zip(steps, tables, strict=True)]
    flags = {"model": tmp_path / "model", "drafter": tmp_path / "drafter"}
    result = replayed(tmp_path, [first, prefill, *steps], **flags)
    assert [finding.stage.value for finding in result.findings] == ["draft"] * bool(fault)
    assert not fault or words in result.findings[0].detail
    assert {"draft", "verify", "commit", "output"} <= {stage.value for stage in result.checked}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("layers", "stages"), [([0, 1], []), ([1, 2], ["draft"])])
def test_dflash_2s_nodes_must_be_its_candidates(tmp_path, dtype, layers, stages):
    target = small_target(dtype=dtype, vocab_size=40, num_hidden_layers=3)
    target.save_pretrained(tmp_path)
    (draft := random_drafter(target, lattice=True)).save_pretrained(tmp_path / "drafter")
    draft.target_layer_ids, trace = layers, tmp_path / "own.jsonl"
    decode.generate(target, [PROMPT], decode.DFlashDrafter(draft), max_new_tokens=20, trace=trace)
    records = map(json.loads, trace.read_text().splitlines())
    report = command(tmp_path, records, "--model", tmp_path, "--drafter", tmp_path / "drafter")
    assert [finding["stage"] for finding in report["findings"]] == stages
    assert "draft" not in report["unchecked"]
    assert not stages or "layers after" in report["findings"][0]["detail"]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 5}])
def test_transformers_assisted_generation(tmp_path, sampling):
    (target := small_target()).save_pretrained(tmp_path)
    assistant = small_target(num_hidden_layers=1)
    assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=3)
    options = {"assistant_model": assistant, "max_new_tokens": 150, "do_sample": bool(sampling)}
    torch.manual_seed(0)
    records = chains(target, lambda ids: target.generate(ids, **options, **sampling), **sampling)
    report = command(tmp_path, records, "--model", tmp_path)
    assert (report["passed"], report["findings"]) == (True, [])
    assert report["tokens_per_step"] > 1


@pytest.mark.parametrize(
    ("name", "lines", "stages"),
    [
        ("sound-logged", 8, []),
        ("twice-logged", 6, ["positions"]),
        ("layer", 4, ["draft"]),
        ("slot", 3, ["verify"]),
        ("row", 3, ["pick"]),
        ("rejected", 5, ["commit"]),
    ],
)
def test_the_start_of_each_sample_trace(tmp_path, name, lines, stages):
    text = gzip.decompress((ROOT / "tests/data/traces" / f"{name}.jsonl.gz").read_bytes())
    records = [r for r in map(json.loads, text.splitlines()) if r["request"] == 0][:lines]
    flags = "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags += "--drafter", ROOT / "examples" / "smollm2-drafter"
    report = command(tmp_path, records, *flags)
    assert [finding["stage"] for finding in report["findings"][:1]] == stages


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """SGLang's own DFLASH: an engine to audit, and a prefill to replay through."""
    folder = tmp_path_factory.mktemp("served")
    (model := random_model("qwen3", vocab_size=40, num_hidden_layers=3)).save_pretrained(folder)
    own = {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 1]}}
    draft = random_drafter(model, selector_rank=None, head_dim=128, **own)
    seed_weights(draft, 2)
    draft.save_pretrained(folder / "drafter")
    flags = {"speculative_algorithm": "DFLASH", "attention_backend": "kdtr", "faults": "any-device"}
    with serving(folder, "cpu", folder, folder / "drafter", **SMALL, **flags) as server:
        yield model, folder, server


def test_sglangs_dflash(served, tmp_path):
    """On a CPU it lacks its sampling kernel, and verifies greedily at any temperature."""
    _, folder, server = served
    records = []
    for settings in ({}, {"temperature": 0.8, "top_p": 0.9}):
        [reply] = server.generate(PROMPT, {"max_new_tokens": 80} | settings)
        record = {"request": len(records), "prompt": PROMPT, "committed": reply["output_ids"]}
        records.append(record | settings | {"dtype": "float32"})
    for flags in (("--model", folder), ("--server", server.url)):
        assert command(tmp_path, records[:1], *flags)["passed"]
        [finding] = command(tmp_path, records, *flags)["findings"]
        assert (finding["stage"], finding["request"]) == ("output", 1)


def test_a_server_judges_sound_samples(served, tmp_path):
    records = run(served[0], shows="output", steps=60, temperature=0.8, top_p=0.9)
    result = replayed(tmp_path, records, server=served[2].url)
    assert not result.findings
    assert any("sampled tokens fit" in note for note in result.notes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "stage"), [(None, None), ("slot", "verify"), ("twice", "commit"), ("row", "pick")]
)
def test_a_server_replays(served, tmp_path, dtype, fault, stage):
    model = random_model("qwen3", dtype=dtype, vocab_size=40, num_hidden_layers=3)
    result = replayed(tmp_path, run(model, fault, steps=6), server=served[2].url)
    assert [finding.stage.value for finding in result.findings] == [stage] * bool(fault)


def test_a_model_that_is_no_drafter_is_refused(tmp_path):
    small_target().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"--drafter .* cannot be loaded"):
        replayed(tmp_path, [{"prompt": [1], "committed": [2]}], model=tmp_path, drafter=tmp_path)


def test_a_server_that_refuses_is_quoted(served, tmp_path):
    for url, token in ((served[2].url, 40), (served[2].url + "/nothing", 1)):
        with pytest.raises(InputError, match="refused a request"):
            replayed(tmp_path, [{"prompt": [1, 2], "committed": [token]}], server=url)
