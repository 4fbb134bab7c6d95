"""Describes what programs can rely on, through public names and the command line alone.

`fixtures/released.json` is what this script printed at the last release, commit 658314a, less the
keywords of `kdtr.plugin` that its docs didn't name.
"""

import enum
import hashlib
import importlib
import inspect
import json
import re
import tempfile
import tomllib
import typing
from contextlib import chdir
from pathlib import Path

import click
from click.testing import CliRunner

from fixtures.refresh_manifest import frozen
from kdtr.cli import main

ROOT = Path(__file__).parents[1]

# Each public module, with its released names if those are not all that it exports.
MODULES = {
    "kdtr": None,
    "kdtr.cli": ["main"],
    "kdtr.container": ["HEADER_SIZE", "decode", "encode", "framed_size"],
    "kdtr.decode": None,
    "kdtr.errors": None,
    "kdtr.formats": ["read", "read_only", "write"],
    "kdtr.gpu": None,
    "kdtr.gpu.layouts": None,
    "kdtr.layouts": None,
    "kdtr.plugin": None,
    "kdtr.porting": None,
    "kdtr.reference": None,
    "kdtr.results": None,
    "kdtr.torch": None,
}

PORTS = {
    "right.py": "from kdtr.reference import tree_accept",
    "wrong.py": """
from kdtr import reference

def tree_accept(**inputs):
    outputs = vars(reference.tree_accept(**inputs))
    return outputs | {"accept_len": outputs["accept_len"] + 1}
""",
}
ONE_CASE = "--case tree_accept/default"
# In order: later commands read what earlier ones wrote.
RUNS = [
    "--version",
    "no-such-command",
    "include-dir",
    "gen golden --op tree_accept",
    "gen golden --op no_such_op",
    f"check golden {ONE_CASE} --impl right.py --json report.json",
    f"check golden {ONE_CASE} --impl wrong.py --json report.json",
    f"check golden {ONE_CASE} --impl missing.py --json report.json",
    "stress --op tree_accept --examples 1 --impl right.py --json report.json",
    "stress --op tree_accept --examples 1 --impl wrong.py --json report.json",
    "stress --op tree_accept --examples 1 --impl missing.py --json report.json",
    "mutants --op kv_compact --quick --json report.json",
    "convert golden/tree_accept/default.kdtr default.npz",
    "convert missing.kdtr missing.npz",
    "show golden/tree_accept/default.kdtr",
    "show missing.kdtr",
]


def public_names(module_name):
    module = importlib.import_module(module_name)
    classes = inspect.getmembers(module, inspect.isclass)
    defined = [name for name, each in classes if each.__module__ == module_name]
    return MODULES[module_name] or getattr(module, "__all__", defined)


def parameters(function):
    """Each parameter as its name, its kind and, if it has one, its default."""
    return [
        f"{each.name} {each.kind.name.lower()}"
        + ("" if each.default is each.empty else f" = {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def arguments(schema):
    """The same for a torch operator."""
    return [
        f"{each.name} positional {each.real_type}"
        + f" = {each.default_value!r}" * each.has_default_value()
        for each in schema.arguments
    ]


def describe_name(module_name, name):
    value = getattr(importlib.import_module(module_name), name)
    if module_name == "kdtr.torch":
        operator = getattr(importlib.import_module("torch").ops.kdtr, name)
        schemas = {each: getattr(operator, each)._schema for each in operator.overloads()}
        return {each: {"parameters": arguments(schema)} for each, schema in schemas.items()}
    if module_name == "kdtr.plugin":
        if isinstance(value, enum.EnumType):
            return {"members": list(value.__members__)}
        return {"keywords": list(inspect.signature(value).parameters)}
    if inspect.isclass(value):
        bases = [
            each.__name__ for each in value.__mro__[1:] if each not in (object, typing.Generic)
        ]
        if issubclass(value, Exception):
            return {"bases": bases}
        methods = {
            name: parameters(each)
            for name, each in inspect.getmembers(value, inspect.isfunction)
            if not name.startswith("_")
        }
        return {"bases": bases, "parameters": parameters(value), "methods": methods}
    if inspect.isfunction(value):
        described = {"parameters": parameters(value)}
        if module_name == "kdtr.layouts":  # its result types have no public names of their own
            result = typing.get_type_hints(value)["return"]
            described["result"] = {"parameters": parameters(typing.get_origin(result) or result)}
        return described
    return {"value": value} if isinstance(value, int) else {"callable": callable(value)}


def describe_command(name):
    command = main.get_command(click.Context(main), name)
    described = {"arguments": [], "options": {}}
    for parameter in command.params:
        info = parameter.to_info_dict()
        traits = {key: info[key] for key in ("required", "nargs", "multiple", "default")}
        if isinstance(parameter, click.Argument):
            described["arguments"].append(traits)
            continue
        traits["is_flag"] = info["is_flag"]
        if "choices" in info["type"] and "--op" not in info["opts"]:  # the cases name the ops
            traits["choices"] = list(info["type"]["choices"])
        described["options"] |= dict.fromkeys(info["opts"] + info["secondary_opts"], traits)
    return json.loads(json.dumps(described, default=str))


def key_paths(value, path=""):
    """Every key of a JSON value, as in `cases[].grade`. Keys that are case names are left out."""
    if isinstance(value, list):
        return {each for item in value for each in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict) or path.endswith(("caught_by", "sha256")):
        return set()
    paths = {f"{path}.{key}".lstrip("."): item for key, item in value.items()}
    return set(paths).union(*(key_paths(item, each) for each, item in paths.items()))


def describe_runs():
    """The exit status of each of `RUNS`, and the keys of the JSON that it writes."""
    described = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, source in PORTS.items():
            Path(name).write_text(source)
        for line in RUNS:
            Path("report.json").unlink(missing_ok=True)
            status = CliRunner().invoke(main, line.split(), catch_exceptions=False).exit_code
            written = Path("golden/manifest.json" if line.startswith("gen") else "report.json")
            keys = key_paths(json.loads(written.read_text())) if written.exists() else ()
            described[line] = {"status": status, "keys": sorted(keys)}
    return described


def describe_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {
        "extras": list(project["optional-dependencies"]),
        "scripts": list(project["scripts"]),
        "make targets": re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE),
    }


def describe_variables():
    """The environment variables that the package reads."""
    sources = "".join(path.read_text() for path in (ROOT / "kdtr").rglob("*.py"))
    return sorted(set(re.findall(r'"(KDTR_[A-Z_]+)"', sources)))


def describe_suites():
    """For suites 1 and 2, the count of cases and one digest of their lines in the manifest."""
    described = {}
    for suite in "12":
        lines = [f"{name} {line}" for name, line in frozen().items() if line.split()[0] == suite]
        sha256 = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        described[suite] = {"cases": len(lines), "sha256": sha256}
    return described


if __name__ == "__main__":
    surface = {
        "modules": {
            module: {name: describe_name(module, name) for name in public_names(module)}
            for module in MODULES
        },
        "commands": {name: describe_command(name) for name in main.commands},
        "runs": describe_runs(),
        "project": describe_project(),
        "suites": describe_suites(),
        "variables": describe_variables(),
    }
    print(json.dumps(surface, indent=1))
