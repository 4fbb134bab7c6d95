"""JSON as people and their programs write it."""

import ml_dtypes
import numpy as np
import pytest

from kdtr import FormatError
from kdtr.container import encode
from kdtr.formats import read, read_only


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.JSON"


def typed(dtype, shape, data):
    return f'{{"dtype": "{dtype}", "shape": {shape}, "data": {data}}}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_line_ends_and_nested_objects(path, encoding):
    path.write_bytes('{\r\n"in": {"budget": 3, "data": {"é": "é"}}\r\n}\r\n'.encode(encoding))
    assert read(path) == {"in/budget": 3, "in/data/é": "é"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[1, 2], [3, 4]]", np.array([[1, 2], [3, 4]])),
        ("[true, false]", np.array([True, False])),
        ("18446744073709551615", np.uint64(2**64 - 1)),
        ('[1, -Infinity, "-inf", NaN, 1e-1]', np.array([1, -np.inf, -np.inf, np.nan, 0.1])),
        ("[-0, 0]", np.array([-0.0, 0.0])),
        ("[[], []]", np.zeros((2, 0))),
        (typed("int8", [2, 1], [1.0, -2]), np.array([[1], [-2]], np.int8)),
        (typed("bool", [2], [0, 1]), np.array([False, True])),
        (typed("torch.bfloat16", [], [0.1]), np.array(0.1, ml_dtypes.bfloat16)),
    ],
)
def test_values(path, text, expected):
    path.write_text(f'{{"a": {text}}}')
    assert encode(read(path)) == encode({"a": expected})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('1, "a": 1', "used twice"),
        ("[[1, 2], [3]]", "its rows have 1 to 2 items: pad the rows"),
        ("[[[1, 2], [3]]]", r"element \[0, 0\] is a list of 2, but others"),
        ("[[1, 2], [null]]", r"row 1: element \[0\] is null"),
        ("[1, [2]]", r"element \[1\] is a list of 1, but others"),
        ("[[0.5, null]]", r"element \[0, 1\] is null"),
        ("[1, null]", r"element \[1\] is null"),
        ("[1, true]", "true, among numbers"),
        ('[1, "2"]', "the text '2'"),
        ('[{"b": 1}]', "an object"),
        (str(2**64), "18446744073709551616, which uint64 cannot hold"),
        (f"[-1, {2**63}]", "which int64 cannot hold"),
        (f"[0.5, {2**53 + 1}]", "which float64 cannot hold"),
        pytest.param("9" * 5000, r"9\.\.\., which float64 cannot hold", id="5000 digits"),
        ("-1e999", r"-1E\+999, which float64 cannot hold"),
        (typed("int8", [1], [128]), "128, which int8 cannot hold"),
        (typed("int32", [1], [1.5]), "1.5, which int32 cannot hold"),
        (typed("bool", [1], [2]), "2, which bool cannot hold"),
        (typed("float16", [1], [1e6]), "which float16 cannot hold"),
        (typed("float8_e4m3fn", [1], '["inf"]'), "which float8_e4m3fn cannot hold"),
        (typed("float32", [1], '["NaN(0x1)"]'), "which float32 cannot hold"),
        (typed("float", [1], [1]), "unknown dtype 'float'"),
        (typed("int8", [-1], [1]), "whole numbers"),
        (typed("int8", [10**15], [1]), r"its data has shape \[1\]"),
        (typed("int8", [1, 2], [[1], [2]]), r"its data has shape \[2, 1\]"),
        ('{"dtype": "int8", "data": 1}', "dtype, shape and data"),
        ('{"dtype": "int8", "shape": [], "data": 1, "data": 2}', "once each"),
    ],
)
def test_a_bad_entry_is_named_and_harms_only_those_who_need_it(path, text, cause):
    path.write_text(f'{{"in/b": 7, "a": {text}}}')
    with pytest.raises(FormatError, match=rf"x\.JSON: entry 'a': .*{cause}"):
        read(path)
    assert read_only(path, ["b"], "in/") == {"in/b": 7, "a": None}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "at 'the end'"),
        (b"[1]", "object of named entries"),
        (b'{"a": 1,\n}', r"line \d column"),
        (b'{"a": -inf}', "at '-inf}'.*Infinity"),
        (b'{"a": "\xe9"}', "'utf-8' codec can't decode byte 0xe9"),
        (b'{"a/b": 1, "a": {"b": 2}}', "'a/b': the name is used twice"),
        pytest.param(b"[" * 100_000, "unreadable as JSON", id="deep"),
    ],
)
def test_a_bad_file(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(FormatError, match=cause):
        read(path)
