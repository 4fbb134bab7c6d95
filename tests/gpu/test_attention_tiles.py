"""Every tile shape of the tensor-core kernels, with each option and each way of splitting work."""

import ml_dtypes
import numpy as np
import pytest
from device import assert_exact, fetch, run

from kdtr import InputError, gpu
from kdtr.bench.workload import upload
from kdtr.fixtures.attention.inputs.fills import plain
from kdtr.fixtures.attention.params import gqa, listed, mla
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng
from kdtr.gpu.attention import choice
from kdtr.gpu.attention.params import Heads
from kdtr.gpu.runtime.device import device_properties

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("attention_path")]

BF16, F16 = ml_dtypes.bfloat16, np.float16
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FP8_Q = {"cache": E4M3, "q_scale": 0.5}


def slow(*values):
    """Too slow to build and run on the host shim."""
    return pytest.param(*values, marks=pytest.mark.hardware)


@pytest.fixture(autouse=True)
def _tensor_cores_only(monkeypatch):
    monkeypatch.setattr(choice, "general_kernel", lambda heads: pytest.fail(f"general: {heads}"))


def golden(heads, prefixes, nodes, dtype=BF16, cache=None, page_size=64, **options):
    params = listed(prefixes, nodes, plain, dtype=dtype, page_size=page_size, junk=True, **heads)
    inputs = params.inputs(Rng(0)) | options
    if "v_dim" in options:
        inputs["v_cache"] = inputs["v_cache"][..., : options["v_dim"]].copy()
    if cache:
        inputs |= {name: a.astype(cache) for name, a in inputs.items() if name.endswith("_cache")}
        inputs |= {"k_scale": 0.75, "v_scale": 3.0}
    if "q_scale" in options:
        inputs["q"] = inputs["q"].astype(E4M3)
    return OPS[heads["op"]].golden("", "", inputs)


def check(expected):
    assert_exact(expected, run(expected.op.name, expected.inputs))


@pytest.mark.hardware
@pytest.mark.parametrize("cache", [None, E4M3])
@pytest.mark.parametrize("nodes", [(16, 3), (32, 0), (48, 17), (65, 33)])
@pytest.mark.parametrize(
    ("size", "v_dim"),
    [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)],
)
def test_head_sizes_and_row_tiles(size, v_dim, nodes, cache):
    check(golden(gqa(8, 2, size), (700, 131), nodes, cache=cache, v_dim=v_dim))


@pytest.mark.hardware
@pytest.mark.parametrize("types", [{}, {"cache": E4M3}, FP8_Q], ids=["16-bit", "cache", "q"])
@pytest.mark.parametrize(
    ("key", "value"),
    [(64, 64), (128, 128), (256, 256), (240, 144), (80, 208), (320, 256), (512, 512), (576, 512)],
)
def test_every_kind_of_tiling_whichever_the_rule_would_choose(
    monkeypatch, attention_path, key, value, types
):
    """Of transposed.cu's many heights, the two largest. The portable path is also sm_80's."""
    is_mla = key in (320, 576)
    shape = mla(6, key, value) if is_mla else gqa(12, 2, key) | {"values": value}
    expected = golden(shape, (1500, 0, 131), (33, 0, 9), **types)
    cache = np.dtype(types.get("cache", BF16)).name
    heads = Heads("bfloat16", cache, key, value, is_mla, fp8_query=types is FP8_Q)
    card, portable = device_properties(0), attention_path == "portable"
    found = choice.tilings(heads, card, portable)
    found = [each for each in found if "transposed" not in each.kernel.path or each in found[-2:]]
    found += choice.tilings(heads, card._replace(capability=80), True)[-1:] * portable
    for tiling in found:
        monkeypatch.setattr(choice, "tilings", lambda *_, only=tiling: [only])
        check(expected)


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (96, BF16, {"sinks": np.linspace(-3, 9, 8, dtype=np.float32), "softcap": 2.5}),
        (80, BF16, FP8_Q),
        (64, BF16, {"cache": E4M3}),
        slow(128, F16, {"cache": E5M2, "page_size": 1, "softcap": 50.0}),
        slow(64, F16, {"window": 300}),
        slow(128, BF16, {"v_dim": 80}),
        slow(128, F16, {"page_size": 1}),
    ],
)
def test_rows_just_past_a_tile(monkeypatch, size, dtype, options):
    """Hopper's narrow consumer gets all, some and none of its 8 rows."""
    every = choice.hopper_tilings
    monkeypatch.setattr(choice, "hopper_tilings", lambda *target: every(*target)[-1:])
    monkeypatch.setattr(
        choice, "estimated_time", lambda *plan: "hopper" not in plan[-1].kernel.path
    )
    check(golden(gqa(8, 2, size), (700, 0, 131), (35, 33, 9), dtype, **options))


