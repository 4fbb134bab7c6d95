"""The loop's own trace, through `kdtr audit`."""

import json

import pytest
from click.testing import CliRunner
from decoding import decode, skipped_compaction
from drafting import random_drafter, small_target

from kdtr.audit.trace import Trace, histories
from kdtr.cli import main

PROMPTS = [[3, 1, 4, 1, 5], [7]]


@pytest.mark.parametrize(
    ("penalty", "options"),
    [(None, {}), (1.5, {}), (None, {"temperature": [0, 0.8], "top_k": 3, "top_p": 0.8, "seed": 0})],
)
def test_a_trace_has_every_key_and_passes(tmp_path, penalty, options):
    target, path = small_target(), tmp_path / "trace.jsonl"
    target.generation_config.repetition_penalty = penalty
    arguments = target, PROMPTS, decode.DFlashDrafter(random_drafter(target))
    options = options | {"max_new_tokens": [20, 9], "budget": 12}
    result = decode.generate(*arguments, **options, trace=path)
    assert result == decode.generate(*arguments, **options)
    texts = [each.text for each in histories(Trace([path]))]
    assert texts == [prompt + new for prompt, new in zip(PROMPTS, result.tokens, strict=True)]
    done = CliRunner().invoke(main, ["audit", str(path)])
    assert done.output.endswith("PASSED: no fault in pick, positions, tree, walk\n")
    assert json.loads(path.read_text().splitlines()[0]).get("penalize_prompt") == (penalty and True)


def test_a_replay_passes_the_loop_and_finds_a_skipped_compaction(tmp_path):
    target, path = small_target(), tmp_path / "trace.jsonl"
    target.save_pretrained(tmp_path)
    drafter = decode.DFlashDrafter(random_drafter(target))

    def verdict():
        decode.generate(target, PROMPTS, drafter, max_new_tokens=20, budget=12, trace=path)
        done = CliRunner().invoke(main, ["audit", str(path), "--model", str(tmp_path)])
        assert "replayed" in done.stderr
        return done.stdout.splitlines()[-1]

    assert verdict() == "PASSED: no fault in commit, output, pick, positions, tree, verify, walk"
    with skipped_compaction():
        assert verdict().startswith("FAILED: the first faulty stage is commit")
