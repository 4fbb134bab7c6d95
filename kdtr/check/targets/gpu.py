"""The built-in kernels as a port."""

from dataclasses import replace
from types import ModuleType

from kdtr import gpu
from kdtr.check.targets.memory import Memory, memory_for
from kdtr.gpu.runtime.device import load_cupy


def builtin_port() -> tuple[ModuleType, Memory]:
    """Raises if there is no GPU that runs them."""
    load_cupy()
    # The kernels must run on the current stream. A device-wide sync would hide one that did not.
    return gpu, replace(memory_for("cupy"), wait=lambda: None)
