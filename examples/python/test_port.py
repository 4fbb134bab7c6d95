"""A port's own suite, with one test for each golden of two ops. Run it with `pytest`."""

from pathlib import Path

from kdtr.porting import pytest_cases

TestPort = pytest_cases(impl=Path(__file__).with_name("port.py"), ops=["tree_build", "tree_accept"])
