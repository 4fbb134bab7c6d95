"""References, golden files, a checker and GPU kernels for DDTree speculative decoding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kdtr.errors import FormatError, InputError, KdtrError

if TYPE_CHECKING:
    from kdtr.container import load, save

__version__ = "0.1.0"

__all__ = ["FormatError", "InputError", "KdtrError", "load", "save"]


def __getattr__(name: str) -> Any:
    """Every SGLang process imports this package for its plug-in, and should not wait for more."""
    if name not in ("container", "load", "save"):
        raise AttributeError(f"module 'kdtr' has no attribute {name!r}")
    container = import_module("kdtr.container")
    return container if name == "container" else getattr(container, name)
