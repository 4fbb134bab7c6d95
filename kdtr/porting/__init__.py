"""Helpers for a port's own files. See docs/porting.md."""

from kdtr.check.targets.base import Unsupported
from kdtr.porting.one_request import wrap_build, wrap_draft, wrap_step, wrap_walk
from kdtr.porting.suite import pytest_cases

__all__ = ["Unsupported", "pytest_cases", "wrap_build", "wrap_draft", "wrap_step", "wrap_walk"]
