"""Replays of tiny seeded models: sound engines pass, and planted faults get their stage."""

import json
from functools import cache, partial
from unittest.mock import patch

import pytest
from decoding import random_model, torch, transformers
from shipped import SHIPPED, ship
from toy_engine import quantize, replayed, run

from kdtr import InputError
from kdtr.audit.replay.local import _linear_dtype
from kdtr.audit.replay.server import Server
from kdtr.audit.report import Audit

pytestmark = pytest.mark.slow
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "presence_penalty": 0.2}
FILTERS = {"temperature": 0.8, "top_k": 20, "top_p": 0.8, "min_p": 0.05}


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    @cache
    def saved(family):
        # Few tokens, so that penalties matter.
        model = random_model(family, vocab_size=40, num_hidden_layers=3)
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        return folder

    def audited(
        fault=None, *arguments, family="llama", dtype="float32", edit=list, fp8=None, **keywords
    ):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            saved(family), dtype=dtype, attn_implementation="eager"
        )
        quantize(model, fp8)
        records = edit(run(model, fault, *arguments, **keywords))
        return replayed(saved(family), records, model=saved(family))

    return audited


def stages(result):
    return [finding.stage.value for finding in result.findings]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", PENALTIES),
        ("llama", PENALTIES | {"penalize_prompt": True}),
        ("llama", FILTERS),
        ("deepseek_v3", {"seed": 5}),  # in float16, an expert flips in the prompt
        ("deepseek_v3", {"seed": 21}),
    ],
)
def test_sound_engines_pass(audit, family, dtype, settings):
    result = audit(family=family, dtype=dtype, **settings)
    assert not result.findings
    assert {stage.value for stage in result.checked} == {"verify", "commit", "pick", "output"}


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mistral", "qwen3_5_text", "bloom"])
def test_windows_hybrids_and_models_without_position_ids(audit, family):
    assert not audit(family=family, by_paths=True, steps=2).findings
    [finding] = audit("sequence", family=family, by_paths=True, steps=2).findings
    assert (finding.stage.value, finding.step, finding.node) == ("verify", 1, 2)
    assert "runs as a causal sequence" in finding.detail


@pytest.mark.parametrize(
    ("family", "dtype", "shows"),
    [
        ("llama", "float32", "picks"),
        ("llama", "bfloat16", "logs"),
        ("deepseek_v3", "bfloat16", "logs"),
    ],
)
@pytest.mark.parametrize(
    ("fault", "stage", "cause"),
    [
        ("slot", "verify", "positions follow"),
        ("causal", "verify", "the mask is causal"),
        ("no-root", "verify", None),
        ("rejected", "commit", "rejected nodes stay"),
        ("uncompacted", "commit", "not compacted"),
        ("twice", "commit", "fed twice"),
        ("zeroed", "commit", None),
        ("row", "pick", "previous slot"),
    ],
)
def test_a_fault_gets_its_stage_and_no_false_cause(
    audit, family, dtype, shows, fault, stage, cause
):
    result = audit(fault, shows, family=family, dtype=dtype)
    assert stages(result) == [stage], result.findings
    assert (cause or "") in result.findings[0].detail
    assert ("a replay gives" in result.findings[0].detail) == bool(cause)
    assert result.errors[result.findings[0].node] > 1


@pytest.mark.parametrize(
    ("keywords", "stage", "words"),
    [
        ({"fault": "rejected", "shows": "output"}, "output", "below the model's best"),
        ({"fault": "rejected", "shows": "trees"}, "commit", "rejected nodes stay"),
        ({"used": {}, "penalize_prompt": True} | PENALTIES, "pick", "penalties are not applied"),
        ({"fault": "stale-penalty", "shows": "picks"} | PENALTIES, "pick", "own path"),
        ({"used": {"presence_penalty": -3}, "shows": "picks"} | PENALTIES, "output", "to learn"),
        ({"used": {"temperature": 0.8}} | FILTERS, "pick", "filters keep"),
        ({"used": {"temperature": 1.0}, "temperature": 0.3, "steps": 40}, "pick", "distribution"),
        ({"fault": "row", "shows": "picks", "temperature": 0.3}, "pick", "far likelier"),
        ({"fault": "rejected", "shows": "picks", "temperature": 0.1}, "commit", "far likelier"),
        ({"fault": "one-uniform", "temperature": 2.0, "steps": 40}, "pick", "one random number"),
        ({"used": {}, "temperature": 1.0, "shows": "output"}, "output", "model's top 1"),
    ],
)
def test_tokens_are_judged_under_the_requests_settings(audit, keywords, stage, words):
    result = audit(**keywords)
    assert stages(result) == [stage]
    assert words in result.findings[0].detail


@pytest.mark.parametrize(
    ("fault", "stage", "cause"),
    [
        ("far-keys", "verify", "how attention reads a prefix of"),
        ("causal", "verify", "the mask is causal"),
        ("zeroed", "commit", "sees only the cache"),
        ("rejected", "commit", "rejected nodes stay"),
    ],
)
def test_a_fault_that_first_strikes_late_gets_its_stage(audit, fault, stage, cause):
    [finding] = audit(fault, sound=4, steps=7).findings
    assert (finding.stage.value, finding.step) == (stage, 5 + (stage == "commit"))
    assert cause in finding.detail


