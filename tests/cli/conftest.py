import pytest
from click.testing import CliRunner
from small_suite import build_golden, step_golden

from kdtr.cli import main
from kdtr.fixtures.bundles import write_goldens


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty working folder, and checks its status."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, list(arguments), catch_exceptions=False)
        assert status in (None, result.exit_code), result.output
        return result

    return invoke


@pytest.fixture
def suite(tmp_path):
    goldens = [build_golden("one", budget=1), build_golden("three"), step_golden()]
    write_goldens(tmp_path / "golden", goldens)
    return tmp_path / "golden"
