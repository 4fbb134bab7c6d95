"""The ratios that the performance page quotes."""

import json

from click.testing import CliRunner

from benchmarks import report


def row(microseconds, **variant):
    return {"op": "verify_attn_gqa", "shape": {"batch": 1, **variant}, "microseconds": microseconds}


def test_a_bound_is_never_taken_for_an_exact_peer(tmp_path):
    ours = {"floor": 1, "kdtr": 10, "kdtr, portable": 20}
    timings = [
        row(ours | {"A, no mask": 9, "B, no mask": 12, "A cascade": 15, "failed": None}),
        row({"kdtr": 8, "A, no mask": 10}, cache="fp8"),
    ]
    results = tmp_path / "compare.json"
    results.write_text(json.dumps({"device": "GPU", "timings": timings}))
    result = CliRunner().invoke(report.main, [str(results), str(tmp_path)], catch_exceptions=False)
    lines = result.output.splitlines()
    assert lines[4].endswith("| 0.90x | 0.45x | 0.75x | 1.50x |")
    assert lines[6].endswith("0.90x in geometric mean, 0.90x at worst, under 1x on 1 of 1")
    assert "| batch, cache | kdtr | A, no mask | over bfloat16 | over unmasked |" in lines
    assert "| 1, fp8 | 8.0 | 10.0 | 1.25x | 1.25x |" in lines
    assert (tmp_path / "attention.png").exists()
