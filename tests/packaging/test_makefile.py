"""The Makefile picks the extras and the demo's target from the driver."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def make(tmp_path):
    """Run make in a fresh folder, where `nvidia-smi` prints the given text."""
    for name in "Makefile", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)

    def run(*arguments, driver=""):
        smi = tmp_path / "nvidia-smi"
        smi.write_text(f"#!/bin/sh\necho '{driver}'\n")
        smi.chmod(0o755)
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        command = ["make", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def banner(version):
    return f"| NVIDIA-SMI 550.54    Driver Version: 550.54    CUDA Version: {version}    |"


@pytest.mark.parametrize(
    ("version", "extra"), [("12.4", "cuda12"), ("13.0", "cuda13"), ("14.1", "cuda13")]
)
def test_with_a_driver_the_kernels_run(make, version, extra):
    demo = make("--dry-run", "demo", driver=banner(version)).stdout
    assert f"--editable '.[{extra}]'" in demo
    assert demo.endswith("kdtr check golden\n")
    assert (
        f"--editable '.[{extra},dev]'" in make("--dry-run", "test", driver=banner(version)).stdout
    )


@pytest.mark.parametrize("driver", ["", "NVIDIA-SMI has failed", banner("11.8"), banner("N/A")])
def test_without_one_the_demo_checks_the_example_and_says_so(make, driver):
    demo = make("--dry-run", "demo", driver=driver).stdout
    assert "--editable '.'" in demo
    assert "checking the example port instead" in demo
    assert demo.endswith("kdtr check golden --impl examples/python/port.py\n")
    assert "--editable '.[dev]'" in make("--dry-run", "test", driver=driver).stdout


def test_cupy_is_replaced_only_when_the_driver_changes(make, tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "installed+cuda12").touch()
    assert "uninstall" not in make("--dry-run", "test", driver=banner("12.4")).stdout
    assert "uninstall" in make("--dry-run", "test", driver=banner("13.0")).stdout


def test_more_extras_bring_a_new_install_but_keep_cupy(make, tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "installed+cuda12+dev").touch()
    options = "TEST_EXTRAS=torch other", "PINS=torch<3"
    commands = make("--dry-run", "test", *options, driver=banner("12.4")).stdout
    assert "--editable '.[cuda12,torch,other,dev]' 'torch<3'" in commands
    assert "touch .venv/installed+cuda12+torch+other+dev" in commands
    assert "uninstall" not in commands


def test_the_model_tests_get_dflash_without_its_pins(make):
    assert "--no-deps dflash==" in make("--dry-run", "test", "TEST_EXTRAS=models").stdout
    assert "dflash==" not in make("--dry-run", "test", "TEST_EXTRAS=torch").stdout


def test_an_unfit_python_gets_a_clear_message(make, tmp_path):
    done = make("test", "PYTHON=false")
    assert done.returncode != 0
    assert "needs Python 3.11 or later" in done.stderr
    assert not (tmp_path / ".venv").exists()
