"""Whatever the last release offered is still there, unchanged. Additions are allowed."""

import json

import pytest
import released_surface as surface
from model_extra import require_packages

RELEASED = json.loads((surface.ROOT / "fixtures" / "released.json").read_text())
NEED_MODELS = dict.fromkeys(("kdtr.decode", "kdtr.torch"), pytest.mark.slow)
MODULES = [pytest.param(each, marks=NEED_MODELS.get(each, ())) for each in RELEASED["modules"]]


def breaks(old, new, path=""):
    """Each way in which the description `new` would break a program written against `old`."""
    if path.endswith("parameters"):
        kept = [each for each in new if each in old]
        added = [each for each in new if each not in old]
        positional = [each for each in old if " positional" in each]
        if kept != old or new[: len(positional)] != positional:
            yield f"{path} were {old} and are {new}"
        else:
            required = [each for each in added if " = " not in each and " var_" not in each]
            yield from (f"{path} gained the required {each}" for each in required)
    elif isinstance(old, dict):
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], f"{path}/{key}")
            else:
                yield f"{path} lost {key}"
        if path.endswith("options"):
            required = [key for key in new if key not in old and new[key]["required"]]
            yield from (f"{path} gained the required {key}" for key in required)
    elif isinstance(old, list) and not path.endswith(("arguments", "default")):
        yield from (f"{path} lost {each}" for each in old if each not in new)
    elif old != new and not (path.endswith("/multiple") and new):  # a flag may come to repeat
        yield f"{path} was {old!r} and is {new!r}"


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures(module):
    if module in NEED_MODELS:
        require_packages()
    old = RELEASED["modules"][module]
    assert set(old) <= set(surface.public_names(module))
    assert list(breaks(old, {name: surface.describe_name(module, name) for name in old})) == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_flags_and_defaults(command):
    assert list(breaks(RELEASED["commands"][command], surface.describe_command(command))) == []


def test_exit_statuses_and_report_keys():
    assert list(breaks(RELEASED["runs"], surface.describe_runs())) == []


def test_extras_and_make_targets():
    assert list(breaks(RELEASED["project"], surface.describe_project())) == []


def test_environment_variables():
    assert set(RELEASED["variables"]) <= set(surface.describe_variables())


def test_the_released_suites_are_closed():
    """`test_manifest.py` holds the cases to the manifest, which grows with later suites."""
    assert surface.describe_suites() == RELEASED["suites"]
