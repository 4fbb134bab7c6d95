"""A trained model, through the references."""

import runpy
from pathlib import Path

import pytest
from decoding import FAULTS, assert_lossless, torch, transformers
from model_extra import unavailable

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Explain how a rainbow forms, step by step."]
LIMITS = [30, 40]
EXAMPLE = Path(__file__).parents[2] / "examples" / "decode" / "prompt_lookup.py"


@pytest.fixture
def smollm2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        unavailable(f"needs {NAME}, which cannot be loaded: {error}")


def test_the_output_is_the_models_own_and_a_fault_shows(smollm2):
    model, tokenizer = smollm2
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    answer, _ = assert_lossless(model, prompts, LIMITS, 4, FAULTS, budget=20).tokens
    assert "Paris" in tokenizer.decode(answer)
    assert answer[-1] == tokenizer.eos_token_id


@pytest.mark.usefixtures("smollm2")
def test_the_example(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert runpy.run_path(str(EXAMPLE))["main"](tmp_path) == 0
    assert capsys.readouterr().out.endswith("\nthe same as generate\n")
    assert (tmp_path / "verify_attn_gqa" / "step-0-layer-0.kdtr").exists()
