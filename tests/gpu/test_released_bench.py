"""The one released report that only a GPU can write. `tests/surface` holds the others."""

import json

import pytest
from click.testing import CliRunner
from released_surface import key_paths

from kdtr.cli import main


@pytest.mark.gpu
@pytest.mark.hardware
def test_the_report_keeps_its_keys(tmp_path):
    report = tmp_path / "report.json"
    result = CliRunner().invoke(main, ["bench", "--op", "tree_accept", "--json", str(report)])
    assert result.exit_code == 0, result.output
    timing = {f"timings[].{key}" for key in ("op", "shape.batch", "microseconds")}
    assert key_paths(json.loads(report.read_text())) >= {"version", "device", *timing}
