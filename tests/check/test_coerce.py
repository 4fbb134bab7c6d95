import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from small_suite import build_golden, draft

from kdtr import InputError
from kdtr.fixtures.coerce import coerce, packed, user_inputs, user_outputs
from kdtr.fixtures.registry import OPS
from kdtr.formats.values import Bare
from kdtr.spec import Field, Role
from kdtr.spec.masks import unpack_mask


class Tensor:
    """Behaves as a torch tensor on a GPU does."""

    def __init__(self, values, dtype="torch.int64", device="cuda"):
        self.values, self.dtype, self.device = values, dtype, device

    def detach(self):
        return self

    def cpu(self):
        return Tensor(self.values, self.dtype, "cpu")

    def element_size(self):
        return np.dtype(self.dtype.removeprefix("torch.")).itemsize

    def view(self, dtype):
        values = np.array(self.values, self.dtype.removeprefix("torch."))
        return Tensor(values.view(dtype.removeprefix("torch.")), dtype, self.device)

    def numpy(self):
        if self.device != "cpu" or self.dtype == "torch.bfloat16":
            raise TypeError("cannot convert")
        return np.array(self.values)


class DeviceArray:
    __cuda_array_interface__ = None

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit conversion")

    def get(self):
        return np.array([1, 2])


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (np.array([-1, 2**31 - 1]), np.int32, [-1, 2**31 - 1]),
        (np.array([255], np.uint8), np.int32, [255]),
        (np.array([7], np.uint64), np.int32, [7]),
        (np.array([258], ">i4"), np.int32, [258]),
        (np.array([-0.5, -np.inf, np.nan], ">f8"), np.float32, [-0.5, -np.inf, np.nan]),
        (np.array([-1.5], ml_dtypes.bfloat16), np.float32, [-1.5]),
        (np.array([-1.5]), ml_dtypes.bfloat16, [-1.5]),
        (np.array([-1, -(2**31)], np.int32), np.uint32, [2**32 - 1, 2**31]),
        (np.array([-2], ">i4"), np.uint32, [2**32 - 2]),
        ([[1.0, 2.0]], np.int32, [[1, 2]]),
        ([], np.int32, []),
        (3, np.int32, 3),
        (Tensor([1, 2]), np.int32, [1, 2]),
        ([Tensor([1]), Tensor([2])], np.int32, [[1], [2]]),
        (Tensor([0.5], "torch.bfloat16"), np.float32, [0.5]),
        (DeviceArray(), np.int32, [1, 2]),
    ],
)
def test_values_that_fit_are_converted(monkeypatch, value, dtype, expected):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(int16="torch.int16"))
    result = coerce(Field("x", dtype), value)
    np.testing.assert_array_equal(result, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([0, 2**32 + 1], np.int32, r"x\[1\] is 4294967297 \(int64\), which int32 cannot hold"),
        (np.array([2**32 - 1], np.uint32), np.int32, "4294967295"),
        (np.array([2**64 - 1], np.uint64), np.int32, "cannot hold"),
        ([-1], np.uint32, "cannot hold"),
        ([2**53 + 1], np.float64, "cannot hold"),
        ([[0.5, 0.1]], np.float32, r"x\[0, 1\] is 0.1"),
        ([-1e300], np.float32, "cannot hold"),
        (1.5, np.int32, "x is 1.5"),
        ([np.nan], np.int32, "is nan"),
        ([True], np.int32, "x holds bool"),
        ([1j], np.float32, "must hold numbers"),
        ("7", np.int32, "must hold numbers, not text"),
        ([None], np.int32, "must hold numbers"),
        ([[1], [2, 3]], np.int32, "x is not an array"),
    ],
)
def test_anything_lossy_is_refused(value, dtype, message):
    with pytest.raises(InputError, match=message):
        coerce(Field("x", dtype), value)


def test_settings_add_replace_round_and_repeat():
    entries = draft() | {"budget": np.array(0.5), "notes": "text"}
    settings = [
        "budget=2",
        "root_token=9",
        "min_score=-0.1",
        "target_predict=[[1,2,3],[4,5,6]]",
        "stop_tokens=4",
    ]
    inputs = user_inputs(OPS["greedy_step"], entries, settings)
    assert inputs["budget"] == 2
    assert inputs["root_token"].tolist() == [9, 9]
    assert inputs["min_score"] == np.float32(-0.1)
    assert inputs["target_predict"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert inputs["stop_tokens"].tolist() == [4]


def test_a_scalar_may_have_an_axis():
    inputs = user_inputs(OPS["tree_build"], draft([3]), ["min_score=-inf"])
    assert (inputs["budget"].shape, inputs["min_score"]) == ((), -np.inf)


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        ({"x": np.zeros(1)}, ["budget=1"], "needs top_log_probs, top_token_ids, root_token: "),
        (draft(root_token=[1, 2, 3]), [], r"root_token has shape \[3\], but should be \[B=2\]"),
        (draft(root_token=[1, 2, 3]), [], r"; top_log_probs \[2, 2, 2\] is read as \[B, D, K\]$"),
        (draft(root_token=5), [], "to use it for every request, pass --set root_token=5$"),
        (draft(), ["budget"], "NAME=VALUE"),
        (draft(), ["bugdet=1"], "no such argument"),
        (draft(), ["budget=many"], "neither a number"),
        (draft(), ["budget=1.5"], "cannot hold"),
        (draft(), ["min_score=-1e99"], "cannot hold"),
    ],
)
def test_bad_user_inputs_name_the_cause(entries, settings, message):
    with pytest.raises(InputError, match=message):
        user_inputs(OPS["tree_build"], entries, settings)


