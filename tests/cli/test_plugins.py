"""The example plug-in, really installed, and plug-ins that fail to load."""

import json
import shutil
import subprocess
import sys

import pytest
from plugins import declare, installed, routes
from small_suite import ENVIRONMENT, KDTR, ROOT, write_port

from kdtr import gpu
from kdtr.check import ports
from kdtr.fixtures.registry import OPS, known_ops

EXAMPLE = ROOT / "examples" / "plugin"
PORT = str(EXAMPLE / "port.py")
BEAM = "--op", "beam_tree"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def beam(site):
    with installed(site):
        yield


@pytest.fixture
def buggy(tmp_path):
    path = tmp_path / "buggy.py"
    path.write_text((EXAMPLE / "port.py").read_text().replace("cost - log_prob", "-log_prob"))
    return str(path)


def run(command, folder, *sites):
    path = ":".join(map(str, [ROOT, *sites]))
    environment = ENVIRONMENT | {"PYTHONPATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_every_route_passes_the_port_and_names_a_bug(cli, beam, buggy, tmp_path):
    assert "wrote 3 cases" in cli("gen", "golden", *BEAM).output
    for route in routes(PORT, "beam_tree", tmp_path / "golden", tmp_path / "right"):
        assert "beam_tree: 3 exact" in cli("check", "golden", *route).output
    for route in routes(buggy, "beam_tree", tmp_path / "golden", tmp_path / "wrong"):
        assert "ranks by the last log-prob" in cli("check", "golden", *route, status=1).output
    shown = cli("show", "golden/beam_tree/default.kdtr", "--actual", "wrong/beam_tree/default.kdtr")
    assert "requests that differ: [0, 1]" in shown.output


def test_stress_and_mutants(cli, beam, buggy):
    assert "20 exact" in cli("stress", *BEAM, "--impl", PORT, "--examples", "20").output
    assert "stress-tables" in cli("stress", *BEAM, "--impl", buggy, status=1).output
    cli("check", "kdtr-failures", "--impl", PORT)
    assert "PASSED: 1 mutant got" in cli("mutants", *BEAM).output


def test_bench_does_not_pass_an_op_that_it_cannot_time(cli, beam):
    assert "no benchmark of beam_tree" in cli("bench", *BEAM, status=2).output


def test_pytest_cases(site, tmp_path):
    (tmp_path / "test_port.py").write_text(
        "from kdtr.porting import pytest_cases\n"
        f"TestPort = pytest_cases(impl={PORT!r}, ops='beam_tree')\n"
    )
    assert "3 passed" in run([sys.executable, "-m", "pytest", "-q"], tmp_path, site).stdout


def test_it_joins_the_standard_suite_only_while_it_is_installed(cli, site):
    before = cli("check", "--list").output.split()
    with installed(site):
        added = ["beam_tree/default", "beam_tree/ties", "beam_tree/wide"]
        assert cli("check", "--list").output.split() == before + added
    assert cli("check", "--list").output.split() == before


def test_the_built_in_kernels_skip_it(beam, monkeypatch):
    monkeypatch.setattr(gpu, "beam_tree", gpu.tree_build, raising=False)
    monkeypatch.setattr(ports, "builtin_port", lambda: (gpu, ports.memory_for("numpy")))
    assert "beam_tree" in known_ops()
    assert ports.load_port("gpu").keys() == OPS.keys()


def test_a_port_without_it_skips_it(cli, beam, tmp_path):
    output = cli("check", "--impl", write_port(tmp_path), "--case", "default").output
    (line,) = (line for line in output.splitlines() if "the port has no such op" in line)
    assert line.endswith(", beam_tree")


def test_importing_kdtr_loads_no_plug_in(site, tmp_path):
    program = "import sys, kdtr.cli, kdtr.plugin, kdtr.porting; print(*sys.modules)"
    loaded = run([sys.executable, "-c", program], tmp_path, site).stdout.split()
    assert "kdtr.plugin" in loaded
    assert "kdtr_beam" not in loaded


HEADER = """
import os, sys
from dataclasses import replace
from kdtr.plugin import *
from kdtr_beam import BEAM_TREE, SPEC
def named(name, **changes):
    return replace(BEAM_TREE, spec=replace(SPEC, name=name, **changes))
"""
FAULTS = {
    "import absent": "was not loaded: ModuleNotFoundError: No module named 'absent'",
    "print('bye'); raise ValueError('two\\nlines')": "was not loaded: ValueError: two lines",
    "sys.exit(3)": "was not loaded: SystemExit: 3",
    "pass": "has no attribute 'OP'",
    "OP = SPEC": "but should be a kdtr.plugin.Op",
    "OP = named('tree_build')": "kdtr has an op tree_build",
    "OP = BEAM_TREE": "another plug-in has an op beam_tree",
    "OP = named('../up')": "is no name for a port's function",
    "OP = named('unsized', derived={})": "no argument gives the size of tokens's axis N",
    "OP = named('unordered', outputs=[Field('x', 'i4', 'B', Role.SET)])": "can be a SET",
    "OP = replace(named('lazy'), cases=lambda: 1 / 0)": "ZeroDivisionError",
    "OP = replace(named('empty'), cases=list)": "it needs cases",
    "print('hello'); OP = named('chatty')": "printed on stdout, which is kdtr's: 'hello\\n'",
}
CURIOUS = """
import kdtr.cli
from kdtr.fixtures.registry import known_ops
assert "tree_build" in known_ops()
OP = named("curious")
"""


@pytest.fixture
def faulty(tmp_path):
    bodies = {f"fault{i:02}": body for i, body in enumerate(FAULTS)} | {"curious": CURIOUS}
    declare(tmp_path / "faulty", **{name: f"{name}:OP" for name in bodies})
    for name, body in bodies.items():
        (tmp_path / "faulty" / f"{name}.py").write_text(HEADER + body)
    return tmp_path / "faulty"


def test_each_faulty_plug_in_gets_one_line_and_stops_nothing(site, faulty, tmp_path):
    flags = "--impl", PORT, "--case", "wide", "--json", "report.json"
    done = run([*KDTR, "check", *flags], tmp_path, site, faulty)
    assert done.returncode == 0, done.stderr
    for i, (line, words) in enumerate(zip(done.stderr.splitlines(), FAULTS.values(), strict=True)):
        assert line.startswith(f"kdtr: the plug-in fault{i:02} (fault{i:02}:OP) ")
        assert words in line
    assert "hello" not in done.stdout
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    grades = {case["op"]: case["grade"] for case in cases if case["op"] not in OPS}
    assert grades == {"beam_tree": "exact", "chatty": "skipped", "curious": "skipped"}


def test_a_child_that_cannot_start_does_not_repeat_the_lines(site, faulty, tmp_path):
    done = run([*KDTR, "check", "--impl", "absent.py"], tmp_path, site, faulty)
    assert "there is no file absent.py" in done.stderr
    assert done.stderr.count("the plug-in fault00") == 1
