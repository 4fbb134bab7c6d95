"""A trained model, through the references."""

import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner
from decoding import FAULTS, assert_lossless, decode, torch, transformers
from model_extra import require_packages, unavailable

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Explain how a rainbow forms, step by step."]
LIMITS = [30, 40]
CLEAR_GAIN = 1.32  # over a chain: measured 1.41, and 1.23 with each drafter layer off by one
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


def test_a_tree_keeps_more_than_the_drafters_own_chain_unless_its_inputs_are_wrong(smollm2):
    require_packages("dflash")
    from dflash import DFlashDraftModel

    model, tokenizer = smollm2
    draft = DFlashDraftModel.from_pretrained(
        EXAMPLE.parents[1] / "smollm2-drafter", dtype=model.dtype
    )
    asked = [*QUESTIONS[1:], "Write a short story about a robot.", "Why do leaves change colour?"]
    chats = [[{"role": "user", "content": question}] for question in asked]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    chain_steps = []
    with draft.register_forward_hook(lambda *_: chain_steps.append(1)):
        texts = [
            draft.spec_generate(model, torch.tensor([p]), 49, None)[0].tolist() for p in prompts
        ]
    # The package's prefill gives the first token, so both loops start after it.
    starts = [text[: len(prompt) + 1] for text, prompt in zip(texts, prompts, strict=True)]

    def gain():
        options = {"max_new_tokens": 48, "budget": 15, "stop_tokens": []}
        result = decode.generate(model, starts, decode.DFlashDrafter(draft), **options)
        assert [a + b for a, b in zip(starts, result.tokens, strict=True)] == texts
        return len(chain_steps) / sum(map(len, result.paths))

    assert gain() > CLEAR_GAIN
    draft.target_layer_ids = [layer - 1 for layer in draft.target_layer_ids]
    assert gain() < CLEAR_GAIN


@pytest.mark.usefixtures("smollm2")
def test_the_ddtree_example_needs_no_arguments():
    require_packages("dflash")
    main = runpy.run_path(str(EXAMPLE.with_name("ddtree.py")))["main"]
    assert "def " in CliRunner().invoke(main, ["--max-new-tokens", "24"]).stdout
