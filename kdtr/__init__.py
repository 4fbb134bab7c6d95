"""References, golden files, a checker and GPU kernels for DDTree speculative decoding."""

from kdtr.container import load, save
from kdtr.errors import FormatError, InputError, KdtrError

__version__ = "0.1.0"

__all__ = ["FormatError", "InputError", "KdtrError", "load", "save"]
