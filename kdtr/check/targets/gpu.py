"""The built-in kernels as a target."""

from collections.abc import Callable
from typing import Any

from kdtr import gpu
from kdtr.check.targets.guarded import call_guarded
from kdtr.fixtures.op import Arrays, Op
from kdtr.fixtures.registry import OPS
from kdtr.gpu.runtime import load_cupy

__all__ = ["functions"]


def functions() -> dict[str, Callable[..., Arrays]]:
    """Each op's kernel, from and to numpy arrays. Raises if there is no GPU."""
    load_cupy()
    return {name: _on_host_arrays(op) for name, op in OPS.items()}


def _on_host_arrays(op: Op) -> Callable[..., Arrays]:
    def call(**arguments: Any) -> Arrays:
        return call_guarded(op, getattr(gpu, op.name), arguments)

    return call
