"""Build products, kept by content so that workers and later runs share them. Never verdicts.

They lie in `build/test-cache`, or in the folder that `KDTR_TEST_CACHE` names. Deleting it is safe.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("KDTR_TEST_CACHE") or ROOT / "build" / "test-cache").absolute()


def _digest(*values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def cached(name, key, make, *, keep_older=True):
    """The path of a product, which `make(path)` writes unless one with this key exists.

    `repr(key)` must cover all that the product depends on: sources, flags and tool versions.
    If `make` raises, nothing is kept. A worker that needs a product in the making waits for it.
    Without `keep_older`, a large product replaces this checkout's last one of that name.
    """
    entry = FOLDER / _digest(name, key if keep_older else ROOT)
    entry.mkdir(parents=True, exist_ok=True)
    product = entry / (name if keep_older else f"{_digest(key)}-{name}")
    with (entry / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            for older in entry.glob(f"*-{name}"):
                older.unlink()
            with tempfile.TemporaryDirectory(dir=entry) as scratch:
                make(Path(scratch) / name)
                (Path(scratch) / name).rename(product)
    return product


def run_tool(*command, source=None):
    """What a build tool prints. It runs without the sanitizer that the host shim preloads."""
    environment = os.environ | {"LD_PRELOAD": ""}
    done = subprocess.run(command, input=source, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def installed_apart(*arguments):
    """A folder with what `pip install` installs for these arguments."""
    command = sys.executable, "-m", "pip", "install", "--no-compile", *arguments, "--target"
    return cached("packages", (sys.version, arguments), lambda path: run_tool(*command, path))


@cache
def version(tool):
    return run_tool(tool, "--version")


def compiled(compiler, *arguments):
    """The program that gcc or g++ builds from these flags, and these sources given as `Path`s."""
    arguments = (f"-ffile-prefix-map={ROOT}=.", *arguments)
    # The preprocessor's output covers every header, and does not depend on where the sources lie.
    text = run_tool(compiler, *arguments, "-E", "-P")
    flags = [each.replace(str(ROOT), ".") for each in arguments if isinstance(each, str)]
    key = (version(compiler), flags, text)
    return cached("program", key, lambda path: run_tool(compiler, *arguments, "-o", path))
