"""Any bundle comes back from any format as the same bytes, and other programs can read the file."""

import json
import math
from functools import partial

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kdtr import FormatError, InputError, formats
from kdtr.container import encode
from kdtr.formats.values import DTYPES

FOREIGN = [".npz", ".h5", ".safetensors", ".json"]
CASE = {
    "in/table": np.array([[-0.1, -np.inf]], np.float32),
    "in/q": np.array([-1.5, 3], ml_dtypes.bfloat16),
    "in/budget": np.int32(3),
    "meta/about": "naïve",
}


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 2), max_size=6))
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


names = st.one_of(
    st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1, max_size=55),
    st.sampled_from(["a.npy", "..", " ", "dtype", "shape", "data", "kdtr_dtype", "file", "\\"]),
    st.text("a/.", min_size=1, max_size=3),
)


def suits_hdf5(bundle):
    return not any(
        {"", "."} & set(name.split("/")) or any(other.startswith(f"{name}/") for other in bundle)
        for name in bundle
    )


@pytest.mark.parametrize("extension", FOREIGN)
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(bundle=st.dictionaries(names, arrays() | st.text() | st.text("a\0 "), max_size=4))
@example(bundle={})
@example(bundle={"a": np.int8(1), "a/b": "", "a.npy": "\0"})
@example(bundle={"wide": np.zeros((2**40, 0), np.float32)})
def test_any_bundle(tmp_path_factory, extension, bundle):
    path = tmp_path_factory.getbasetemp() / f"any{extension}"
    if extension == ".h5" and not suits_hdf5(bundle):
        with pytest.raises(InputError, match=r"any\.h5: cannot store .*HDF5"):
            formats.write(path, bundle)
    else:
        formats.write(path, bundle)
        assert encode(formats.read(path)) == encode(bundle)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extension", FOREIGN)
def test_every_narrow_bit_pattern_and_every_types_edges(tmp_path, extension):
    bundle = {}
    for name, dtype in DTYPES.items():
        width = 8 * dtype.itemsize
        # The top 12 bits hold the sign and the exponent; a low bit makes a subnormal or a payload.
        tops = range(256) if width == 8 else range(0, 2**width, 2 ** (width - 12))
        patterns = [*tops, *(top | 1 for top in tops), 2**width - 1]
        values = np.array(patterns, f"u{dtype.itemsize}").view(dtype)
        bundle |= {name: values, f"{name} scalar": values[-1, ...], f"{name} empty": values[:0]}
    formats.write(tmp_path / f"x{extension}", bundle)
    assert encode(formats.read(tmp_path / f"x{extension}")) == encode(bundle)


def test_other_programs_see_the_values(tmp_path):
    for extension in FOREIGN:
        formats.write(tmp_path / f"x{extension}", CASE)
    equal = partial(np.testing.assert_array_equal, strict=True)
    with np.load(tmp_path / "x.npz") as archive, h5py.File(tmp_path / "x.h5") as root:
        assert set(archive) == set(CASE)
        assert archive["meta/about"].item() == root["meta/about"].asstr()[()] == "naïve"
        for file in archive, root:
            assert (file["in/q"][...].tolist(), file["in/budget"][...]) == ([-1.5, 3], 3)
            equal(file["in/table"][...], CASE["in/table"])
    with safetensors.safe_open(tmp_path / "x.safetensors", "numpy") as file:
        assert file.metadata() == {"meta/about": "naïve"}
        equal(file.get_tensor("in/q"), CASE["in/q"])
    top = json.loads((tmp_path / "x.json").read_text("ascii"), parse_constant=pytest.fail)
    assert top["meta/about"] == "naïve"
    assert top["in/budget"] == {"dtype": "int32", "shape": [], "data": 3}
    equal(np.array(top["in/table"]["data"], top["in/table"]["dtype"]), CASE["in/table"])


@pytest.mark.parametrize(
    ("name", "bundle", "message"),
    [
        ("x.h5", {"a": 1, "a/b": 2}, "'a/b' beside 'a'"),
        ("x.safetensors", {"__metadata__": 1}, "keeps that name"),
        ("x.json", {"a": 1j}, "no type complex128"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, name, bundle, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(InputError, match=message):
        formats.write(tmp_path / name, bundle)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("value", [0.1, 1001])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_an_edited_stand_in_is_not_rounded(tmp_path, dtype, value):
    formats.write(tmp_path / "x.h5", {"q": np.zeros(1, DTYPES[dtype])})
    with h5py.File(tmp_path / "x.h5", "r+") as root:
        root["q"][0] = value
    with pytest.raises(FormatError, match=f"'q': it is marked as {dtype}, which cannot hold"):
        formats.read(tmp_path / "x.h5")
