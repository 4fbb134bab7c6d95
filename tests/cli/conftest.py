import json
import shlex
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner
from small_suite import ROOT, build_golden, step_golden

from kdtr.cli import main
from kdtr.fixtures.bundles import write_goldens


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty working folder, and checks its status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for a server that imports kdtr

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, list(arguments), catch_exceptions=False)
        assert status in (None, result.exit_code), result.output
        return result

    return invoke


class Checked:
    """What a run of `check` or `stress` printed and reported."""

    def __init__(self, cli, result):
        self.cli, self.output, self.status = cli, result.output, result.exit_code
        self.last_line = self.output.splitlines()[-1]
        self.report = json.loads(Path("report.json").read_text())
        self.cases = {case["id"]: case for case in self.report["cases"]}
        self.grades = [case["grade"] for case in self.report["cases"]]
        keys = "grade", "detail", "needs", "unchecked", "mass_lost"
        self.verdicts = {name: [case[key] for key in keys] for name, case in self.cases.items()}

    @property
    def case(self):
        (only,) = self.report["cases"]
        return only

    def printed(self, label):
        lines = (line.strip().partition(": ") for line in self.output.splitlines())
        return [text for start, _, text in lines if start == label]

    def run(self, label, status):
        """The output of the first command that was printed after `label`."""
        words = shlex.split(self.printed(label)[0])
        return self.cli(*words[words.index("kdtr") + 1 :], status=status).output


@pytest.fixture
def check(cli):
    def invoke(*arguments, status=0, command="check"):
        return Checked(cli, cli(command, *arguments, "--json", "report.json", status=status))

    return invoke


@pytest.fixture
def port(cli):
    def write(op, body, top=""):
        """The flags for a port that runs `body` on the arguments in `a`, and then the reference."""
        Path("port.py").write_text(
            f"import numpy as np\nfrom kdtr import reference\n{textwrap.dedent(top)}\n"
            f"def {op}(**a):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
            f"    return reference.{op}(**a)\n"
        )
        return "--impl", "port.py", "--op", op

    return write


@pytest.fixture
def suite(tmp_path):
    goldens = [build_golden("one", budget=1), build_golden("three"), step_golden()]
    write_goldens(tmp_path / "golden", goldens)
    return tmp_path / "golden"
