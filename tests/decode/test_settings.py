"""A model's `generation_config` is applied or refused."""

from functools import partial

import pytest
from decoding import (
    DEVICES,
    assert_lossless,
    decode,
    own_generate,
    random_model,
    recorded,
    speculate,
    torch,
    transformers,
)

from kdtr import InputError

# Few tokens, so that a path often repeats one of its own.
VOCABULARY, PROMPTS, LIMITS = 40, [[3, 1, 4, 1, 5], [9], [2, 6]], [30, 21, 0]


def configured(device="cpu", dtype="float32", **settings):
    model = random_model("llama", device, dtype, vocab_size=VOCABULARY)
    vars(model.generation_config).update(settings)
    return model


run = partial(speculate, prompts=PROMPTS, limits=LIMITS, budget=40)


@pytest.mark.parametrize("penalty", [0.8, 1.5])
@pytest.mark.parametrize("device", DEVICES)
def test_a_repetition_penalty_follows_each_path(device, penalty):
    model = configured(device, repetition_penalty=penalty)
    expected = assert_lossless(model, PROMPTS, LIMITS, 3, budget=40).tokens
    assert expected != own_generate(configured(device), PROMPTS, LIMITS)
    assert run(model, answers=expected, temperature=2, top_k=1).tokens == expected


@pytest.mark.parametrize("device", DEVICES)
def test_every_recorded_node_has_transformers_penalised_logits(device, tmp_path):
    model, raw = configured(device, "bfloat16", repetition_penalty=1.05), []
    model.lm_head.register_forward_hook(lambda module, given, logits: raw.append(logits))
    answers = own_generate(model, PROMPTS, LIMITS)
    raw.clear()
    result = run(model, answers=answers, record=decode.Recording(tmp_path, [0, 3]), graph=False)
    penalise = transformers.RepetitionPenaltyLogitsProcessor(1.05)
    for step in 0, 3:
        tree = recorded(tmp_path, "tree_accept", f"step-{step}")
        logits = recorded(tmp_path, "target_pick", f"step-{step}")["logits"]
        for b in 0, 1:
            done = sum(map(len, result.paths[b][:step]))
            pending = [(0, (PROMPTS[b] + result.tokens[b][:done])[:-1])]
            while pending:
                node, before = pending.pop()
                path, row = [*before, tree["tokens"][b, node].item()], raw[step + 1][b, [node]]
                own = penalise(torch.tensor([path], device=device), row.float())
                assert logits[b, node].tolist() == own[0].tolist()
                links = (tree["next_token"][b, node], path), (tree["next_sibling"][b, node], before)
                pending += [(int(link), tokens) for link, tokens in links if link >= 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "typical_p": 0.5},
        {"cache_implementation": "hybrid", "max_length": 4096},
        {"bos_token_id": 1, "pad_token_id": 0},
        {"eos_token_id": [7, 11, 50256, -1]},
        {"_from_model_config": True, "transformers_version": "4.37.0", "chat_format": "chatml"},
        {"suppress_tokens": [], "min_new_tokens": 0, "guidance_scale": 1.0, "length_penalty": 2.0},
        transformers.GenerationConfig._get_default_generation_params(),
    ],
)
def test_settings_that_checkpoints_ship_give_the_models_own_tokens(settings):
    assert_lossless(configured(**settings), PROMPTS, LIMITS, budget=40)


@pytest.mark.parametrize(
    ("name", "value"),
    {
        **{"suppress_tokens": [0], "begin_suppress_tokens": [0], "bad_words_ids": [[1, 2]]},
        **{"min_new_tokens": 1, "min_length": 9, "no_repeat_ngram_size": 2, "num_beams": 2},
        **{"forced_bos_token_id": 0, "forced_eos_token_id": 0, "sequence_bias": [[[1], 2.0]]},
        **{"stop_strings": ["."], "max_time": 1.0, "guidance_scale": 0, "penalty_alpha": 0.6},
        **{"encoder_repetition_penalty": 1.2, "cache_implementation": "quantized"},
        **{"repetition_penalty": 0.0, "added_later": True},
    }.items(),
)
def test_any_other_setting_is_refused_by_name(name, value):
    class Later(transformers.GenerationConfig):
        def __init__(self):
            super().__init__()
            self.added_later = None

    model = configured()
    model.generation_config = Later()
    setattr(model.generation_config, name, value)
    with pytest.raises(InputError, match=name):
        run(model)