MASK = Field("visibility", np.uint32, "B N W", Role.MASK)


def bare(value):
    return np.array(np.asarray(value).tolist()).view(Bare)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize(("nodes", "last_row"), [(1, [1]), (2, [2]), (33, [0, 1])])
def test_a_dense_mask_is_packed(dtype, nodes, last_row):
    words = packed(MASK, np.eye(nodes, dtype=dtype)[None], (1, nodes, len(last_row)))
    assert (words.dtype, words[0, -1].tolist()) == (np.uint32, last_row)


@pytest.mark.parametrize(
    ("field", "value", "layout"),
    [
        (MASK, [[[1], [1]]], (1, 2, 1)),
        (MASK, [[[3]]], (1, 1, 1)),
        (MASK, [[[0, -np.inf], [0, 0]]], (1, 2, 1)),
        (Field("lse", np.float32, "B N W"), [[[1, 0], [0, 1]]], (1, 2, 2)),
    ],
)
def test_anything_else_is_not_packed(field, value, layout):
    array = np.array(value)
    assert packed(field, array, layout) is array


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_one_request_in_bare_numbers_with_a_dense_mask(op):
    def fits(golden):
        """Bare numbers take the op's first type. A cache keeps theirs, int64 or float64."""
        first = op.inputs[0]
        array = golden.inputs[first.name]
        return (
            array.dtype == np.int64
            if first.role is Role.BYTES
            else (len(array), array.dtype) == (1, first.dtype)
        )

    golden = next(filter(fits, (op.generate(case, 0) for case in op.cases())))

    def as_saved(fields, arrays):
        entries = {}
        for field in fields:
            if field.name in arrays:
                array = arrays[field.name]
                array = array[0] if field.axes[:1] == "B" and len(array) == 1 else array
                is_mask = field.name == "visibility"
                entries[field.name] = bare(unpack_mask(array, len(array)) if is_mask else array)
        return entries

    inputs = user_inputs(op, as_saved(op.inputs, golden.inputs))
    outputs = user_outputs(golden, as_saved(op.outputs, golden.outputs) | {"in/x": None})
    assert (inputs.keys(), outputs.keys()) == (golden.inputs.keys(), golden.outputs.keys())
    for name, expected in golden.inputs.items():
        np.testing.assert_array_equal(inputs[name], expected, strict=True)
    for name, expected in golden.outputs.items():
        assert outputs[name].shape == expected.shape
        np.testing.assert_array_equal(outputs[name], expected)


def test_only_bare_decimals_and_text_are_rounded():
    table = np.full((2, 2, 2), -0.1)
    entries = draft() | {"top_log_probs": bare(table), "min_score": "-inf", "budget": "2"}
    inputs = user_inputs(OPS["tree_build"], entries)
    np.testing.assert_array_equal(inputs["top_log_probs"], table.astype(np.float32), strict=True)
    assert (inputs["min_score"], inputs["budget"]) == (-np.inf, 2)
    for name, value in (
        ("top_log_probs", table),
        ("top_log_probs", bare(table * 1e99)),
        ("budget", bare(2.5)),
    ):
        with pytest.raises(InputError, match=f"{name}.*cannot hold exactly"):
            user_inputs(OPS["tree_build"], entries | {name: value})


def test_one_request_never_stands_for_a_batch():
    golden = build_golden()
    tokens = golden.outputs["tokens"][0]
    assert user_outputs(golden, {"out/tokens": tokens})["tokens"].shape == tokens.shape
    with pytest.raises(InputError, match=r"root_token has shape \[\], but should be \[B=2\]"):
        user_inputs(OPS["tree_build"], draft(root_token=5))


def test_an_output_under_both_names():
    with pytest.raises(InputError, match="both tokens and out/tokens"):
        user_outputs(build_golden(), {"tokens": [1], "out/tokens": [1]})
