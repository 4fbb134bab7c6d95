"""What the reference refuses, the kernels must survive."""

import numpy as np
import pytest
from device import assert_exact, golden, run

from kdtr.fixtures.rng import Rng

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("one_in", [1, 2, 20])
@pytest.mark.parametrize("case", ["default", "wide"])
def test_nan_and_infinity_count_as_minus_infinity(case, one_in, bad):
    base = golden(f"tree_build/{case}")
    table = base.inputs["top_log_probs"]
    spoiled = Rng(1).integers(0, one_in, table.shape) == 0

    def filled(value):
        return base.inputs | {"top_log_probs": np.where(spoiled, np.float32(value), table)}

    assert_exact(base.op.golden("", "", filled(-np.inf)), run("tree_build", filled(bad)))


@pytest.mark.parametrize(("bad", "stand_in"), [(np.nan, -np.inf), (-np.nan, -np.inf), (0.5, 0)])
@pytest.mark.parametrize("case", ["default", "max-width"])
def test_a_lattices_illegal_entries_have_stand_ins(case, bad, stand_in):
    base = golden(f"tree_build_lattice/{case}")
    edges = base.inputs["edge_log_probs"]
    spoiled = Rng(1).integers(0, 9, edges.shape) == 0

    def filled(value):
        return base.inputs | {"edge_log_probs": np.where(spoiled, np.float32(value), edges)}

    assert_exact(base.op.golden("", "", filled(stand_in)), run(base.op.name, filled(bad)))


@pytest.mark.parametrize("op", ["tree_build", "tree_build_lattice", "draft_tree", "greedy_step"])
def test_max_nodes_is_clamped(op):
    limits = np.int32([0, -1, -(2**31), 66, 2**31 - 1, 65, 1, 2])
    outputs = run(op, golden(f"{op}/max-nodes").inputs | {"max_nodes": limits})
    assert outputs["num_nodes"].tolist() == [1, 1, 1, 65, 65, 65, 1, 2]


def accept(next_token, next_sibling, num_nodes, predicted=7, **more):
    shape = (1, len(next_token))
    inputs = {
        "tokens": np.full(shape, 7),
        "next_token": [next_token],
        "next_sibling": [next_sibling],
        "num_nodes": [num_nodes],
        "target_predict": np.full(shape, predicted),
        **more,
    }
    outputs = run("tree_accept", {k: np.array(v, np.int32) for k, v in inputs.items()})
    return {name: value[0].tolist() for name, value in outputs.items()}


def test_a_cycle_of_children_ends_at_the_node_count():
    assert accept([1, 0, -1], [-1, -1, -1], 2)["accepted_path"] == [0, 1, -1]


def test_a_cycle_of_siblings_ends():
    assert accept([1, -1, -1], [-1, 2, 1], 3, predicted=8)["proposed"] == [8, -1, -1]


@pytest.mark.parametrize("link", [2, 3, 2**31 - 1, -2, -(2**31)])
def test_a_link_out_of_range_is_no_link(link):
    assert accept([1, link, -1], [-1, link, -1], 2)["accepted_path"] == [0, 1, -1]


@pytest.mark.parametrize(("num_nodes", "length"), [(-1, 0), (4, 3), (2**31 - 1, 3)])
def test_the_node_count_is_clamped(num_nodes, length):
    assert accept([1, 2, 3], [-1, -1, -1], num_nodes)["accept_len"] == length


def test_a_negative_limit_commits_nothing():
    outputs = accept([1, -1], [-1, -1], 2, max_commit=[-5])
    assert (outputs["accept_len"], outputs["commit_len"]) == (0, 0)


def test_the_highest_of_equal_siblings_wins_in_any_list_order():
    assert accept([2, -1, -1, -1], [-1, -1, 3, 1], 4)["accepted_path"] == [0, 3, -1, -1]


@pytest.mark.parametrize("slots", [1, 2, 33, 1025])
def test_random_links_stay_in_bounds(slots):
    rng, shape = Rng(slots), (8, slots)
    inputs = {
        "tokens": rng.integers(0, 2, shape),
        "next_token": rng.integers(-2, slots + 2, shape),
        "next_sibling": rng.integers(-2, slots + 2, shape),
        "num_nodes": np.full(8, slots),
        "target_predict": rng.integers(0, 2, shape),
    }
    outputs = run("tree_accept", {name: value.astype(np.int32) for name, value in inputs.items()})
    path = outputs["accepted_path"]
    assert ((path >= -1) & (path < slots)).all()
    assert ((path >= 0).sum(axis=1) == outputs["accept_len"]).all()