@pytest.mark.parametrize(
    ("heads", "dtype", "cache", "page_size"),
    [
        (gqa(10, 1, 96), BF16, E4M3, 64),
        (gqa(3, 3, 100), BF16, None, 64),
        slow(gqa(8, 2, 120) | {"values": 68}, F16, None, 16),
        (gqa(8, 2, 512), BF16, None, 64),
        slow(gqa(8, 2, 512), F16, None, 1),
        (mla(3), BF16, E4M3, 64),
        (mla(5, 288, 256), BF16, E4M3, 64),
        *(
            slow(heads, dtype, cache, page_size)
            for heads in (gqa(8, 2, 128), mla(8), mla(3, 320, 256), mla(40, 288, 256))
            for dtype, cache in ((BF16, None), (F16, E4M3), (F16, E5M2), (BF16, E5M2))
            for page_size in (1, 16, 256)
        ),
    ],
)
def test_all_options_over_split_keys(heads, dtype, cache, page_size):
    sinks = np.linspace(-3, 9, heads["H"], dtype=np.float32)
    check(golden(heads, (900, 5), (17, 3), dtype, cache, page_size, sinks=sinks, softcap=2.5))


@pytest.mark.parametrize(
    ("batch", "prefix", "step"),
    [(7, 520, 0), (3, 1100, 1), *(slow(b, 600, s) for b in (16, 33, 64, 130) for s in (0, 1, 40))],
)
def test_units_that_are_dealt_out_whole_or_split_evenly(batch, prefix, step):
    prefixes = tuple(prefix + step * (b % 7) for b in range(batch))
    check(golden(gqa(2, 2, 64), prefixes, 3, sinks=np.float32([1, 4])))


@pytest.mark.hardware
@pytest.mark.parametrize(("cache", "page_size"), [(None, 64), (None, 1), (E4M3, 64)])
@pytest.mark.parametrize("heads", [mla(2), mla(2, 288, 256), mla(32, 320, 256), gqa(2, 1, 512)])
def test_a_cta_moves_on_between_wide_heads_requests_of_one_to_five_tiles(heads, cache, page_size):
    prefixes = tuple(b * 37 % 300 for b in range(300))
    check(golden(heads, prefixes, 3, cache=cache, page_size=page_size))


@pytest.mark.parametrize("heads", [gqa(2, 1, 64), slow(mla(2))])
@pytest.mark.parametrize("dtype", [BF16, slow(F16)])
@pytest.mark.parametrize("rise", [3.0, 7.9, 8.1, 40.0])
def test_scores_that_rise_by_less_and_more_than_the_row_max_may_lag(heads, dtype, rise):
    """`rise` is for each 128 keys, in base 2. The batch is large enough that little is split."""
    inputs = golden(heads, (1000,) * max(device_properties(0).sm_count // 4, 1), 2, dtype).inputs
    keys = inputs["kv_cache" if "values" in heads else "k_cache"]
    for table in inputs["page_table"]:
        for position, page in enumerate(table[: 1000 // 64]):
            keys[page, ..., -1] = rise * (position // 2)
    inputs["q"][..., -1] = np.log(2) / inputs["scale"]
    check(OPS[heads["op"]].golden("", "", inputs))


@pytest.mark.parametrize("heads", [gqa(8, 2, 96), slow(gqa(8, 2, 512)), slow(mla(8))])
def test_a_masked_score_near_the_soft_cap_changes_no_bit(heads):
    """It sends its whole tile through the longer form of tanh. No other node sees the last.

    The score is negative, since a row max that rises can move those of other rows.
    """
    inputs = golden(heads, (100,), 5, page_size=128, softcap=50.0).inputs
    inputs["q"][..., -1] = 1
    expected = OPS[heads["op"]].golden("", "", inputs)
    before = run(expected.op.name, inputs)
    assert_exact(expected, before)
    keys = inputs["kv_cache" if "values" in heads else "k_cache"]
    keys[inputs["page_table"][0, 0], 104, ..., -1] = -10_000
    after = run(expected.op.name, inputs)
    for name, values in after.items():
        assert values[:, :4].tobytes() == before[name][:, :4].tobytes()
        assert values[:, 4].tobytes() != before[name][:, 4].tobytes()


@pytest.mark.hardware
@pytest.mark.parametrize("page_size", [1, 16])
def test_heads_of_512_in_a_window(page_size):
    check(golden(gqa(8, 2, 512), (900, 70, 333), (17, 3, 9), page_size=page_size, window=200))


@pytest.mark.parametrize("heads", [mla(3), slow(mla(3, 320, 256))])
def test_q_rope_gives_the_same_bits(cupy, heads):
    expected = golden(heads, (200, 5), (5, 3))
    arguments = upload(expected.inputs)
    whole = fetch(gpu.verify_attn_mla(**arguments))
    q = expected.inputs["q"]
    parts = {"q": cupy.asarray(q[..., :-64].copy()), "q_rope": cupy.asarray(q[..., -64:].copy())}
    split = fetch(gpu.verify_attn_mla(**arguments | parts))
    assert_exact(expected, split)
    assert split["output"].tobytes() == whole["output"].tobytes()
    with pytest.raises(
        InputError, match=r"q has (\d+) channels and q_rope 64, but kv_cache has \1"
    ):
        gpu.verify_attn_mla(**arguments, q_rope=parts["q_rope"])
