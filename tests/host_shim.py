"""The environment in which `import cupy` gives the host shim, under the address sanitizer."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def shim_environment(build_folder):
    def library(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests" / "shim"), str(ROOT)]),
        # The sanitizer looks up C++'s exception hook as it starts, which Python alone lacks.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "KDTR_SHIM_BUILD": str(build_folder),
    }
