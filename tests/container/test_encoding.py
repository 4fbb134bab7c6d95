"""Saving gives the specified bytes, and loading gives the content back."""

import math
import os
import tracemalloc
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from bundle_spec import TYPES, build
from hypothesis import given, settings
from hypothesis import strategies as st

import kdtr
import kdtr.reference
from kdtr.container import HEADER_SIZE, decode, encode, framed_size


@st.composite
def entries(draw):
    """A value beside its type code, shape and bytes. Any bit pattern, so NaN payloads too."""
    code = draw(st.integers(1, 16))
    if code == 16:
        text = draw(st.text(max_size=40))
        return text, (code, [len(text.encode())], text.encode())
    dtype, width = TYPES[code]
    shape = draw(st.lists(st.integers(0, 2), max_size=6))
    size = math.prod(shape) * width
    data = draw(st.binary(min_size=size, max_size=size))
    if dtype == "bool":
        data = bytes(byte & 1 for byte in data)
    return np.frombuffer(data, dtype).reshape(shape), (code, shape, data)


names = st.text(st.characters(min_codepoint=0x20, max_codepoint=0x7E), min_size=1, max_size=55)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(names, entries(), max_size=4))
def test_both_directions_match_the_specification(content):
    specified = build([(name.encode(), *content[name][1]) for name in sorted(content)])
    assert encode({name: value for name, (value, _) in content.items()}) == specified
    assert framed_size(specified[:HEADER_SIZE]) == len(specified)

    decoded = decode(specified)
    assert list(decoded) == sorted(content)
    for name, (value, (_, _, data)) in content.items():
        got = decoded[name]
        if isinstance(value, str):
            assert got == value
        else:
            assert (got.dtype, got.shape, got.tobytes()) == (value.dtype, value.shape, data)


GRID = np.arange(6, dtype="<i4").reshape(2, 3)


@pytest.mark.parametrize(
    ("value", "code", "shape", "data"),
    [
        (GRID.astype(">i4"), 7, [2, 3], GRID.tobytes()),
        (np.asfortranarray(GRID), 7, [2, 3], GRID.tobytes()),
        (np.arange(5, dtype="u1")[::-2], 2, [3], b"\4\2\0"),
        (np.broadcast_to(np.int16(7), 2), 5, [2], b"\7\0\7\0"),
        (np.array(1, ">f2"), 10, [], b"\0\x3c"),
        (np.frombuffer(b"\x7f\x80\0\1", ">f4"), 12, [1], b"\1\0\x80\x7f"),
        (np.float32(1), 12, [], b"\0\0\x80\x3f"),
        (ml_dtypes.bfloat16(1), 11, [], b"\x80\x3f"),
        (np.longlong(-1), 9, [], b"\xff" * 8),
        (np.True_, 1, [], b"\1"),
        (np.str_("é"), 16, [2], b"\xc3\xa9"),
        (np.array([0, 2, 255], "u1").view(bool), 1, [3], b"\0\1\1"),
        (np.zeros((2**40, 0), "f8"), 13, [2**40, 0], b""),
        (3, 9, [], b"\3" + bytes(7)),
    ],
)
def test_any_layout_in_memory_has_the_one_encoding(tmp_path, value, code, shape, data):
    path = tmp_path / "x.kdtr"
    kdtr.save(path, {"x": value})
    assert path.read_bytes() == build([(b"x", code, shape, data)])
    assert encode(kdtr.load(path)) == path.read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *[({name: 0}, "printable ASCII") for name in ["", "n" * 56, "é", "a\n", "a\0", "\x7f", 7]],
        ({"x": np.zeros((1,) * 7)}, "'x': rank 7"),
        ({"x": np.zeros(1, complex)}, "'x'.*complex128"),
        ({"x": np.zeros(1, "V2")}, "'x'.*V2"),
        ({"x": np.zeros(1, ml_dtypes.float8_e4m3)}, "'x'.*float8_e4m3"),
        ({"x": np.array(["a"], "T")}, "'x'.*StringDType"),
        ({"x": None}, "'x'.*object"),
        ({"x": [[1], [1, 2]]}, "'x'.*inhomogeneous"),
        ({"x": "\ud800"}, "'x'.*surrogate"),
        (dict.fromkeys(map(str, range(4097)), ""), "4097 entries"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_writing(tmp_path, content, cause):
    with pytest.raises(kdtr.InputError, match=cause):
        kdtr.save(tmp_path / "x.kdtr", content)
    assert list(tmp_path.iterdir()) == []


def test_saving_and_loading_copy_no_array(tmp_path):
    content = {"big": np.ones(1 << 20, np.float32)}
    tracemalloc.start()
    try:
        kdtr.save(tmp_path / "x.kdtr", content)
        big = kdtr.load(tmp_path / "x.kdtr")["big"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < big.nbytes // 10
    assert big.ctypes.data % 64 == 0


def test_loaded_arrays_are_read_only_and_outlive_their_file(tmp_path):
    path = tmp_path / "x.kdtr"
    kdtr.save(path, {"x": GRID})
    loaded = kdtr.load(path)
    kdtr.save(path, {"x": loaded["x"] + 1})
    path.unlink()
    assert loaded["x"].tolist() == GRID.tolist()
    for array in loaded["x"], decode(bytearray(encode(loaded)))["x"]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@pytest.mark.parametrize("defect", ["", "truncated", "bytes after the end"])
def test_a_pipe_loads_whatever_size_it_claims(defect):
    content = bytearray(encode({"x": "piped"}) + b"x" * defect.startswith("bytes"))
    content[21] = defect == "truncated"  # 1 TiB more
    read_end, write_end = os.pipe()
    with open(read_end, "rb"):
        with open(write_end, "wb") as pipe:
            pipe.write(content)
        with pytest.raises(kdtr.FormatError, match=defect) if defect else nullcontext():
            assert kdtr.load(f"/dev/fd/{read_end}") == {"x": "piped"}


def test_an_ops_result_is_refused_with_advice(tmp_path):
    with pytest.raises(kdtr.InputError, match=r"not Tree.*vars"):
        kdtr.save(tmp_path / "tree.kdtr", kdtr.reference.tree_build([[[-1.0]]], [[[1]]], [0], 1))
