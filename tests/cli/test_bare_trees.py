"""`gen --from` and `show` on a tree that is saved by itself."""

from pathlib import Path

import numpy as np
import pytest
from small_suite import ROOT

from kdtr import reference
from kdtr.fixtures.bare_trees import read_tree
from kdtr.fixtures.bundles import find_bundles
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.tree_cases import MAKERS, goldens_on
from kdtr.show.tree import has_tree, tree_of

CHOICES = [[0, 1], [1], [0], [1, 0], [0, 0, 0], [0, 0]]
PARENTS = [-1, 0, 0, 1, 1, 2, 3]
PADDED = [[*path, -1, -1][:3] for path in CHOICES]
FILES = {
    "a.json": str(CHOICES),
    "b.json": str(PARENTS),
    "c.json": f'{{"model": "x", "speculative_config": {{"eagle_choices": {CHOICES}}}}}',
    "d.json": f'{{"parents": [{PARENTS}]}}',
    "a.txt": f"  {list(map(tuple, CHOICES))}\n",
    "b.txt": ", ".join(map(str, PARENTS)),
    "a.py": f"raise SystemExit\n# A comment.\nmc_sim_7b_63 = {CHOICES}\ntop_k = 10",
    "a.npy": PARENTS,
    "b.npy": PADDED,
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_is_the_same_tree_and_is_drawn(cli, name):
    content = FILES[name]
    Path(name).write_text(content) if isinstance(content, str) else np.save(name, content)
    assert read_tree(Path(name)) == PARENTS
    drawing = ["   0", "   +-1", "   | +-3", "   | | `-6", "   | `-4", "   `-2", "     `-5"]
    assert cli("show", name).output.splitlines()[-7:] == drawing


def test_choices_beside_an_ops_arrays_are_no_bare_tree(tmp_path):
    np.savez(tmp_path / "step.npz", tree_choices=PADDED, tokens=PARENTS)
    assert read_tree(tmp_path / "step.npz") is None


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("[[0], [1, 0]]", (), "the choice [1, 0] lacks its parent, [1]"),
        ("[[0], [0]]", (), "is there twice"),
        ("[[0], [0, -2]]", (), "negative rank"),
        ("[-1, 2, 0]", (), "node 1 has parent 2"),
        ("[1, 7, 6]", (), "node 0 has parent 1"),
        ("[-1, 0.5]", (), "but this is [-1, 0.5]"),
        ("[]", (), "but this is []"),
        ("[[0", (), "unreadable as a list"),
        ("", (), "holds no list"),
        (str([-1, *[0] * 1025]), (), "1,026 nodes"),
        ("a = [-1]\nb = [[0]]", (), "the trees a, b: choose with --prefix"),
        ("a = [-1]", ("--prefix=b",), "its trees are a"),
        ("[-1]", ("--op=tree_build",), "tree_build takes no tree"),
        ("[-1]", ("--set=scale=1",), "--set cannot go with a bare tree"),
        ("[-1]", ("--op=verify_attn_gqa", "--pin=k_cache=float8_e5m2", "--pin=q=float32"), "tree"),
        ("[-1]", ("--from=missing.json",), "missing.json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_cause_and_write_nothing(cli, text, flags, cause):
    Path("tree.py").write_text(text)
    assert cause in cli("gen", "golden", "--from=tree.py", *flags, status=2).output
    assert not Path("golden").exists()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("gen out --from=a.json --op=tree_accept --set=max_commit=1", "cannot go with a bare tree"),
        ("show a.npy", "pad ragged choices with -1"),
        ("show a.yaml", ".txt, .py, .npy"),
    ],
)
def test_a_tree_that_is_not_taken_gets_advice(cli, arguments, advice):
    for name in "a.json", "a.yaml":
        Path(name).write_text(str(CHOICES))
    np.save("a.npy", np.array(CHOICES, object))
    assert advice in cli(*arguments.split(), status=2).output


@pytest.mark.parametrize("parents", [PARENTS, [-1], [-1, 0, 1]], ids=len)
@pytest.mark.parametrize("op", MAKERS)
def test_the_cases_are_on_the_tree(op, parents):
    for golden in goldens_on(OPS[op], parents, "own"):
        if has_tree(golden):
            requests = range(golden.batch_size)
            assert all(tree_of(golden, golden.outputs, b).parents == parents for b in requests)
        else:
            paths = [path[path >= 0].tolist() for path in golden.inputs["accepted_path"]]
            assert all([parents[node] for node in path] == [-1, *path[:-1]] for path in paths)
            assert {path[-1] for path in paths} == {0, *set(range(len(parents))) - set(parents)}


def test_a_walk_ends_at_each_node():
    walks = reference.tree_accept(**next(goldens_on(OPS["tree_accept"], PARENTS, "own")).inputs)
    assert walks.accepted_path.max(axis=1).tolist() == list(range(len(PARENTS)))


@pytest.mark.slow
def test_every_op_that_takes_a_tree_gets_cases_that_a_sound_port_passes(cli, check):
    Path("choices.py").write_text(f"chain = [[0]]\nbushy = {CHOICES}")
    cli("gen", "golden", "--from=choices.py", "--prefix=bushy")
    shapes = {"parents", "visibility", "next_token", "accepted_path"}
    takers = {op.name for op in OPS.values() if shapes & {field.name for field in op.inputs}}
    assert {each.op.name for each in find_bundles(Path("golden")) if each.name == "bushy"} == takers
    check("golden", "--impl", str(ROOT / "examples" / "python" / "port.py"), "--strict")


def test_a_pinned_case_is_not_named_after_a_size_that_it_lacks(cli):
    Path("a.json").write_text(str(PARENTS))
    cli("gen", "own", "--from=a.json", "--op=kv_compact", "--pin=page_size=16")
    assert sorted(each.stem for each in Path("own/kv_compact").iterdir()) == ["a", "a-1"]
