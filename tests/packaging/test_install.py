"""kdtr works from a wheel, from a git URL and from a checkout that was never installed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PORT = ROOT / "examples" / "python" / "port.py"


def run(*command, cwd, path=()):
    # Git sets GIT_DIR and the like for hooks, which would point these commands at the real repo.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["PYTHONPATH"] = os.pathsep.join(map(str, path))
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(folder):
    files = (path for path in (folder / "kdtr").rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "kdtr", folder / "kdtr", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def libraries(tmp_path):
    """This environment's packages less kdtr and CuPy: all that `python -S` is given."""
    folder = tmp_path / "libraries"
    folder.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "kdtr" not in package.name and "cupy" not in package.name:
            (folder / package.name).symlink_to(package)
    return folder


def wheel(checkout):
    # `build` makes the wheel from the source archive, so this covers both.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    (built,) = checkout.glob("dist/*.whl")
    return built


def git_url(checkout):
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    run("git", *settings, "commit", "--no-gpg-sign", "--no-verify", "-m", "All", cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_generates_and_checks(tmp_path, checkout, libraries, source):
    site = tmp_path / "site"
    expected = package_files(checkout)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    pip_install = [sys.executable, "-m", "pip", "install", *offline, "--target", site]
    run(*pip_install, source(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)

    assert package_files(site) == expected
    assert {".cu", ".cuh", ".npz", ".json", ".typed"} <= {path.suffix for path in expected}

    def kdtr(*arguments):
        script = site / "bin" / "kdtr"
        run(sys.executable, "-S", script, *arguments, cwd=tmp_path, path=[site, libraries])

    kdtr("gen", "golden", "--op", "tree_build", "--suite", "1")
    kdtr("check", "golden", "--impl", PORT, "--json", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["passed"]
    assert len(report["cases"]) == len(list(tmp_path.glob("golden/tree_build/*.kdtr"))) > 0


def test_a_checkout_works_without_being_installed(checkout, libraries):
    def python(*arguments):
        return run(sys.executable, "-S", *arguments, cwd=checkout, path=[libraries])

    where = python("-c", "import kdtr.reference; print(kdtr.__file__)")
    assert (checkout / "kdtr" / "__init__.py").samefile(where.strip())
    assert "check" in python("-m", "kdtr", "--help")


@pytest.mark.parametrize("module", ["kdtr", "kdtr.reference", "kdtr.formats"])
def test_importing_loads_no_heavy_module(tmp_path, module):
    heavy = {"cupy", "h5py", "hypothesis", "torch"}
    # Stand-ins, so that an import guarded by `try` shows even where the real one is missing.
    for name in heavy:
        (tmp_path / f"{name}.py").touch()
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = run(sys.executable, "-c", script, cwd=ROOT, path=[tmp_path]).split()
    assert module in loaded
    assert heavy.isdisjoint(loaded)
