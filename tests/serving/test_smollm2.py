"""SmolLM2 and its trained drafter in SGLang: text, grammars, and trees against the chain."""

import json
import re
import subprocess
import sys

import pytest
from build_cache import ROOT
from decoding import DEVICES, transformers
from sglang_server import downloaded, environment, serving, shortfalls

DRAFTER = ROOT / "examples" / "smollm2-drafter"
QUESTIONS = "Why is the sky blue?", "Write a Python function that reverses a string."


@pytest.fixture(scope="module")
def folder():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


@pytest.fixture(scope="module")
def prompts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module", params=DEVICES)
def server(request, folder, tmp_path_factory):
    flags = {"speculative_num_draft_tokens": 32, "max_running_requests": 4}
    with serving(
        tmp_path_factory.mktemp("smol"), request.param, folder, DRAFTER, **flags
    ) as server:
        yield server


def tokens_a_step(replies):
    facts = [each["meta_info"] for each in replies]
    return sum(f["completion_tokens"] - 1 for f in facts) / sum(f["spec_verify_ct"] for f in facts)


def test_trees_keep_more_tokens_a_step_than_sglangs_chain(server, folder, model, prompts, tmp_path):
    """The chain runs on kdtr's attention too. A wrong input to the drafter would lose to it."""
    settings = [{"max_new_tokens": 48}] * len(prompts)
    flags = {"speculative_algorithm": "DFLASH", "attention_backend": "kdtr", "faults": "any-device"}
    with serving(
        tmp_path, server.device, folder, DRAFTER, max_running_requests=4, **flags
    ) as dflash:
        chain = dflash.generate(prompts, *settings)
    tree = server.generate(prompts, *settings)
    for prompt, reply in zip(prompts * 2, chain + tree, strict=True):
        assert shortfalls(model, prompt, reply["output_ids"]).max() <= 4 * server.rounding
    assert tokens_a_step(tree) > 1.1 * tokens_a_step(chain) > 2


def test_grammars_and_stop_strings_hold_along_the_path(server, prompts):
    pattern = r"The sky is (green|red) because [a-z ]{10,30}\."
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    schema = json.dumps(schema | {"additionalProperties": False})
    kinds = {"regex": pattern}, {"json_schema": schema}, {"stop": ["blue"]}, {}
    replies = server.generate(prompts[0], *({"max_new_tokens": 32} | each for each in kinds))
    matched, parsed, stopped, plain = (each["text"] for each in replies)
    assert re.fullmatch(pattern, matched)
    assert isinstance(json.loads(parsed)["a"], bool)
    assert stopped == plain[: plain.index("blue")]
    assert tokens_a_step(replies[:1]) > 1


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", 0), ("auto", 0.15)])  # auto: bfloat16
def test_the_engine_needs_only_the_two_flags(folder, model, prompts, tmp_path, dtype, rounding):
    program = f"""
import sglang
if __name__ == "__main__":
    engine = sglang.Engine(
        model_path={folder!r}, device="cpu", dtype={dtype!r}, max_total_tokens=2048,
        speculative_algorithm="DDTREE", speculative_draft_model_path={str(DRAFTER)!r},
    )
    reply = engine.generate(input_ids={prompts[0]}, sampling_params=dict(top_k=1, max_new_tokens=9))
    print(reply["output_ids"], flush=True)
    engine.shutdown()
"""
    (tmp_path / "engine.py").write_text(program)
    command, env = [sys.executable, tmp_path / "engine.py"], environment(tmp_path, "cpu")
    output = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
    assert len(output) == 9
    assert shortfalls(model, prompts[0], output).max() <= rounding
