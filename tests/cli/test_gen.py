from pathlib import Path

import numpy as np
import pytest
from small_suite import draft, realistic_draft

import kdtr
from kdtr.fixtures.bundles import find_bundles
from kdtr.fixtures.registry import OPS


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_the_same_seed_gives_the_same_files(cli, tmp_path):
    for folder, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        cli("gen", folder, "--op", "tree_accept", "--seed", seed, "--suite", "1")
    a, b, c = (contents(tmp_path / folder) for folder in "abc")
    assert a == b != c
    cases = {f"tree_accept/{case.name}.kdtr" for case in OPS["tree_accept"].cases()}
    assert set(map(str, a)) == {"manifest.json", *cases}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out --from mine.npz", "exactly one --op"),
        ("out --set budget=1", "needs --from"),
        ("out --name x", "needs --from"),
        ("out --prefix x", "needs --from"),
        ("out --op tree_build --from mine.npz --name ../x", "with no folder"),
        ("out --op tree_build --from mine.npz --name=", "with no folder"),
        ("out --op tree_build --from mine.npz --prefix x", "lies under --prefix x"),
        ("out --op tree_build --from mine.npz --set budget=null", "needs budget"),
        ("out --op tree_build --from mine.npz --seed 1", "cannot go with --from"),
        ("out --op tree_build --from mine.npz --suite 1", "cannot go with --from"),
        ("out --op tree_build --from absent.npz", "absent.npz: No such file"),
        ("out --op tree_accept --from mine.npz", "mine.npz: tree_accept needs tokens"),
        ("out --op tree_build --from mine.npz --set budget=-1", "budget must be from 0 to"),
        ("out --op tree_build --from mine.npz --from a/mine.h5", "would both be the case mine"),
        ("out --op tree_build --from mine.npz --from b.npz --name x", "would both be the case x"),
        ("out --op tree_build --from mine.npz --name x.companion", "cannot end in .companion"),
        ("out --op tree_build --from mine.npz --set budget=1 --set budget=2", "given twice"),
        (f"out --op tree_build --from mine.npz --set budget={2**64}", "not fit in 64 bits"),
        ("mine.npz/out", "Not a directory"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(cli, tmp_path, arguments, message):
    np.savez("mine.npz", **draft())
    (line,) = cli("gen", *arguments.split(), status=2).stderr.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_users_case_and_a_standard_one_never_replace_each_other(cli, tmp_path):
    np.savez("default.npz", **draft())
    standard = ("--op", "tree_build")
    own = (*standard, "--from", "default.npz")
    for folder, first, second in (("a", standard, own), ("b", own, standard)):
        cli("gen", folder, *first)
        cli("gen", folder, *first)
        path = tmp_path / folder / "tree_build" / "default.kdtr"
        before = path.read_bytes()
        assert "rename your own case" in cli("gen", folder, *second, status=2).output
        assert path.read_bytes() == before
        assert find_bundles(tmp_path / folder)


def test_no_file_or_flag_is_dropped_in_silence(cli):
    own = ("gen", "out", "--op", "tree_build", "--from", "a.npz")
    for command, flag in map(str.split, ["gen --name", "check --outputs", "stress --profile"]):
        assert (
            f"{flag} may be given only once" in cli(command, flag, "1", flag, "2", status=2).stderr
        )
    np.savez("a.npz", **realistic_draft(budget=3))
    np.savez("b.npz", **realistic_draft(budget=2))
    assert cli(*own, "--from", "b.npz").stderr == cli(*own).stderr == ""
    np.savez("a.npz", **realistic_draft(budget=1))
    assert cli(*own, "--name", "second.try").stderr == ""
    budgets = {each.name: each.golden().inputs["budget"] for each in find_bundles(Path("out"))}
    assert budgets == {"a": 3, "b": 2, "second.try": 1}
    assert "replaced another case called tree_build/a" in cli(*own).stderr


def test_an_interrupted_folder_never_passes(cli, monkeypatch):
    def save_one(path, bundle):
        if list(path.parent.glob("*.kdtr")):
            raise KeyboardInterrupt
        kdtr.save(path, bundle)

    gen = ("gen", "out", "--op", "tree_accept", "--suite", "1")
    with monkeypatch.context() as patch:
        patch.setattr("kdtr.fixtures.bundles.save", save_one)
        cli(*gen, status=130)
    np.savez("mine.npz", **draft())
    cli("gen", "out", "--op", "tree_build", "--from", "mine.npz")
    for folder in "out", "out/tree_accept":
        assert "is unfinished" in cli("check", folder, "--impl", "kdtr.reference", status=2).stderr
    cli(*gen)
    assert len(find_bundles(Path("out"))) == len(OPS["tree_accept"].cases()) + 1
