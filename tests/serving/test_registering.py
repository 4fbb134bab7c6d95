"""The plug-in costs nothing until a server asks for it, and chooses tree sizes by their costs."""

import subprocess
import sys

import pytest
from build_cache import ROOT
from model_extra import require_packages
from sglang_server import environment

from kdtr.sglang.sizes import TreeSizes


def modules_added(before, statement, **options):
    program = (
        f"import sys; {before}; old = set(sys.modules); {statement}; print(*set(sys.modules) - old)"
    )
    return set(
        subprocess.check_output([sys.executable, "-c", program], text=True, **options).split()
    )


def test_registering_imports_no_more_than_sglang_has(tmp_path):
    require_packages()
    before = "import sglang.srt.entrypoints.engine; from sglang.srt.plugins import load_plugins"
    added = modules_added(before, "load_plugins()", env=environment(tmp_path, "cpu"))
    tables = "layers.attention.attention_registry", "arg_groups.resolution_hooks"  # of names
    added -= {f"sglang.srt.{name}" for name in tables}
    assert added == {"kdtr", "kdtr.errors", "kdtr.sglang", "kdtr.sglang.algorithm"}


def test_another_version_is_left_alone(tmp_path):
    (tmp_path / "sglang-1.1.0.dist-info").mkdir()
    (tmp_path / "sglang-1.1.0.dist-info" / "METADATA").write_text("Name: sglang\nVersion: 1.1.0\n")
    before = f"sys.path[:0] = {[str(tmp_path), str(ROOT)]}; import kdtr.sglang"
    assert not [
        name for name in modules_added(before, "kdtr.sglang.register()") if "sglang" in name
    ]


@pytest.mark.parametrize(
    ("batch", "prefix", "nodes"),
    [(1, 0, 128), (4, 0, 64), (16, 0, 16), (64, 0, 8), (1, 30_000, 16)],
)
def test_a_tree_grows_until_it_costs_more_than_it_brings(batch, prefix, nodes):
    def seconds(
        batch, nodes
    ):  # weights set the pace up to 256 tokens, and the cache up to 16 nodes
        return [max(batch * nodes / 256, 1) + batch * p * max(nodes, 16) / 1e6 for p in (0, 30_000)]

    (sizes := TreeSizes(8, 128)).measure([1, 2, 4, 8, 16, 32, 64], (0, 30_000), seconds)
    assert sizes.best(batch, prefix) == nodes
    assert sizes.best(65, prefix) == 8
