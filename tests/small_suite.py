"""Tiny goldens, throwaway ports and a way to run kdtr, for the tests of the checker and the CLI."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

from kdtr.fixtures.registry import OPS

ROOT = Path(__file__).parent.parent
KDTR = [sys.executable, "-m", "kdtr"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}


def draft(budget=3, **optional):
    """Two requests with 6 candidates each, so a larger budget leaves padding."""
    return {
        "top_log_probs": -np.array([[[1, 2], [1, 4]], [[1, 8], [2, 3]]], np.float32) / 4,
        "top_token_ids": np.arange(10, 18, dtype=np.int32).reshape(2, 2, 2),
        "root_token": np.array([5, 6], np.int32),
        "budget": np.array(budget, np.int32),
        **{name: np.asarray(value) for name, value in optional.items()},
    }


def realistic_draft(budget=3, **optional):
    """The same, lowered so that no row's probabilities sum to more than 1."""
    inputs = draft(budget, **optional)
    return inputs | {"top_log_probs": inputs["top_log_probs"] - 1}


def build_golden(name="small", budget=3, **optional):
    return OPS["tree_build"].golden(name, "A tiny table.", draft(budget, **optional))


def step_golden():
    inputs = draft(target_predict=np.full((2, 4), 10, np.int32))
    return OPS["greedy_step"].golden("small", "A tiny step.", inputs)


def write_port(folder, body="pass", top="", name="port.py"):
    """A right `tree_build` with no optional arguments, until `body` tampers with `out`."""
    path = folder / name
    path.write_text(
        "import os, sys, time\n"
        "import numpy as np\n"
        "from kdtr import reference\n"
        "def tree_build(top_log_probs, top_token_ids, root_token, budget):\n"
        "    tree = reference.tree_build(top_log_probs, top_token_ids, root_token, budget)\n"
        "    out = dict(vars(tree))\n"
        f"{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        "    return out\n"
        f"{textwrap.dedent(top)}\n"
    )
    return str(path)


def run(command, folder, **options):
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=300, **options
    )


def allow_interrupts():
    """For `preexec_fn`: a shell's background job inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    """A zombie counts, because in a container nothing may ever collect it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
