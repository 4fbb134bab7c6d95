import numpy as np
import pytest

from kdtr import reference
from kdtr.errors import InputError
from kdtr.reference.sample import seeded_uniform


def step(batch=40, vocabulary=4):
    rng = np.random.default_rng(0)
    table = np.log(rng.dirichlet([1, 1, 1], (batch, 3))).astype(np.float32)
    ids = rng.random((batch, 3, vocabulary)).argsort()[..., :3]
    tree = reference.tree_build(-np.sort(-table), ids, np.zeros(batch, int), 11)
    return {name: getattr(tree, name) for name in ("tokens", "next_token", "next_sibling")} | {
        "num_nodes": np.where(np.arange(batch) % 7 == 3, 0, tree.num_nodes),
        "logits": rng.normal(size=(batch, 12, vocabulary)).astype(np.float32),
        "temperature": rng.choice([0, 0.7, 1.5], batch),
        "seed": rng.integers(-(2**31), 2**31, batch),
    }


@pytest.mark.parametrize(
    "cuts", [{}, {"stop_tokens": [2]}, {"stop_tokens": [0], "max_commit": np.arange(40) % 4}]
)
def test_it_is_target_pick_and_then_tree_accept(cuts):
    tree = step()
    got = reference.tree_sample(**tree, **cuts)
    uniform = seeded_uniform(tree.pop("seed")[:, None], np.arange(12))
    picks = reference.target_pick(
        tree.pop("logits"), temperature=tree.pop("temperature"), uniform=uniform
    )
    want = reference.tree_accept(**tree, target_predict=picks.target_predict, **cuts)
    assert want.accept_len.max() > 2
    np.testing.assert_equal(vars(got), vars(want))


def test_the_generator_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # from the state 0
    drawn = seeded_uniform(np.zeros(3, np.int32), np.arange(3))
    assert drawn.tolist() == [(each >> 40) / 2**24 for each in published]


def test_all_64_bits_of_a_seed_count():
    flipped = np.uint64(5) ^ np.uint64(1) << np.arange(64, dtype=np.uint64)
    seeds = np.r_[flipped.view(np.int64), np.arange(200) << 32 | 6]
    assert len(np.unique(seeded_uniform(seeds[:, None], np.arange(4)), axis=0)) == len(seeds)
    tree = {name: array[[0] * 200] for name, array in step().items()}
    tree |= {"seed": seeds[64:], "temperature": np.full(200, 9.0)}
    assert set(reference.tree_sample(**tree).proposed[:, 0]) == {0, 1, 2, 3}


def test_a_32_bit_seed_draws_alike_in_any_type():
    seed = np.int32([0, 7, -5, -(2**31)])
    forms = seed, seed.astype(np.int64), seed.view(np.uint32).astype(np.int64)
    assert len({seeded_uniform(each, np.arange(4)).tobytes() for each in forms}) == 1


def test_a_limit_may_lie_past_int32():
    huge = dict.fromkeys(("max_commit", "top_k"), np.full(40, 2**63 - 1))
    found, wanted = reference.tree_sample(**step(), **huge), reference.tree_sample(**step())
    np.testing.assert_equal(vars(found), vars(wanted))


def test_an_empty_batch():
    empty = {name: array[:0] for name, array in step().items()}
    assert reference.tree_sample(**empty).proposed.shape == (0, 12)


@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("draft_probs", (0, 0, 1), np.nan, r"draft_probs\[0, 0, 1\] is nan: it must be a prob"),
        ("draft_probs", (0, 0, 1), 0.5, r"draft_probs\[0, 0\] sums to 1.25, not 1"),
        ("draft_probs", (0, 0), [1, 0, 0, 0], r"tokens\[0, 1\] is 3: drawing from draft_probs"),
        ("tokens", (0, 2), 3, r"tokens\[0, 2\] is 3: drawing .* without replacement"),
        ("tokens", (0, 2), 4, r"tokens\[0, 2\] is 4: drawing"),
        ("next_sibling", (0, 2), 1, "a cycle"),
        ("logits", (0, 2, 0), np.nan, r"logits\[0, 2, 0\] is nan"),
        ("temperature", 0, -1, "must be finite and not negative"),
    ],
)
def test_refusals(name, at, value, message):
    given = {
        "tokens": np.array([[9, 3, 0]]),
        "next_token": np.array([[1, -1, -1]]),
        "next_sibling": np.array([[-1, 2, -1]]),
        "num_nodes": [3],
        "logits": np.zeros((1, 3, 4), np.float32),
        "temperature": np.ones(1),
        "seed": [0],
        "draft_probs": np.array([[[0.25] * 4, [np.nan] * 4, [0] * 4]]),
    }
    assert reference.tree_sample(**given).commit_len[0] > 0
    given[name][at] = value
    with pytest.raises(InputError, match=message):
        reference.tree_sample(**given)
