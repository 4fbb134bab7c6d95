"""What no golden of `kv_compact` can hold: lists of layers, and refusals."""

import numpy as np
import pytest
from standard_goldens import goldens

from kdtr.errors import InputError
from kdtr.fixtures.registry import OPS
from kdtr.reference import kv_compact

GOLDENS = goldens("kv_compact")


def arguments(case):
    return {name: array.copy() for name, array in GOLDENS[case].inputs.items()}


def test_it_works_in_place_on_a_sequence_with_a_repeat():
    given = arguments("tangled")
    layers = [*given["cache"], given["cache"][0]]
    assert kv_compact(**given | {"cache": layers}).cache is layers
    assert given["cache"].tobytes() == GOLDENS["tangled"].outputs["cache"].tobytes()


def test_making_a_golden_changes_no_input():
    given = arguments("default")
    before = given["cache"].tobytes()
    golden = OPS["kv_compact"].golden("", "", given)
    assert before == golden.inputs["cache"].tobytes() != golden.outputs["cache"].tobytes()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("commit_len", 66, r"commit_len\[1\] is 66"),
        ("prefix_len", -1, r"prefix_len\[1\] is -1"),
        ("prefix_len", 2**31 - 1, "page_table maps only"),
        ("accepted_path", 65, r"accepted_path\[1, 0\] is 65"),
        ("accepted_path", -1, r"accepted_path\[1, 0\] is -1"),
        ("page_table", -1, r"page_table\[1, 1\] is -1"),
    ],
)
def test_a_refusal_changes_nothing(name, value, words):
    given = arguments("default")
    given[name][1] = value
    with pytest.raises(InputError, match=words):
        kv_compact(**given)
    assert given["cache"].tobytes() == GOLDENS["default"].inputs["cache"].tobytes()


@pytest.mark.parametrize(
    ("cache", "words"),
    [
        (np.zeros((4, 4)), r"should be \[layers, pages, page_size"),
        (np.broadcast_to(0, (1, 4, 4)), "writable"),
        ([np.zeros((4, 4)), np.zeros((4, 2))], r"cache\[1\] has shape"),
    ],
)
def test_illegal_caches(cache, words):
    with pytest.raises(InputError, match=words):
        kv_compact(**arguments("by-hand") | {"cache": cache})
