import hashlib
import json

import numpy as np
import pytest
from small_suite import build_golden, step_golden
from standard_goldens import goldens

import kdtr
from kdtr.container import encode
from kdtr.fixtures.bundles import find_bundles, read_golden, to_bundle, write_goldens


def assert_manifest_is_true(folder, ids):
    digests = json.loads((folder / "manifest.json").read_text())["sha256"]
    assert digests == {
        f"{id}.kdtr": hashlib.sha256((folder / f"{id}.kdtr").read_bytes()).hexdigest() for id in ids
    }


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_golden_survives_the_trip(tmp_path, dtype):
    (path,) = write_goldens(tmp_path, [goldens("verify_attn_mla")[f"tiny-{dtype}"]])
    assert path == tmp_path / f"verify_attn_mla/tiny-{dtype}.kdtr"
    bundle = kdtr.load(path)
    assert (bundle["out/output"].dtype.name, bundle["tol/output"].dtype) == (dtype, np.float32)
    assert encode(to_bundle(read_golden(path))) == path.read_bytes()


def test_the_manifest_follows_additions_and_replacements(tmp_path):
    write_goldens(tmp_path, [build_golden("a"), build_golden("b")])
    write_goldens(tmp_path, [build_golden("b", budget=5), step_golden()])
    assert_manifest_is_true(tmp_path, ["tree_build/a", "tree_build/b", "greedy_step/small"])


def test_the_manifest_is_true_after_an_interruption(tmp_path):
    def interrupted():
        yield build_golden(budget=5)
        raise KeyboardInterrupt

    write_goldens(tmp_path, [build_golden()])
    with pytest.raises(KeyboardInterrupt):
        write_goldens(tmp_path, interrupted())
    assert_manifest_is_true(tmp_path, ["tree_build/small"])


def test_bundles_are_found_from_a_suite_an_op_folder_or_a_file(tmp_path):
    (path,) = write_goldens(tmp_path, [build_golden()])
    path = path.rename(path.with_name("renamed.kdtr"))
    (tmp_path / "manifest.json").unlink()
    for start in (tmp_path, path.parent, path):
        assert [source.id for source in find_bundles(start)] == ["tree_build/renamed"]


def test_two_bundles_with_one_id_are_refused(tmp_path):
    for name in "ab":
        write_goldens(tmp_path / name, [build_golden()])
    with pytest.raises(kdtr.InputError, match="are both tree_build/small"):
        find_bundles(tmp_path)


@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        ("meta/op", None, "no text entry meta/op"),
        ("meta/op", "tree_prune", "unknown op 'tree_prune'"),
        ("in/budget", None, "in/budget is missing"),
        ("in/budget", "3", "in/budget holds text"),
        ("in/budget", np.array([3, 3], np.int32), r"in/budget has shape \[2\]"),
        ("in/root_token", np.zeros(3, np.int32), r"root_token has shape \[3\]"),
        ("in/beam", np.int32(1), "in/beam is not an argument"),
        ("out/scores", None, "out/scores is missing"),
        ("out/tokens", np.zeros((2, 4), np.int64), "out/tokens has type int64"),
        ("out/tokens", np.zeros((2, 5), np.int32), r"\[2, 5\], but should be \[B=2, N=4\]"),
        ("tol/lse", lambda a: None, "tol/lse is missing"),
        ("tol/output", lambda a: a[:1], r"tol/output has shape \[1, "),
        ("tol/output", lambda a: a + np.inf, r"tol/output\[0, 0, 0, 0\] is inf"),
        ("tol/lse", lambda a: -a, "not negative"),
        ("in/q", lambda a: a.astype("f8"), "should be float32 or bfloat16 or float16"),
        ("in/kv_cache", lambda a: a.astype("f2"), "has type float16, but should be bfloat16"),
        ("out/output", lambda a: a.astype("f4"), "has type float32, but should be bfloat16"),
    ],
)
def test_an_incomplete_golden_is_unreadable(tmp_path, entry, value, message):
    """A function stands for a change to that entry of an attention golden."""
    attention = to_bundle(goldens("verify_attn_mla")["tiny-bfloat16"])
    bundle = attention if callable(value) else to_bundle(build_golden())
    bundle[entry] = value(bundle[entry]) if callable(value) else value
    kdtr.save(tmp_path / "x.kdtr", {k: v for k, v in bundle.items() if v is not None})
    with pytest.raises(kdtr.FormatError, match=rf"x\.kdtr: .*{message}"):
        find_bundles(tmp_path)
