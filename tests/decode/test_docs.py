"""The examples on the page about decoding."""

from functools import partial

from decoding import own_generate, random_model, torch
from doc_examples import run_example
from drafting import random_drafter

run = partial(run_example, "docs/decoding.md")
TINY = {"hidden_size": 32, "intermediate_size": 8, "head_dim": 8}


def idle(model):
    return lambda sequences: torch.zeros(len(sequences), 0, model.config.vocab_size)


def test_generate():
    model = random_model("llama", vocab_size=3600, num_hidden_layers=1, **TINY)
    result = run("3575", model=model, drafter=idle(model))["result"]
    assert result.tokens == own_generate(model, [[1, 504, 3575], [1, 9]], [64, 20])


def test_dflash(tmp_path, capsys):
    model = random_model("qwen3", **TINY)
    random_drafter(model).save_pretrained(tmp_path)
    result = run("DFlashDrafter", model=model, prompts=[[5, 6]], draft_name=tmp_path)["result"]
    assert result.tokens == own_generate(model, [[5, 6]], [20])
    assert capsys.readouterr().out.endswith(" tokens a step\n")


def test_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = random_model("llama", num_hidden_layers=4, **TINY)
    run("Recording", model=model, prompts=[[5, 6]], drafter=idle(model))
    assert (tmp_path / "steps" / "verify_attn_gqa" / "step-10-layer-3.kdtr").exists()
