"""Limits, stop tokens, sampling, drafters and bad arguments."""

import numpy as np
import pytest
from decoding import DEVICES, decode, own_generate, random_model, random_prompts, speculate, torch

from kdtr import InputError

PROMPTS, VOCABULARY = random_prompts(5, 1, 9), 499


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.fixture(scope="module")
def expected(model):
    return own_generate(model, PROMPTS, [12] * 3)


def blind(depth=2, vocabulary=VOCABULARY, dtype=torch.float32):
    return lambda sequences: torch.zeros(len(sequences), depth, vocabulary, dtype=dtype)


@pytest.mark.parametrize("limit", range(7))
def test_a_limit_or_a_stop_token_cuts_a_path_anywhere(model, expected, limit):
    stop, limits = expected[2][limit], [limit, 0, 12]
    result = speculate(model, PROMPTS, limits, expected, stop_tokens=stop, top_k=None)
    for tokens, answer, most in zip(result.tokens, expected, limits, strict=True):
        assert tokens == answer[: min(most, [*answer, stop].index(stop) + 1)]
    assert [sum(map(len, paths)) for paths in result.paths] == list(map(len, result.tokens))


def test_stop_tokens_default_to_the_models(model, expected, monkeypatch):
    monkeypatch.setattr(model.generation_config, "eos_token_id", [expected[0][2], expected[1][0]])
    stopped = decode.generate(model, PROMPTS[:2], blind(), max_new_tokens=5)
    assert stopped.tokens == [expected[0][:3], expected[1][:1]]
    endless = decode.generate(model, PROMPTS[:2], blind(), max_new_tokens=5, stop_tokens=[])
    assert endless.tokens == [expected[0][:5], expected[1][:5]]


@pytest.mark.parametrize(
    ("drafter", "budget"),
    [
        (blind(depth=0), 4),
        (blind(), 0),
        (blind(depth=1), VOCABULARY + 9),
        (blind(dtype=torch.float64), 4),
        (blind(dtype=torch.bfloat16), 4),
    ],
)
def test_any_drafter_and_budget_give_the_same_tokens(model, expected, drafter, budget):
    result = decode.generate(model, PROMPTS[:1], drafter, max_new_tokens=3, budget=budget)
    assert result.tokens == [expected[0][:3]]


def test_a_finished_requests_draft_is_ignored(model, expected):
    def drafter(sequences):
        return blind()(sequences).index_fill(0, torch.tensor(0), torch.nan)

    result = decode.generate(model, PROMPTS[:2], drafter, max_new_tokens=[0, 3])
    assert result.tokens == [[], expected[1][:3]]
    assert decode.generate(model, [], drafter, max_new_tokens=3).tokens == []


def test_progress_sees_every_step(model):
    seen = []
    options = {"max_new_tokens": 3, "progress": lambda so_far: seen.append(len(so_far.tokens[0]))}
    decode.generate(model, PROMPTS[:1], blind(depth=0), **options)
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_prompt_takes_few_passes(device):
    model, widths = random_model("mistral", device, num_hidden_layers=1), []
    prompts = random_prompts(1100)
    expected = own_generate(model, prompts, [2])
    model.model.norm.register_forward_hook(lambda _, given, output: widths.append(output.shape[1]))
    result = decode.generate(model, prompts, blind(), max_new_tokens=2, budget=2, graph=False)
    assert (result.tokens, widths[:3]) == (expected, [1024, 76, 3])


