"""Imports run one way, and only public modules have `__all__`."""

import ast
import sys
from functools import cache

import pytest
from released_surface import MODULES, ROOT

# Each part of kdtr may import those listed for it, and whatever they may import.
BUILDS_ON = {
    "__main__": ["cli"],
    "cli": ["check", "show", "bench", "audit"],
    "audit": ["fixtures", "checkpoints"],
    "porting": ["check"],
    "check": ["fixtures", "gpu"],
    "bench": ["check"],
    "show": ["fixtures"],
    "plugin": ["fixtures"],
    "torch": ["reference", "gpu"],
    "decode": ["reference", "gpu", "torch", "layouts", "container", "audit"],
    "sglang": ["audit", "torch"],
    "fixtures": ["reference", "formats", "__init__"],
    "layouts": ["spec"],
    "reference": ["spec"],
    "gpu": ["spec", "layouts", "files"],
    "spec": ["errors", "results"],
    "formats": ["container", "spec"],
    "__init__": ["container"],
    "container": ["errors", "files"],
    "checkpoints": ["errors", "files"],
    "files": [],
    "errors": [],
    "results": [],
}
PUBLIC = {*MODULES, "kdtr.plugin", "kdtr.spec", "kdtr.torch"}
SOURCES = sorted(path.relative_to(ROOT) for path in (ROOT / "kdtr").rglob("*.py"))


def allowed(part):
    return {part}.union(*map(allowed, BUILDS_ON[part]))


def part_of(source):
    return source.parts[1].removesuffix(".py")


@cache
def nodes(source):
    return list(ast.walk(ast.parse((ROOT / source).read_text())))


def imports(part):
    """Each source of this part with each dotted name that it imports, inside functions too."""
    for source in (each for each in SOURCES if part_of(each) == part):
        for node in nodes(source):
            if isinstance(node, ast.Import):
                yield from ((source, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{source} has a relative import"
                yield from ((source, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("part", sorted({part_of(source) for source in SOURCES}))
def test_imports_run_one_way(part):
    assert part in BUILDS_ON, "give the new part its place in BUILDS_ON"
    for source, name in imports(part):
        package, imported, *_ = *name.split("."), ""
        if package == "kdtr":
            imported = imported if imported in BUILDS_ON else "__init__"
            assert imported in allowed(part), f"{source} imports {name}"


def test_the_kernels_owe_nothing_to_the_references_that_judge_them():
    assert "reference" not in allowed("gpu")


def test_the_spec_needs_only_numpy():
    packages = {name.split(".")[0] for part in allowed("spec") for _, name in imports(part)}
    assert packages - sys.stdlib_module_names <= {"kdtr", "numpy", "ml_dtypes"}


def test_only_public_modules_have_all():
    having = {
        ".".join(source.with_suffix("").parts).removesuffix(".__init__")
        for source in SOURCES
        if any(isinstance(node, ast.Name) and node.id == "__all__" for node in nodes(source))
    }
    assert "kdtr" in having
    assert having - PUBLIC == set()
