"""Skips for tests that need the extra `models` or downloaded weights. CI makes them failures."""

import os
from importlib.util import find_spec

import pytest


def unavailable(reason):
    if os.environ.get("KDTR_REQUIRE_MODELS"):
        pytest.fail(f"KDTR_REQUIRE_MODELS is set, but this {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_packages():
    if not (find_spec("torch") and find_spec("transformers")):
        unavailable("needs torch and transformers: make test TEST_EXTRAS=models")