@pytest.mark.parametrize("device", DEVICES)
def test_sampling_has_the_models_distribution(device):
    vocabulary, draws, temperature = 4, 600, 1.5
    model = random_model("qwen3", device, vocab_size=vocabulary)
    with torch.no_grad():
        logits = model(torch.tensor([[2, first] for first in range(4)], device=device)).logits
    chances = (logits.double() / temperature).softmax(dim=-1).cpu().numpy()
    wanted = draws * chances[0, 0, :, None] * chances[:, 1]

    def sample(temperatures, seed):
        prompts, drafter = [[2]] * len(temperatures), blind(1, vocabulary)
        options = {"max_new_tokens": 2, "budget": 2, "temperature": temperatures, "seed": seed}
        return decode.generate(model, prompts, drafter, **options).tokens

    greedy, *sampled = sample([0] + [temperature] * draws, seed=0)
    assert [greedy] == own_generate(model, [[2]], [2])
    counts = np.zeros_like(wanted)
    np.add.at(counts, tuple(np.transpose(sampled)), 1)
    assert ((counts - wanted) ** 2 / wanted).sum() < 37.7  # chi-squared, 15 degrees, p = 0.001
    assert sample([1] * 9, seed=1) == sample([1] * 9, seed=1) != sample([1] * 9, seed=2)


@pytest.mark.parametrize("device", DEVICES)
def test_each_request_samples_from_what_its_filters_leave(device):
    model, draws = random_model("qwen3", device, vocab_size=8), 50
    with torch.no_grad():
        logits = model(torch.tensor([[2]], device=device)).logits[0, 0]
    chances, order = (each.tolist() for each in (logits / 3).softmax(0).sort(descending=True))
    filters = {
        "top_k": [2, 0, 0] * draws,
        "top_p": [1, sum(chances[:3]) - chances[2] / 2, 1] * draws,
        "min_p": [0, 0, (chances[3] + chances[4]) / 2 / chances[0]] * draws,
    }
    options = {"max_new_tokens": 1, "budget": 0, "temperature": 3, "seed": 0, "graph": False}
    result = decode.generate(model, [[2]] * 3 * draws, blind(0, 8), **options, **filters)
    drawn = [{token for (token,) in result.tokens[kind::3]} for kind in range(3)]
    assert drawn == [set(order[:2]), set(order[:3]), set(order[:4])]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": "Hello"}, "prompts must be a list, not str"),
        ({"prompts": [1, 2]}, r"prompts\[0\] must be a list, not int"),
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [[1, VOCABULARY]]}, r"prompts\[0\]\[1\] must be from 0 to 498"),
        ({"max_new_tokens": [1, 2]}, "max_new_tokens has 2 values for 3 prompts"),
        ({"max_new_tokens": -1}, "max_new_tokens must be from 0"),
        ({"max_new_tokens": 10**9}, "needs 3,072.0 GB.*lower max_new_tokens"),
        ({"stop_tokens": [1.5]}, r"stop_tokens\[0\] must be an integer"),
        ({"temperature": [0, -1, 0]}, r"temperature\[1\] must be finite and not negative"),
        ({"top_k": -1}, "top_k must be from 0"),
        ({"top_p": [1, 1, 1.5]}, r"top_p\[2\] must be from 0 to 1"),
        ({"min_p": "much"}, "min_p must be"),
        ({"progress": True}, "progress must be callable"),
        ({"graph": "no"}, "graph must be"),
        ({"budget": 1025}, "budget must be from 0 to 1024"),
        ({"page_size": 0}, "page_size must be from 1"),
        ({"seed": -1}, "seed must be from 0"),
        ({"record": "folder"}, "record must be a Recording"),
        ({"record": decode.Recording("unused", layers=[2])}, "layer must be from 0 to 1"),
        ({"record": decode.Recording("unused", steps=3)}, "steps must be a list of indices"),
        ({"drafter": None}, "drafter must be callable"),
        ({"drafter": lambda sequences: None}, "must return a tensor of logits"),
        ({"drafter": blind(vocabulary=7)}, r"shape \[3, 2, 7\], but should be \[B=3, D=2, V=499\]"),
        ({"drafter": blind(depth=65)}, "depth D must be from 0 to 64"),
        ({"drafter": blind(dtype=torch.int64)}, "floating-point logits, not torch.int64"),
        ({"drafter": lambda given: blind(len(given[1]))(given)}, r"should be \[B=3, D=1, V=499\]"),
    ],
)
def test_a_bad_argument_is_named(model, change, message):
    arguments = {"prompts": PROMPTS, "drafter": blind(), "max_new_tokens": 4} | change
    with pytest.raises(InputError, match=message):
        decode.generate(model, **arguments)
