"""Ops whose real type the caller chooses, and whose outputs have tolerances, from end to end."""

import ml_dtypes
import numpy as np
import pytest
from checking import answered
from standard_goldens import goldens

import kdtr
from kdtr.fixtures.coerce import user_inputs
from kdtr.fixtures.op import keywords

TYPES = ["bfloat16", "float16", "float32"]


def tiny(dtype="bfloat16"):
    return goldens("verify_attn_mla")[f"tiny-{dtype}"]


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
    result = answered(tiny(), {"output": want + 0.99 * tolerance})
    assert (result.grade, result.unchecked) == ("exact", ("lse",))
    others = want + 1.01 * tolerance, want + 4 * tolerance, want > 0
    assert [answered(tiny(), {"output": x}).grade for x in others] == ["valid", "wrong", "error"]


@pytest.mark.parametrize(("stays", "becomes"), [(0x7FC00001, 0x7FC00000), (0x80000000, 0)])
def test_an_uncommitted_row_must_keep_its_bytes(stays, becomes):
    case = goldens("commit_delta_rule")["default"]
    state = np.concatenate([case.inputs["state"], case.inputs["state"][:, :1]], axis=1)
    state.view(np.uint32)[:, -1] = stays
    case = case.op.golden("", "", case.inputs | {"state": state})
    state, takes = case.outputs["state"].copy(), list(case.inputs)
    assert answered(case, {"state": state}, takes=takes).grade == "exact"
    state.view(np.uint32)[:, -1] = becomes
    assert "a row that must not change" in answered(case, {"state": state}, takes=takes).detail
