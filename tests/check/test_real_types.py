"""Ops whose real type the caller chooses, and whose outputs have tolerances, from end to end."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from standard_goldens import goldens

import kdtr
from kdtr.check.runner import run_case
from kdtr.container import encode
from kdtr.fixtures.bundles import read_golden, to_bundle, write_goldens
from kdtr.fixtures.coerce import user_inputs
from kdtr.fixtures.op import keywords

TYPES = ["bfloat16", "float16", "float32"]


def tiny(dtype="bfloat16"):
    return goldens("verify_attn_mla")[f"tiny-{dtype}"]


def graded(output):
    ops = {"verify_attn_mla": []}
    target = SimpleNamespace(ops=ops, builtin=False, call=lambda *_: {"output": output}, log=str)
    return run_case(target, tiny())


@pytest.mark.parametrize("dtype", TYPES)
def test_a_golden_survives_the_trip(tmp_path, dtype):
    (path,) = write_goldens(tmp_path, [tiny(dtype)])
    assert encode(to_bundle(read_golden(path))) == path.read_bytes()
    bundle = kdtr.load(path)
    assert (bundle["out/output"].dtype.name, bundle["tol/output"].dtype) == (dtype, np.float32)


@pytest.mark.parametrize(
    ("entry", "change", "message"),
    [
        ("tol/lse", lambda a: None, "tol/lse is missing"),
        ("tol/output", lambda a: a[:1], r"tol/output has shape \[1, "),
        ("tol/output", lambda a: a + np.inf, r"tol/output\[0, 0, 0, 0\] is inf"),
        ("tol/lse", lambda a: -a, "not negative"),
        ("in/q", lambda a: a.astype("f8"), "should be float32 or bfloat16 or float16"),
        ("in/kv_cache", lambda a: a.astype("f2"), "has type float16, but should be bfloat16"),
        ("out/output", lambda a: a.astype("f4"), "has type float32, but should be bfloat16"),
    ],
)
def test_a_damaged_golden_is_unreadable(tmp_path, entry, change, message):
    bundle = to_bundle(tiny())
    bundle[entry] = change(bundle[entry])
    kdtr.save(tmp_path / "x.kdtr", {k: v for k, v in bundle.items() if v is not None})
    with pytest.raises(kdtr.FormatError, match=message):
        read_golden(tmp_path / "x.kdtr")


@pytest.mark.parametrize("dtype", TYPES)
def test_a_users_type_is_kept(dtype):
    golden = tiny(dtype)
    entries = {"kv_cache": None} | golden.inputs  # the cache comes before the q that types it
    entries["kv_cache"] = entries["kv_cache"].astype(">f8")
    inputs = user_inputs(golden.op, entries)
    assert {name: a.dtype for name, a in inputs.items()} == {
        name: a.dtype for name, a in golden.inputs.items()
    }


def test_a_cache_is_never_rounded_to_the_type_of_q():
    entries = tiny("float32").inputs | {"q": tiny().inputs["q"]}
    with pytest.raises(kdtr.InputError, match=r"kv_cache.* bfloat16 cannot hold exactly"):
        user_inputs(tiny().op, entries)


def test_the_layout_takes_python_scalars():
    arguments = {name: np.asarray(value) for name, value in keywords(tiny().inputs).items()}
    assert tiny().op.output_layout(arguments)["output"] == ((2, 5, 2, 4), ml_dtypes.bfloat16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_wider_output_is_judged_as_it_came(dtype):
    want, tolerance = tiny().outputs["output"].astype(dtype), tiny().tolerances["output"]
    result = graded(want + 0.99 * tolerance)
    assert (result.grade, result.unchecked) == ("exact", ("lse",))
    assert graded(want + 1.01 * tolerance).grade == "valid"
    assert graded(want + 4 * tolerance).grade == "wrong"
    assert graded(want > 0).grade == "error"
