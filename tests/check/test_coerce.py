import ml_dtypes
import numpy as np
import pytest
from small_suite import draft

from kdtr import InputError
from kdtr.fixtures.coerce import coerce, user_inputs
from kdtr.fixtures.op import Field
from kdtr.fixtures.registry import OPS


class Tensor:
    """Behaves as a torch tensor on a GPU does."""

    def __init__(self, values, dtype="torch.int64", device="cuda"):
        self.values, self.dtype, self.device = values, dtype, device

    def detach(self):
        return self

    def cpu(self):
        return Tensor(self.values, self.dtype, "cpu")

    def float(self):
        return Tensor(self.values, "torch.float32", self.device)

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
def test_values_that_fit_are_converted(value, dtype, expected):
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
    inputs, ignored = user_inputs(OPS["greedy_step"], entries, settings)
    assert ignored == ["notes"]
    assert inputs["budget"] == 2
    assert inputs["root_token"].tolist() == [9, 9]
    assert inputs["min_score"] == np.float32(-0.1)
    assert inputs["target_predict"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert inputs["stop_tokens"].tolist() == [4]


def test_prefix_is_optional_and_a_scalar_may_have_an_axis():
    entries = {f"in/{name}": value for name, value in draft([3]).items()}
    inputs, ignored = user_inputs(OPS["tree_build"], entries, ["min_score=-inf"])
    assert not ignored
    assert (inputs["budget"].shape, inputs["min_score"]) == ((), -np.inf)


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        ({"x": np.zeros(1)}, ["budget=1"], "needs top_log_probs, top_token_ids, root_token: "),
        (draft() | {"in/budget": np.array(1)}, [], "both budget and in/budget"),
        (draft(root_token=[1, 2, 3]), [], r"root_token has shape \[3\], but should be \[B=2\]"),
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
