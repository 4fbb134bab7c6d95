"""Soft caps, sinks and scaled caches in torch's types, and at values that no golden has."""

import numpy as np
import pytest
from device import assert_exact, fetch, run, tensors

from kdtr import InputError, gpu
from kdtr.fixtures.attention.inputs import fills
from kdtr.fixtures.attention.params import gqa, listed, mla
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng
from kdtr.spec.op import FP8_TYPES

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("attention_path")]

each_op = pytest.mark.parametrize("heads", [mla(3), gqa(4, 2, 128)], ids=["mla", "gqa"])
each_fp8 = pytest.mark.parametrize("fp8", FP8_TYPES)


def quantized(heads, fp8, cache=None, dtype="bfloat16", **options):
    inputs = listed((70, 0), (5, 3), fills.plain, dtype=dtype, **heads).inputs(Rng(0))
    for name in inputs.keys() & {"kv_cache", "k_cache", "v_cache"}:
        inputs[name] = (inputs[name] if cache is None else cache(inputs[name].shape)).astype(fp8)
    inputs |= {name: np.array(value, np.float32) for name, value in options.items()}
    return OPS[heads["op"]].golden("", "", inputs)


@each_op
@each_fp8
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_finite_fp8_value_is_widened_exactly(heads, fp8, dtype):
    """With a scale of 0, a root that has no prefix returns its own value."""
    values = np.arange(256, dtype=np.uint8).view(fp8)
    values = values[np.isfinite(values)]
    golden = quantized(heads, fp8, lambda size: np.resize(values, size), dtype, scale=0, v_scale=1)
    root = golden.outputs["output"][1, 0]
    assert len(np.unique(root.astype("f4"))) == len(values) - 1  # 0 and -0
    assert (run(golden.op.name, golden.inputs)["output"][1, 0] == root).all()


@each_op
def test_all_options_with_sinks_that_take_all_or_nothing(heads):
    sinks = [-np.inf, 1e4, 2, -1e4][: heads["H"]]
    golden = quantized(heads, FP8_TYPES[0], softcap=3, sinks=sinks, k_scale=0.7, v_scale=1.9)
    assert_exact(golden, run(golden.op.name, golden.inputs))


@each_op
def test_an_fp8_q_gives_bfloat16(heads):
    scales = {"q_scale": 0.3, "k_scale": 0.7, "v_scale": 1.9}
    golden = quantized(heads, FP8_TYPES[0], dtype=FP8_TYPES[0], **scales)
    outputs = run(golden.op.name, golden.inputs)
    assert outputs["output"].dtype == "bfloat16"
    assert_exact(golden, outputs)


@each_op
def test_scales_whose_product_overflows_are_refused(heads):
    golden = quantized(heads, FP8_TYPES[0], k_scale=1)
    large = {"scale": np.array(1e30, "f4"), "k_scale": np.array(1e30, "f4")}
    with pytest.raises(InputError, match=r"scale \* k_scale must be finite in float32"):
        run(golden.op.name, golden.inputs | large)


@pytest.mark.hardware
@each_op
@each_fp8
def test_torch_fp8_caches(torch, heads, fp8):
    golden = quantized(heads, fp8, k_scale=0.7, v_scale=1.9)
    assert_exact(golden, fetch(getattr(gpu, golden.op.name)(**tensors(golden.inputs))))
