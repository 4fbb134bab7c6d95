"""`draft_tree`, `tree_build_lattice` and `max_nodes` by each route, and in `show`."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from build_cache import ROOT
from standard_goldens import goldens, mutant

from kdtr.fixtures.bundles import write_goldens

EXAMPLES = ROOT / "examples" / "python"
IDS = "draft_tree/k-ties", "tree_build/max-nodes", "tree_build_lattice/unread-rows"


@pytest.fixture
def chosen(cli):
    found = [goldens(op)[name] for op, name in (each.split("/") for each in IDS)]
    write_goldens(Path("chosen"), found)
    return found


def grades(cli, *arguments, status=0):
    cli("check", "chosen", *arguments, "--json", "report.json", status=status)
    return {c["id"]: c["grade"] for c in json.loads(Path("report.json").read_text())["cases"]}


def test_a_server_passes_and_so_do_its_saved_answers(cli, chosen, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    server = shlex.join([sys.executable, str(EXAMPLES / "server.py")])
    found = grades(cli, "--exec", server, "--strict", "--save-outputs", "saved")
    assert found == grades(cli, "--outputs", "saved", "--profile", "kernel")
    assert found.keys() == set(IDS)
    assert set(found.values()) <= {"exact", "optimal"}


@pytest.mark.parametrize(("op", "wrapper"), [("tree_build", ""), ("draft_tree", "wrap_draft")])
def test_kwargs_gets_every_option(cli, chosen, op, wrapper):
    Path("all.py").write_text(
        "from kdtr.porting import wrap_draft\n"
        f"def mine(**options):\n    assert not options.keys() & {{'k', 'max_nodes'}}, 'got it'\n"
        f"{op} = {wrapper}(mine)"
    )
    assert "got it" in cli("check", "chosen", "--impl", "all.py", status=1).output


@pytest.mark.parametrize(
    ("number", "bug", "words"),
    [
        (0, "k-ignored", "not in its depth's top k"),
        (1, "max-nodes-ignored", "over its request's max_nodes"),
        (2, "parent-rank", "scores"),
    ],
)
def test_show_draws_a_wrong_tree_with_its_verdict(cli, chosen, number, bug, words):
    golden = chosen[number]
    np.savez("actual.npz", **mutant(golden.op.name, bug).run(golden))
    output = cli("show", f"chosen/{golden.id}.kdtr", "--actual", "actual.npz").output
    assert "wrong" in output
    assert words in output
