"""Makes plug-ins visible to kdtr for one test, and answers their ops by each route."""

import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest

import kdtr
from kdtr.container import HEADER_SIZE, decode, encode, framed_size
from kdtr.fixtures import registry


def declare(folder, package="extra", **entries):
    """The metadata that installing a package with these entry points leaves in `folder`."""
    info = folder / f"{package}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    lines = [f"{name} = {value}\n" for name, value in entries.items()]
    (info / "entry_points.txt").write_text("".join(["[kdtr.ops]\n", *lines]))


@contextmanager
def installed(folder):
    """`folder` is on this process's `sys.path` only, so kdtr must pass it on to its children."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        registry._plugins.cache_clear()
        try:
            yield
        finally:
            registry._plugins.cache_clear()
            for module in folder.glob("*.py"):
                sys.modules.pop(module.stem, None)


def routes(port, op, goldens, folder):
    """The flags that have `port` answer by each route. The saved outputs go to `folder`."""
    (folder / op).mkdir(parents=True)
    function = run_path(port)[op]
    for path in (goldens / op).glob("*.kdtr"):
        kdtr.save(folder / op / path.name, _answer(function, kdtr.load(path)))
    home = shlex.quote(str(Path(kdtr.__file__).parent.parent))
    command = f"PYTHONPATH={home} " + shlex.join([sys.executable, __file__, str(port), op])
    return [("--impl", str(port)), ("--exec", command), ("--outputs", str(folder))]


def _answer(function, bundle):
    inputs = {name[3:]: value for name, value in bundle.items() if name.startswith("in/")}
    outputs = function(**{n: a.copy() if a.ndim else a.item() for n, a in inputs.items()})
    return {f"out/{name}": _padded(value, inputs) for name, value in outputs.items()}


def _padded(value, inputs):
    """Ragged rows, which only the beam tree's port returns, as a whole array."""
    if not (isinstance(value, list) and isinstance(value[0], list)):
        return np.asarray(value)
    slots = 1 + inputs["top_log_probs"].shape[1] * inputs["width"].item()
    return np.array([row + [99] * (slots - len(row)) for row in value])


if __name__ == "__main__":
    _, port, op = sys.argv
    function, requests, replies = run_path(port)[op], sys.stdin.buffer, sys.stdout.buffer
    defaults = function.__defaults__ or ()
    optional = function.__code__.co_varnames[: function.__code__.co_argcount][::-1][: len(defaults)]
    replies.write(encode({"protocol": np.int32(1), f"ops/{op}": " ".join(optional)}))
    replies.flush()
    while header := requests.read(HEADER_SIZE):
        request = decode(header + requests.read(framed_size(header) - HEADER_SIZE))
        replies.write(encode(_answer(function, request)))
        replies.flush()
