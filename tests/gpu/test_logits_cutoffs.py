"""What no golden of `target_pick`'s filters can hold: each path of the search, and more."""

import ml_dtypes
import numpy as np
import pytest
from device import assert_agrees, assert_exact, fetch, run

from kdtr import gpu
from kdtr.bench.workload import upload
from kdtr.fixtures.logits.inputs import draws, masks, rows
from kdtr.fixtures.logits.params import pick
from kdtr.fixtures.logits.profiles import WILD_FILTERS, nan_rows
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng

pytestmark = pytest.mark.gpu

TYPES = pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
# Flat rows need the histogram, and tied ones overflow the list.
FILLS = (
    *(rows.bell, rows.peaked, rows.packed, rows.coarse, rows.constant, rows.crowded(5000)),
    *(rows.subnormal, rows.huge, rows.lowest, rows.shifted(-3000), rows.few_finite(3)),
)
SETTINGS = {
    "temperature": (1, 0.8, 1, 1.5, 1000, 1e-20, 1, 1),
    "top_k": (0, 5, 40, 5000, 0, 0, 0, 0),
    "top_p": (0.95, 0.9, 1, 0.5, 0.3, 0.5, 1, 0.999),
    "min_p": (0, 0, 0.1, 0, 0, 1, 0.01, 0.001),
}


def filtered_inputs(size, dtype, **more):
    ways = draws.anywhere, draws.zero, draws.boundary, draws.almost_one, draws.anywhere
    params = pick((8, len(FILLS), size), FILLS, draws=ways, dtype=dtype, **SETTINGS, **more)
    return params.inputs(Rng(0))


@TYPES
@pytest.mark.parametrize("size", [6001, pytest.param(270_001, marks=pytest.mark.hardware)])
def test_every_path_of_the_search(dtype, size):
    inputs = filtered_inputs(size, dtype, joint_filters=dtype is np.float16)
    assert_agrees("target_pick", inputs)


def striped(offset):
    """Rows of 66,000 are sampled in the first half of every 512 tokens, which this misleads."""
    return lambda rng, size, dtype: rows.bell(rng, size, dtype) + offset * (np.r_[:size] & 256 > 0)


@TYPES
def test_top_p_is_right_whether_or_not_its_sample_misleads(dtype):
    fills = rows.bell, rows.heavy_tailed, rows.coarse, *map(striped, (0.3, -0.3, 40, -40))
    settings = {"temperature": (1, 1, 2), "top_p": (0.95, 0.5, 0.99), "min_p": (0, 0, 0.05)}
    ways = draws.anywhere, draws.boundary
    params = pick((3, len(fills), 66_000), fills, draws=ways, dtype=dtype, **settings)
    inputs = params.inputs(Rng(0))
    assert_agrees("target_pick", inputs)


def test_masked_rows_at_every_alignment_among_loud_neighbours(cupy):
    inputs = filtered_inputs(4171, ml_dtypes.bfloat16, allowed=(masks.half, masks.whole_words))
    wide = np.pad(inputs["logits"], ((0, 0), (1, 0), (3, 5)), constant_values=99)
    arguments = upload(inputs | {"allowed": inputs["allowed"].view(np.int32)})
    result = gpu.target_pick(**arguments | {"logits": cupy.asarray(wide)[:, 1:, 3:-5]})
    assert_exact(OPS["target_pick"].golden("", "", inputs), fetch(result))


def test_filters_that_are_off_change_no_bit():
    inputs = pick((2, 9, 3000), (rows.bell,), (1, 0), (draws.boundary,)).inputs(Rng(0))
    off = {"top_k": np.int32([-1, 3]), "top_p": np.float32([1, 0]), "min_p": np.float32([0, 1])}
    np.testing.assert_equal(run("target_pick", inputs | off), run("target_pick", inputs))


def test_illegal_values_get_ids_in_range():
    legal = filtered_inputs(4200, ml_dtypes.bfloat16, allowed=(masks.everything,))
    legal = {name: a[:, :3] if a.ndim > 1 else a for name, a in legal.items()}
    infinite = legal["logits"].copy()
    infinite[:, :, 7] = np.inf
    for change in (
        WILD_FILTERS.spoil(legal),
        nan_rows("").spoil(legal),
        {"logits": infinite},
        {"temperature": np.resize(np.float32([np.inf, 2e-38, 3e38]), 8)},
    ):
        picks = run("target_pick", legal | change)["target_predict"]
        assert ((picks >= 0) & (picks < 4200)).all()


@pytest.mark.hardware
def test_draws_on_the_boundaries_are_the_same_every_time():
    settings = {name: values[:4] for name, values in SETTINGS.items()}
    params = pick((4, 20, 50_257), (rows.bell,), draws=(draws.boundary,), **settings)
    arguments = upload(params.inputs(Rng(0)))
    answers = {gpu.target_pick(**arguments).target_predict.get().tobytes() for _ in range(30)}
    assert len(answers) == 1
