"""`make` installs the CuPy that fits the driver and torch. The tools that it runs are stand-ins."""

import os
import re
import shutil
import subprocess

import pytest
from build_cache import ROOT

# Installing `torch==13.0` gives a torch that was built for CUDA 13.0.
PIP = r"""echo "pip $*"; torch=.venv/lib/python3/site-packages/torch; mkdir -p $torch
for each; do case $each in torch==*) echo "cuda: str = '${each#*==}'" >$torch/version.py; esac; done
"""


@pytest.mark.parametrize(
    "runs",  # each has the driver's CUDA, the arguments of make, and what happens to CuPy
    [
        [("11.8", "demo", ""), ("N/A", "test PINS=torch==13.0", ""), ("14.1", "demo", "cuda13")],
        [("12.4", "demo", "cuda12"), ("12.4", "test", "cuda12"), ("12.4", "test-slow", "")],
        [("12.4", "test", "cuda12"), ("13.0", "test", "uninstall cuda13")],
        [("13.0", "test PINS=torch==12.8", "cuda12"), ("13.0", "test PINS=torch==12.8", "")],
        [("13.0", "test", "cuda13"), ("13.0", "test PINS=torch==12.8", "uninstall cuda12")],
        [("13.0", "lint PINS=torch==12.8 CUDA_EXTRA=", ""), ("13.0", "demo", "cuda12")],
    ],
)
def test_cupy_follows_torch_or_else_the_driver(tmp_path, runs):
    for name in "Makefile", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)
    tools = tmp_path / ".venv" / "bin"
    tools.mkdir(parents=True)
    scripts = {"pip": PIP, "nvidia-smi": 'echo "| Driver Version: 550.54  CUDA Version: $CUDA |"'}
    for name in *scripts, "kdtr", "python", "ruff", "mypy":
        (tools / name).write_text(f"#!/bin/sh\n{scripts.get(name, '')}")
        (tools / name).chmod(0o755)
    for driver, arguments, expected in runs:
        env = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "CUDA": driver}
        said = subprocess.check_output(["make", "-s", *arguments.split()], cwd=tmp_path, env=env)
        assert re.findall(r"uninstall|(?<=\[)cuda\d+", said.decode()) == expected.split()


def test_an_unfit_python_is_refused(tmp_path):
    command = ["make", "-f", ROOT / "Makefile", ".venv/bin/pip", "PYTHON=false"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "needs Python 3.11 or later" in done.stderr
