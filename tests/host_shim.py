"""The environment in which `import cupy` gives the host shim, under the address sanitizer."""

import os
from pathlib import Path

from build_cache import ROOT, cached, run_tool, version

SHIM = ROOT / "tests" / "shim"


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
