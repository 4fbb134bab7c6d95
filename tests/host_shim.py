"""The environment in which `import cupy` gives the host shim, under the address sanitizer.

To run Python in it: `python tests/host_shim.py -m kdtr check --op tree_build`.
"""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from build_cache import ROOT, cached, run_tool, version

SHIM = ROOT / "tests" / "shim"


@cache
def shim_environment():
    def library(name):
        return run_tool("g++", f"-print-file-name={name}").strip()

    # The shim names each build in this folder after its source, so only its flags are left.
    key = version("g++"), (SHIM / "cupy" / "__init__.py").read_text()
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [SHIM, ROOT / "tests", ROOT])),
        # The sanitizer looks up C++'s exception hook as it starts, which Python alone lacks.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        # No GPU test needs a plug-in, and they are slow to load under the sanitizer.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "KDTR_SHIM_BUILD": str(cached("kernels", key, Path.mkdir)),
    }


def python(*arguments, **variables):
    command, environment = [sys.executable, *arguments], shim_environment() | variables
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], shim_environment())