@pytest.mark.parametrize(
    ("dtype", "seed", "fault"),
    [("float16", 5, None), ("bfloat16", 21, None), ("bfloat16", 0, "slot")],
)
def test_a_server_allows_for_flipped_experts(tmp_path, dtype, seed, fault):
    engine, served = (
        random_model("deepseek_v3", dtype=each, vocab_size=40, num_hidden_layers=3)
        for each in (dtype, "float32")
    )

    def prefill(self, texts, start, wanted, **unused):
        rows = (served(torch.tensor([text])).logits[0, start:].log_softmax(-1) for text in texts)
        return [[dict(enumerate(row)) for row in each.tolist()] for each in rows]

    facts = {"dtype": "float32", "model_type": "deepseek_v3"}
    with patch.multiple(Server, _ask=lambda self, path: facts, _prefill=prefill):
        result = replayed(tmp_path, run(engine, fault, seed=seed, steps=16), server="unused")
    assert stages(result) == ["verify"] * bool(fault)


def test_the_logged_type_sets_the_tolerance(audit):
    def as_float32(records):
        return [records[0] | {"dtype": "float32"}, *records[1:]]

    assert stages(audit(dtype="bfloat16", edit=as_float32)) == ["verify"]


@pytest.mark.parametrize(
    ("family", "key"),
    [("llama", "kv_cache_dtype"), ("deepseek_v3", "kv_cache_dtype"), ("llama", "linear_dtype")],
)
def test_an_fp8_engine_is_held_to_the_types_that_it_logs(audit, family, key):
    def logged(records):
        return [records[0] | {key: "fp8_e4m3"}, *records[1:]]

    assert stages(audit(family=family, fp8=key, edit=logged)) == []
    assert stages(audit("uncompacted", family=family, fp8=key, edit=logged)) == ["commit"]
    assert f"`{key}`" in audit(family=family, fp8=key).findings[0].detail


@pytest.fixture
def noisy(audit):
    """A mixture of experts with an fp8 cache, whose rows have the widest tolerances."""

    def logged(records):
        return [records[0] | {"kv_cache_dtype": "fp8_e4m3"}, *records[1:]]

    return partial(audit, family="deepseek_v3", fp8="kv_cache_dtype", edit=logged)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("fault", "words"), [(None, ""), ("causal", "mask is causal"), ("key-scale", "rows are wrong")]
)
def test_a_short_noisy_trace_shows_its_fault(noisy, seed, fault, words):
    result = noisy(fault, seed=seed, steps=12 if fault == "causal" else 8)
    assert stages(result) == ["verify"] * bool(fault)
    assert words in result.findings[0].detail if fault else not result.in_doubt


def test_a_stage_with_too_little_evidence_is_unchecked(noisy):
    result, report = noisy("key-scale", steps=2), Audit()
    report.add(result.findings, result.checked)
    report.in_doubt = result.in_doubt
    assert not result.findings
    assert all("longer trace" in report.to_json()["needs"][each] for each in ("verify", "commit"))


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ({"activation_scheme": "dynamic"}, "float8_e4m3fn"),
        ({"config_groups": {"all": {"input_activations": {"num_bits": 8}}}}, "float8_e4m3fn"),
        ({"config_groups": {"all": {"input_activations": None}}}, None),
    ],
)
def test_only_quantized_activations_widen_the_tolerance(scheme, dtype, tmp_path):
    for fields in {"quantization_config": scheme}, {"text_config": {"quantization_config": scheme}}:
        (tmp_path / "config.json").write_text(json.dumps(fields))
        assert _linear_dtype(str(tmp_path)) == dtype


@pytest.mark.parametrize("model_type", SHIPPED)
def test_checkpoints_replay_as_they_ship(model_type, tmp_path):
    model = ship(tmp_path, model_type, vocab_size=40)
    for fault, stored, found in (None, None, []), (None, "fp8", []), ("sequence", None, ["verify"]):
        records = run(model, fault, by_paths=True, steps=2, kv_cache_dtype=stored)
        assert stages(replayed(tmp_path, records, model=tmp_path)) == found


def test_a_near_tie_is_placed(audit):
    result = audit(shows="output", dtype="bfloat16", steps=30, seed=1)
    assert not result.findings
    assert any("left plain decoding at a near-tie" in note for note in result.notes)


@pytest.mark.parametrize(("node", "token"), [(0, -1), (6, 40)])
def test_a_tree_with_a_token_that_the_model_lacks_gets_no_cause(audit, node, token):
    def edit(records):
        for record in records[2:]:
            record["tokens"][node] = token
        return records

    (finding,) = audit("rejected", "trees", edit=edit).findings
    assert "a replay gives" not in finding.detail


def test_bad_input_names_its_cause(audit, tmp_path):
    with pytest.raises(InputError, match="has token 40, but the model has 40 tokens"):
        audit(steps=0, edit=lambda records: [*records, {"request": 0, "committed": [40]}])
    for flags, words in [
        ({"model": tmp_path}, "cannot be loaded"),
        ({"model": tmp_path, "server": "x"}, "one of --model and --server"),
    ]:
        with pytest.raises(InputError, match=words):
            replayed(tmp_path, [{"prompt": [1], "committed": [2]}], **flags)
