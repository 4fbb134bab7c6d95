"""Skips for tests that need the extra `models` or downloaded weights. CI makes them failures."""

import os
from importlib.util import find_spec

import pytest

ADVICE = "make test-slow TEST_EXTRAS=models"


def unavailable(reason):
    if os.environ.get("KDTR_REQUIRE_MODELS"):
        pytest.fail(f"KDTR_REQUIRE_MODELS is set, but this {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_packages(*others):
    """`others` may name `dflash`, which that command installs too."""
    if missing := [name for name in ("torch", "transformers", *others) if not find_spec(name)]:
        unavailable(f"needs {' and '.join(missing)}: {ADVICE}")
