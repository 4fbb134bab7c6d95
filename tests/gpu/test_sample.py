"""`tree_sample` gives the bits of `target_pick` and `tree_accept`, whichever rows it reads."""

import ml_dtypes
import numpy as np
import pytest
from device import fetch, run

from kdtr import InputError, gpu, reference
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import upload
from kdtr.fixtures.tree.inputs.steps import build
from kdtr.gpu.sample import sample
from kdtr.reference.sample import seeded_uniform
from kdtr.spec.masks import pack_mask

pytestmark = pytest.mark.gpu

TREE = "tokens", "next_token", "next_sibling", "num_nodes"


@pytest.fixture(params=["every-row", "along-paths"])
def route(request, monkeypatch):
    monkeypatch.setattr(sample, "MIN_ROWS_PER_SM", 0)
    monkeypatch.setattr(sample, "MIN_ROW_SPANS", 0 if request.param == "along-paths" else 2**20)


def step(batch, budget, vocabulary, dtype=ml_dtypes.bfloat16):
    """Real trees, and a target that mostly picks one of a node's children."""
    rng, trees = np.random.default_rng(0), build(real_batch(0, batch, budget))
    inputs = {name: getattr(trees, name) for name in TREE}
    inputs["tokens"] = inputs["tokens"] % vocabulary
    logits = rng.standard_normal((batch, budget + 1, vocabulary), np.float32)
    b, child = np.nonzero(trees.parents >= 0)
    logits[b, trees.parents[b, child], inputs["tokens"][b, child]] += np.log(vocabulary) + 3
    temperature = np.resize(np.float32([1, 0.7, 0, 1.2]), batch)
    seed = rng.integers(-(2**31), 2**31, batch, np.int32)
    return inputs | {"logits": logits.astype(dtype), "temperature": temperature, "seed": seed}


def with_every_option(inputs):
    batch, rng = len(inputs["seed"]), np.random.default_rng(1)
    return inputs | {
        "allowed": pack_mask(rng.integers(0, 9, inputs["logits"].shape, np.uint8) > 0),
        "top_k": np.resize(np.int32([0, 3, 20]), batch),
        "top_p": np.resize(np.float32([0.99, 0.9, 1, 1, 0.7]), batch),
        "min_p": np.resize(np.float32([0, 0.01]), batch),
        "stop_tokens": inputs["tokens"][:2, 2].copy(),
        "max_commit": np.resize(np.int32([99, 99, 2, 99, 0]), batch),
    }


def by_pick_and_accept(inputs):
    walk = {n: inputs[n] for n in (*TREE, "stop_tokens", "max_commit") if n in inputs}
    pick = {n: a for n, a in inputs.items() if n not in walk or n == "num_nodes"}
    pick["uniform"] = seeded_uniform(pick.pop("seed")[:, None], np.arange(walk["tokens"].shape[1]))
    return run("tree_accept", walk | run("target_pick", pick))


@pytest.mark.parametrize("options", [dict, with_every_option])
def test_it_is_the_reference(route, options):
    inputs = options(step(7, 12, 1100))
    inputs["num_nodes"][5] = 0
    inputs["logits"][5] = np.nan
    expected = vars(reference.tree_sample(**inputs))
    assert expected["accept_len"].max() > 2
    np.testing.assert_equal(run("tree_sample", inputs), expected)


def test_integers_may_be_int64(route):
    inputs = with_every_option(step(3, 8, 40))
    wide = {name: a.astype(np.int64) for name, a in inputs.items() if a.dtype == np.int32}
    np.testing.assert_equal(run("tree_sample", inputs | wide), run("tree_sample", inputs))


def test_all_64_bits_of_a_seed_count(route):
    inputs = step(8, 8, 40)
    inputs["seed"] = np.array([2**32, 2**33, 2**31, -(2**31), -(2**32), -1, 2**63 - 1, -(2**63)])
    inputs["logits"][:], inputs["temperature"][:] = 0, 1
    np.testing.assert_equal(run("tree_sample", inputs), vars(reference.tree_sample(**inputs)))


def test_children_may_come_before_their_parents(route):
    inputs = step(3, 40, 50)
    new = np.r_[0, 40:0:-1].astype(np.int32)  # each node's new number, and each number's old node
    inputs |= {name: inputs[name].take(new, 1) for name in ("tokens", "logits")}
    inputs |= {name: np.append(new, new[0] - 1)[inputs[name].take(new, 1)] for name in TREE[1:3]}
    np.testing.assert_equal(run("tree_sample", inputs), by_pick_and_accept(inputs))


def test_wild_links_and_rows_get_an_answer_in_range(route):
    inputs, rng = step(6, 9, 5), np.random.default_rng(0)
    inputs |= {name: rng.integers(-2, 13, (6, 10), np.int32) for name in TREE[1:3]}
    inputs["num_nodes"][:2] = 99, -1
    inputs["logits"][3] = np.nan
    got = run("tree_sample", inputs)
    np.testing.assert_equal(got, by_pick_and_accept(inputs))
    committed = got["proposed"][np.arange(10) < got["commit_len"][:, None]]
    assert ((committed >= 0) & (committed < 5)).all()


def test_a_workspace_of_the_stated_size_serves_whatever_it_holds(cupy, route):
    inputs = step(3, 8, 40)
    workspace = cupy.asarray(np.full(gpu.logits_workspace_size(27, 40), 0, np.uint8))
    got = fetch(gpu.tree_sample(**upload(inputs), workspace=workspace))
    np.testing.assert_equal(got, by_pick_and_accept(inputs))
    with pytest.raises(InputError, match="workspace has 16 bytes"):
        gpu.tree_sample(**upload(inputs), workspace=workspace[:16])


@pytest.mark.hardware
@pytest.mark.parametrize("options", [dict, with_every_option])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((24, 64, 20_001), np.float16),
        ((3, 1024, 17_000), "bfloat16"),
        ((300, 5, 16_384), "float32"),
    ],
)
def test_racing_ctas_always_give_one_answer(shape, dtype, options):
    inputs = options(step(*shape, dtype))
    expected, arguments = by_pick_and_accept(inputs), upload(inputs)
    for _ in range(20):
        np.testing.assert_equal(fetch(gpu.tree_sample(**arguments)), expected)


@pytest.mark.hardware
def test_a_graph_draws_anew_when_the_seeds_change(cupy, route):
    inputs = step(8, 16, 3000)
    arguments = upload(inputs)
    result, paths = gpu.tree_sample(**arguments), set()
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        gpu.tree_sample(**arguments, out=result)
        graph = stream.end_capture()
        for _ in range(4):
            inputs["seed"] += 1
            arguments["seed"] += 1
            graph.launch()
            np.testing.assert_equal(fetch(result), by_pick_and_accept(inputs))
            paths.add(result.proposed.get().tobytes())
    assert len(paths) == 4
