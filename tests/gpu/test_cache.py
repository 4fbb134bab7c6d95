"""What no golden of `kv_compact` can hold: separate tensors, views, illegal paths, huge caches."""

import numpy as np
import pytest

from kdtr import InputError, gpu, reference
from kdtr.bench.workload import upload

pytestmark = pytest.mark.gpu

REQUESTS = {
    "page_table": np.int32([[4, 1, 7, 2], [0, 8, 3, 5]]),
    "prefix_len": np.int32([1, 2]),
    "accepted_path": np.int32([[0, 3, 1, 5, -1, -1], [0, 2, 3, 4, 5, -1]]),
    "commit_len": np.int32([4, 3]),
}


def noise(seed, shape, dtype="i2"):
    return np.random.default_rng(seed).integers(1, 127, shape).astype(dtype)


def assert_same(cupy, arrays, viewed):
    """`viewed` makes the cache from whole arrays, all of which are compared afterwards."""
    on_device = list(map(cupy.asarray, arrays))
    cache = viewed(on_device)
    assert gpu.kv_compact(cache, **upload(REQUESTS)).cache is cache
    before = [array.copy() for array in arrays]
    reference.kv_compact(viewed(arrays), **REQUESTS)
    for got, want, old in zip(on_device, arrays, before, strict=True):
        np.testing.assert_array_equal(got.get(), want)
        assert (want != old).any()


def test_tensors_of_many_shapes_and_types(cupy):
    rows = [(), (3,), (2, 64), (512,), (64,), (5, 2), (1,), (7,), (9,), (2, 2, 2)]
    types = ["f4", "u1", "f2", "i2", "i8"] * 2
    arrays = [noise(i, (9, 2, *row), types[i]) for i, row in enumerate(rows)]
    assert_same(cupy, arrays, list)


def test_more_tensors_than_one_launch_takes(cupy):
    assert_same(cupy, [noise(i, (9, 2, 8)) for i in range(390)], tuple)


def test_a_tensor_listed_twice_moves_once(cupy):
    assert_same(cupy, [noise(0, (9, 2, 8))], lambda arrays: arrays * 2)


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((3, 9, 4, 2, 16), lambda a: a.transpose(0, 1, 3, 2, 4)),  # heads before slots
        ((9, 3, 2, 4, 8), lambda a: a.transpose(1, 0, 2, 3, 4)[::2, :, :, 1:, 1:6]),
        ((3, 9, 2, 2, 4, 8), lambda a: a[::-1, :, :, :, ::2]),
    ],
)
def test_strided_views(cupy, shape, view):
    assert_same(cupy, [noise(0, shape)], lambda arrays: view(arrays[0]))
    assert_same(cupy, [noise(0, shape)], lambda arrays: list(view(arrays[0])))


@pytest.mark.parametrize("value", [-(2**31), -1, 2**31 - 1])
@pytest.mark.parametrize("name", ["page_table", "prefix_len", "accepted_path"])
def test_an_illegal_request_moves_nothing(cupy, name, value):
    expected, spoiled = noise(0, (2, 9, 2, 8)), REQUESTS[name].copy()
    spoiled[0] = value
    result = gpu.kv_compact(cupy.asarray(expected), **upload(REQUESTS | {name: spoiled}))
    reference.kv_compact(expected, **REQUESTS | {"commit_len": np.int32([0, 3])})
    np.testing.assert_array_equal(result.cache.get(), expected)


def test_refusals(cupy):
    cache = cupy.empty((2, 9, 2, 8), "i2")
    for message, arguments in {
        r"should be \[layers, pages, page_size, ...\]": {"cache": cache[0, 0]},
        r"cache\[1\] has shape \[8, 2, 8\]": {"cache": [cache[0], cache[1, 1:]]},
        "last axis of cache must be contiguous": {"cache": cache[..., ::2]},
        "changes in place": {"cache": cache, "out": {"cache": cupy.empty(cache.shape, "i2")}},
    }.items():
        with pytest.raises(InputError, match=message):
            gpu.kv_compact(**upload(REQUESTS), **arguments)


@pytest.mark.hardware
def test_a_cache_past_two_to_the_32_bytes(cupy):
    small = noise(0, (1, 9, 2, 1001), "u1")
    skipped = 2**32 // small[0, 0].size + 1
    cache = cupy.zeros((1, skipped + 9, 2, 1001), "u1")
    cache[:, skipped:] = cupy.asarray(small)
    gpu.kv_compact(cache, **upload(REQUESTS | {"page_table": REQUESTS["page_table"] + skipped}))
    reference.kv_compact(small, **REQUESTS)
    np.testing.assert_array_equal(cache[:, skipped:].get(), small)
    assert not cache[:, :skipped].any()
