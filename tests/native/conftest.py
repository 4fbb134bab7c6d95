import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from build_cache import compiled

ROOT = Path(__file__).parents[2]


class Tools:
    """Runs compilers and kdtr, which need only be importable from the checkout."""

    root = ROOT
    include = ROOT / "kdtr" / "include"
    kdtr = (sys.executable, "-m", "kdtr")
    strict = ("-Wall", "-Wextra", "-pedantic", "-Werror")
    sanitized = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")

    def __init__(self, folders):
        self._folders = folders

    def need(self, *programs):
        if missing := [each for each in programs if not shutil.which(each)]:
            pytest.skip(f"needs {', '.join(missing)}")

    def run(self, *command, check=True, **variables):
        self.need(command[0])
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, **variables}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout[-4000:] + done.stderr[-4000:]
        return done

    def compile(self, compiler, *arguments):
        self.need(compiler)
        return compiled(compiler, f"-I{self.include}", *arguments)

    def check(self, program, *arguments):
        """The cases of a passing `kdtr check --exec`."""
        report = self._folders.mktemp("report") / "report.json"
        self.run(*self.kdtr, "check", "--exec", program, "--json", report, *arguments)
        return json.loads(report.read_text())["cases"]


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    return Tools(tmp_path_factory)
