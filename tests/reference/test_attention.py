"""The attention references against two derivations of their own, then edges and refusals."""

import math

import ml_dtypes
import numpy as np
import pytest

from kdtr import InputError
from kdtr.reference import tree_build, verify_attn_gqa, verify_attn_mla
from kdtr.reference.attention import verify as attention
from kdtr.spec.op import FP8_TYPES

PREFIXES = [0, 3, 11]
SLOTS = 40


def trees(rng):
    """Masks straight from tree_build; a floor on the score leaves the trees underfull."""
    scores = -np.sort(rng.exponential(size=(3, 6, 3)))
    ids = np.arange(scores.size).reshape(scores.shape)
    tree = tree_build(scores, ids, [0, 0, 0], SLOTS - 1, min_score=-2.2)
    assert tree.num_nodes.min() < SLOTS
    assert tree.num_nodes.max() > 32
    return tree


def paged(rng, tree, *sequences, page_size=4):
    """Caches that hold each request's rows in shuffled pages, then the other shared arguments."""
    entries = sequences[0].shape[1] // page_size
    table = rng.permutation(3 * entries).reshape(3, entries)
    caches = [np.full((table.size, page_size, *each.shape[2:]), np.nan) for each in sequences]
    for cache, rows in zip(caches, sequences, strict=True):
        for b, prefix in enumerate(PREFIXES):
            for at in range(prefix + tree.num_nodes[b]):
                cache[table[b, at // page_size], at % page_size] = rows[b, at]
    return *caches, table, PREFIXES, tree.visibility, tree.num_nodes


def sequences(tree):
    """Each node, and the cache positions of the plain sequence that ends in it."""
    for b, prefix in enumerate(PREFIXES):
        for node in range(tree.num_nodes[b]):
            path = [node]
            while path[0]:
                path.insert(0, tree.parents[b, path[0]])
            yield b, node, [*range(prefix), *(prefix + each for each in path)]


def last_token(q, keys, values, scale):
    weights = [math.exp(scale * math.fsum(q * key)) for key in keys]
    total = math.fsum(weights)
    return sum(w * value for w, value in zip(weights, values, strict=True)) / total, math.log(total)


def assert_row(result, at, expected):
    np.testing.assert_allclose(result.output[at], expected[0], rtol=0, atol=1e-12)
    assert result.lse[at] == pytest.approx(expected[1], rel=1e-6)


@pytest.mark.parametrize("window", [None, 1, 2, 4, 13])
@pytest.mark.parametrize("most_scores", [1, 2**23])
def test_a_node_is_the_last_token_of_a_plain_sequence(window, most_scores, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", most_scores)
    rng = np.random.default_rng(1)
    tree, q = trees(rng), rng.normal(size=(3, SLOTS, 6, 5))
    k, v = rng.normal(size=(2, 3, 52, 2, 5))
    result = verify_attn_gqa(q, *paged(rng, tree, k, v), 0.7, window=window)
    for b, node, positions in sequences(tree):
        positions = positions[-(window or 99) :]
        for h in range(6):
            expected = last_token(
                q[b, node, h], k[b, positions, h // 3], v[b, positions, h // 3], 0.7
            )
            assert_row(result, (b, node, h), expected)
    padding = np.arange(SLOTS) >= tree.num_nodes[:, None]
    assert (result.output[padding] == 0).all()
    assert (result.lse[padding] == -np.inf).all()


def test_absorbed_mla_equals_the_form_with_up_projections():
    rng, heads, latent, nope, rope = np.random.default_rng(1), 3, 6, 4, 2
    tree, rows = trees(rng), rng.normal(size=(3, 52, latent + rope))
    q = rng.normal(size=(3, SLOTS, heads, nope + rope))
    up_key, up_value = rng.normal(size=(heads, nope, latent)), rng.normal(size=(heads, 5, latent))
    absorbed = np.einsum("bnhd,hdc->bnhc", q[..., :nope], up_key)
    absorbed = np.concatenate([absorbed, q[..., nope:]], axis=-1)
    result = verify_attn_mla(absorbed, *paged(rng, tree, rows), 0.3, latent)
    result = type(result)(np.einsum("bnhc,hdc->bnhd", result.output, up_value), result.lse)
    for b, node, positions in sequences(tree):
        compressed, rotary = np.split(rows[b, positions], [latent], axis=1)
        for h in range(heads):
            keys = np.hstack([compressed @ up_key[h].T, rotary])
            expected = last_token(q[b, node, h], keys, compressed @ up_value[h].T, 0.3)
            assert_row(result, (b, node, h), expected)


def small(dtype=np.float32, **changes):
    """Two cached tokens and three nodes of four slots, with equal scores and one-hot values."""
    values = np.eye(6, dtype=dtype).reshape(3, 2, 1, 6)
    return {
        "q": np.zeros((1, 4, 2, 6), dtype),
        "k_cache": values.copy(),
        "v_cache": values,
        "page_table": [[0, 1, 2, -7]],
        "prefix_len": [2],
        "visibility": np.array([[[1], [3], [5], [8]]], np.uint32),
        "num_nodes": [3],
        "scale": 1.0,
    } | changes


def seen(**changes):
    output = verify_attn_gqa(**small(**changes)).output
    return [np.flatnonzero(row).tolist() for row in output[0, :, 0]]


def mask(*rows):
    return np.array(rows, np.int32).reshape(1, 4, 1)


def spoiled(name, at, value=np.nan):
    array = small()[name]
    array[at] = value
    return {name: array}


def test_any_mask_is_honoured_and_bits_past_the_tree_are_not():
    assert seen(visibility=mask(-8 | 4, 0, -1, -1)) == [[0, 1, 4], [0, 1], [0, 1, 2, 3, 4], []]
    # The depths are 0, 0 and 2.
    assert seen(visibility=mask(-8 | 4, 0, -1, -1), window=2) == [[1, 4], [1], [4], []]


def test_what_is_not_read_may_be_junk():
    junk = spoiled("q", (0, 3)) | spoiled("k_cache", 0) | spoiled("v_cache", (2, 1))
    assert seen(**junk, page_table=[[99, 1, 2]], window=1) == [[2], [3], [4], []]
    assert seen(**junk, page_table=[[99]], prefix_len=[-5], num_nodes=[0]) == [[]] * 4


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_the_output_has_the_type_of_q(dtype):
    result = verify_attn_gqa(**small(dtype))
    assert (result.output.dtype, result.lse.dtype) == (dtype, np.float32)
    assert result.output[0, 1, 0].tolist() == [0.25] * 4 + [0, 0]


def fp8_caches(k_type=FP8_TYPES[0], v_type=FP8_TYPES[0], q_type=np.float16):
    caches = {"k_cache": small(k_type)["k_cache"], "v_cache": small(v_type)["v_cache"]}
    return caches | {"q": small(q_type)["q"]}


def test_an_empty_batch():
    empty = {name: np.asarray(value)[:0] for name, value in small().items() if name != "scale"}
    assert verify_attn_gqa(**empty, scale=1).output.shape == (0, 4, 2, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": [[0, 3, 2]]}, r"page_table\[0, 1\] is 3: .* 3 pages"),
        ({"page_table": [[0, 1, -1]]}, r"page_table\[0, 2\] is -1"),
        ({"page_table": [[0, 1]]}, "is 5, but page_table maps only 4 positions"),
        ({"prefix_len": [2**31 - 1]}, "is 2147483650, but page_table maps only 8"),
        ({"prefix_len": [-1]}, r"prefix_len\[0\] is -1"),
        ({"num_nodes": [5]}, r"num_nodes\[0\] is 5"),
        (spoiled("q", (0, 2, 1, 3)), r"q\[0, 2, 1, 3\] is nan"),
        (spoiled("k_cache", (2, 0, 0, 5), np.inf), r"k_cache\[2, 0, 0, 5\] is inf"),
        (spoiled("v_cache", (0, 1, 0, 2)), r"v_cache\[0, 1, 0, 2\] is nan"),
        (spoiled("q", 0, 1e30) | {"scale": 1e300}, "scores are too large"),
        (dict.fromkeys(["k_cache", "v_cache"], np.zeros((3, 2, 3, 6), "f4")), "not a multiple"),
        (dict.fromkeys(["k_cache", "v_cache"], np.zeros((3, 2, 0, 6), "f4")), "H_kv must be"),
        ({"v_cache": np.zeros((3, 2, 1, 5), "f4")}, r"v_cache has shape \[3, 2, 1, 5\]"),
        (
            {"v_cache": np.zeros((3, 2, 1, 6), "f2")},
            "v_cache has type float16, but should be float32, as q is",
        ),
        ({"q": np.zeros((1, 4, 2, 6), int)}, "q has type int64, but should be a real type"),
        ({"visibility": np.ones((1, 4, 4), bool)}, r"should be \[B=1, N=4, W=1\]"),
        ({"visibility": np.ones((1, 4, 1), bool)}, "should be uint32 or int32"),
        ({"scale": np.inf}, "scale must be finite"),
        ({"scale": np.nan}, "scale must not be NaN"),
        ({"window": 0}, "window must be from 1"),
        ({"v_dim": 5}, r"v_cache has shape \[3, 2, 1, 6\], .* v_dim=5\]"),
        ({"softcap": 0}, "softcap must be positive and finite in float32, or left out, not 0"),
        ({"k_scale": -1}, "k_scale must be positive"),
        ({"v_scale": 1e39}, "v_scale must be positive and finite"),
        ({"sinks": [0.0]}, r"sinks has shape \[1\], but should be \[H=2\]"),
        ({"sinks": [0, np.nan]}, r"sinks\[1\] is nan"),
        ({"sinks": [np.inf, 0]}, r"sinks\[0\] is inf"),
        (fp8_caches(), "float8_e4m3fn, so give k_scale and v_scale"),
        (fp8_caches(q_type="f4") | {"k_scale": 1}, "q should be bfloat16 or float16, not float32"),
        (fp8_caches(q_type=FP8_TYPES[0]) | {"k_scale": 1}, "so give q_scale, even if it is 1"),
        (fp8_caches(*[FP8_TYPES[1]] * 2, q_type=FP8_TYPES[0]), "be float8_e4m3fn, as q is"),
        ({"q_scale": 0}, "q_scale must be positive"),
        (fp8_caches(v_type="f2") | {"k_scale": 1}, "v_cache has type float16, but they should be"),
        (fp8_caches(*FP8_TYPES) | {"k_scale": 1}, "float8_e5m2, but they should be the same"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(InputError, match=message):
        verify_attn_gqa(**small(**changes))


@pytest.mark.parametrize("v_dim", [0, 7])
def test_v_dim_must_fit_a_row(v_dim):
    arguments = small()
    arguments["kv_cache"] = arguments.pop("k_cache")[:, :, 0]
    del arguments["v_cache"]
    with pytest.raises(InputError, match="v_dim must be from 1 to 6"):
        verify_attn_mla(**arguments, v_dim=v_dim)
