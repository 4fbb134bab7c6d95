import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_suite import build_golden, step_golden

from kdtr.show.differences import compare
from kdtr.show.terminal import Look, draw_comparison, draw_tree
from kdtr.show.text import describe_golden, number
from kdtr.show.tree import Forest, tree_of


def test_a_tiny_golden_is_spelled_out_exactly():
    text = describe_golden(build_golden(min_score=np.float32(-1 / 3)))
    assert "  min_score: float32 = -0.33333334\n" in text
    assert "expected:\n  num_nodes: int32 [2] = [2, 2]\n" in text
    assert "..." not in text


def test_a_large_golden_is_elided():
    text = describe_golden(build_golden(budget=1024))
    assert "visibility: uint32 [2, 1025, 33]" in text
    assert len(text.splitlines()) < 50


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_numbers_read_back(dtype):
    values = np.array([-0.0, 1 / 3, 1e-7, -np.inf], dtype)
    assert np.array([float(number(each)) for each in values], dtype).tobytes() == values.tobytes()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-2, 8), min_size=7, max_size=7), st.booleans())
def test_every_node_is_drawn_once_whatever_leads_to_it(values, by_links):
    golden = build_golden(budget=6)
    links = np.array([values] * 2, np.int32)
    outputs = {"next_token": links, "next_sibling": links[:, ::-1]}
    tree = tree_of(golden, outputs if by_links else {"parents": links}, 0)
    _, *rows = draw_tree(tree, Look())
    assert sorted(row.lstrip(" |+`-")[0] for row in rows) == list("0123456")


def test_a_long_chain_fits_a_screen_or_two():
    chain = Forest({}, list(range(-1, 1024)), {}, list(range(1025)))
    lines = list(draw_tree(chain, Look()))
    assert len(lines) < 50
    assert max(map(len, lines)) < 80
    assert lines[-1].endswith("(depth 1024) 1024")


def test_a_terminal_gets_colour_boxes_and_its_width():
    golden = step_golden()
    comparison = compare(golden, golden.outputs, 0)
    assert all(line.isascii() for line in draw_comparison(comparison, Look()))
    lines = list(draw_comparison(comparison, Look(colour=True, boxes=True, width=50)))
    assert lines[3].startswith("\x1b[32m * ├─1")
    assert {"expected", "actual"} <= set(lines)
