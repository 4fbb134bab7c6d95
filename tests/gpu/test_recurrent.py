"""What no golden of the recurrent ops can hold: each kernel variant, views, illegal indices."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from device import assert_exact, run

from kdtr import InputError, gpu, reference
from kdtr.bench.workload import download, upload
from kdtr.fixtures.recurrent.params import RecurrentParams
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng

pytestmark = pytest.mark.gpu

BFLOAT16 = ml_dtypes.bfloat16
HARDWARE = pytest.mark.hardware
LAYERED = {"conv_state", "x", "state", "k", "v", "g", "beta", "channel_g"}


def trees(rng, counts, nodes, reach=6):
    """Parents are among the `reach` latest nodes, and rows of the pool are in reverse."""
    back = rng.integers(1, reach + 1, (len(counts), nodes))
    parents = np.maximum(np.arange(nodes) - back, 0).astype(np.int32)
    parents[np.arange(nodes) >= np.array(counts)[:, None]] = parents[:, 0] = -1
    slots = np.arange(len(counts), 0, -1, dtype=np.int32)
    return {"state_slots": slots, "parents": parents, "num_nodes": np.int32(counts)}


def with_poisoned_padding(inputs):
    padding = np.arange(inputs["parents"].shape[1]) >= inputs["num_nodes"][:, None]
    for name in inputs.keys() & {"x", "q", "k", "v", "g", "beta", "channel_g"}:
        inputs[name][padding] = np.nan
    return inputs


def conv_inputs(counts=(7, 5), nodes=7, channels=24, taps=4, dtype=BFLOAT16):
    rng = np.random.default_rng(nodes)
    shapes = {
        "x": (len(counts), nodes, channels),
        "weight": (channels, taps),
        "conv_state": (len(counts) + 1, channels, taps - 1),
        "bias": (channels,),
    }
    reals = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    return with_poisoned_padding(reals | trees(rng, counts, nodes, reach=2))


def delta_inputs(
    counts=(11, 5), nodes=11, heads=(1, 1), sizes=(128, 128), dtype=BFLOAT16, reach=6, kda=False
):
    rng, batch = np.random.default_rng(nodes), len(counts)
    keys, values = (batch, nodes, heads[0], sizes[0]), (batch, nodes, heads[1], sizes[1])
    inputs = {
        "q": (rng.standard_normal(keys) + 1).astype(dtype),
        "k": (rng.standard_normal(keys) + 1).astype(dtype),
        "v": rng.standard_normal(values).astype(dtype),
        "g": -0.2 * rng.random(values[:3], np.float32),
        "beta": rng.random(values[:3], np.float32),
        "state": rng.standard_normal((batch + 1, heads[1], *sizes[::-1]), np.float32),
        "scale": np.array(0.75, np.float32),
    }
    if kda:
        inputs["channel_g"] = -0.2 * rng.random((*values[:3], sizes[0]), np.float32)
    return with_poisoned_padding(inputs | trees(rng, counts, nodes, reach))


def small_delta_inputs(**changes):
    return delta_inputs(**{"heads": (2, 4), "sizes": (12, 5), "dtype": np.float32} | changes)


def with_narrow_state(inputs):
    return inputs | {"state": inputs["state"].astype(BFLOAT16)}


def commit_inputs(verified, layers=2):
    """Commits the path to each request's last node, in layers that differ by a factor."""
    paths = np.full_like(verified["parents"], -1)
    for path, parents, count in zip(paths, verified["parents"], verified["num_nodes"], strict=True):
        nodes = [count - 1]
        while nodes[0] >= 0:
            nodes.insert(0, parents[nodes[0]])
        path[: len(nodes) - 1] = nodes[1:]
    stacked = {
        name: np.stack([(value / (1 + i / 8)).astype(value.dtype) for i in range(layers)])
        for name, value in verified.items()
        if name in LAYERED
    }
    lengths = (paths >= 0).sum(axis=1, dtype=np.int32)
    slots = verified["state_slots"]
    return stacked | {"state_slots": slots, "accepted_path": paths, "commit_len": lengths}


# One small call for each kernel.
CALLS = {
    "conv": ("verify_conv", conv_inputs),
    "mma": ("verify_delta_rule", delta_inputs),
    "mma-96": ("verify_delta_rule", lambda: delta_inputs(sizes=(96, 192))),
    "general": ("verify_delta_rule", small_delta_inputs),
    "mma-channel-g": ("verify_delta_rule", partial(delta_inputs, kda=True)),
    "mma-narrow": ("verify_delta_rule", lambda: with_narrow_state(delta_inputs())),
    "commit-narrow": (
        "commit_delta_rule",
        lambda: with_narrow_state(commit_inputs(small_delta_inputs(sizes=(16, 5)))),
    ),
    "commit-conv": ("commit_conv", lambda: commit_inputs(conv_inputs(counts=(7, 2)))),
    "commit-delta": ("commit_delta_rule", lambda: commit_inputs(small_delta_inputs())),
}
each_kernel = pytest.mark.parametrize(("op", "make"), CALLS.values(), ids=CALLS)


def only_output(result):
    (output,) = download(vars(result)).values()
    return output


def expected_of(op, inputs):
    copies = {name: value.copy() if value.ndim else value.item() for name, value in inputs.items()}
    return only_output(getattr(reference, op)(**copies))


def assert_close(actual, expected):
    """Within one step of the output's type, and far tighter than any 16-bit intermediate allows."""
    step = float(ml_dtypes.finfo(expected.dtype).eps)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected).max(initial=0)
    assert np.isfinite(largest)
    np.testing.assert_allclose(actual, expected, step, (3e-5 if step > 1e-6 else 2e-6) * largest)


def assert_agrees(op, inputs, arguments=None):
    actual = only_output(getattr(gpu, op)(**arguments or upload(inputs)))
    assert_close(actual, expected_of(op, inputs))


@each_kernel
def test_agrees_and_repeats_its_bits(op, make):
    inputs = make()
    first, second = (only_output(getattr(gpu, op)(**upload(inputs))) for _ in range(2))
    assert_close(first, expected_of(op, inputs))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize(
    ("nodes", "dtype"),
    [
        (129, BFLOAT16),
        (17, np.float16),
        *(
            pytest.param(nodes, dtype, marks=HARDWARE)
            for nodes in (1, 8, 24, 25, 40, 41, 56, 57, 72, 73, 136, 137)
            for dtype in (BFLOAT16, np.float16)
        ),
    ],
)
def test_each_tensor_core_variant(nodes, dtype):
    assert_agrees("verify_delta_rule", delta_inputs((nodes, 0), nodes, dtype=dtype, reach=20))


@pytest.mark.parametrize(
    ("counts", "reach", "kda", "dtype"),
    [
        ((70, 3), 20, True, BFLOAT16),
        ((137, 60), 137, False, np.float16),
        ((290,), 4, False, np.float16),
        ((100, 0), 3, True, np.float16),
        *(
            pytest.param((nodes, nodes - 9), reach, kda, BFLOAT16, marks=HARDWARE)
            for nodes in (17, 41, 72, 73, 137, 240, 257, 1025)
            for reach in (1, 6, nodes)
            for kda in (False, True)
        ),
    ],
)
def test_channel_decays_and_shared_trees_of_any_depth(counts, reach, kda, dtype):
    inputs = delta_inputs(counts, counts[0], (1, 1), (64, 64), dtype, reach, kda)
    inputs["g"] /= 16  # so that the top of a deep tree still counts at its leaves
    if kda:
        inputs["channel_g"][..., ::2] /= 16
    assert_agrees("verify_delta_rule", inputs)


@HARDWARE
@pytest.mark.parametrize("nodes", [17, 33, 65, 129, 257])
def test_a_ragged_batch_with_shared_key_heads(nodes):
    counts = nodes, 0, 1, nodes - 9, 8
    assert_agrees("verify_delta_rule", delta_inputs(counts, nodes, (2, 6), (128, 256)))


@HARDWARE
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("nodes", [17, 33, 65, 129, 161])
@pytest.mark.parametrize("sizes", [(128, 128), (96, 192), (64, 64)])
def test_a_large_batch_gives_the_bits_of_a_small_one(nodes, dtype, sizes):
    """Although only the small one's heads are split between CTAs."""
    small = delta_inputs((nodes, 0, nodes - 9), nodes, sizes=sizes, dtype=dtype)
    large = {
        name: np.concatenate([value] * 100) if value.ndim and name != "state" else value
        for name, value in small.items()
    }
    few, many = (only_output(gpu.verify_delta_rule(**upload(each))) for each in (small, large))
    assert_close(few, expected_of("verify_delta_rule", small))
    assert many.tobytes() == few.tobytes() * 100


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_float16_inputs_with_a_state_outside_their_range(factor):
    inputs = delta_inputs((3,), 3, dtype=np.float16)
    inputs["state"] *= factor
    inputs["v"][:] = 0
    inputs["scale"] /= factor
    assert_agrees("verify_delta_rule", inputs)


@pytest.mark.parametrize("make", [delta_inputs, small_delta_inputs])
def test_a_chain_of_equal_keys_below_a_strong_decay(make):
    inputs = make(counts=(24,), nodes=24, reach=1)
    inputs["k"][:] = inputs["k"][:, :1]
    inputs["beta"][:] = 0.99
    inputs["g"][:, 1] = -1e30
    assert_agrees("verify_delta_rule", inputs)


@pytest.mark.parametrize(
    "changes",
    [
        {"kda": True, "sizes": (7, 70), "heads": (1, 1)},
        {"counts": (20, 0), "nodes": 20, "reach": 1},
        pytest.param({"kda": True, "sizes": (128, 128), "dtype": BFLOAT16}, marks=HARDWARE),
        pytest.param({"sizes": (96, 192), "dtype": np.float16}, marks=HARDWARE),
        *(pytest.param({"sizes": (size, 50)}, marks=HARDWARE) for size in (150, 200, 300)),
        pytest.param({"sizes": (512, 33)}, marks=HARDWARE),
        pytest.param({"counts": (1025, 700), "nodes": 1025}, marks=HARDWARE),
    ],
)
def test_the_recurrence_kernels(changes):
    inputs = small_delta_inputs(**changes)
    assert_agrees("verify_delta_rule", inputs)
    assert_agrees("commit_delta_rule", commit_inputs(inputs))


@pytest.mark.parametrize("margin", [8, pytest.param(1, marks=HARDWARE)])
@each_kernel
def test_strided_views(cupy, op, make, margin):
    """Each lies inside an array of NaN, which must stay so. A margin of 1 misaligns its rows."""
    inputs = make()
    arguments, wholes = upload(inputs), {}
    for name in inputs.keys() & {"x", "q", "k", "v", "state", "conv_state"}:
        value, transposed = inputs[name], name == "conv_state"
        value = value.swapaxes(-1, -2) if transposed else value
        whole = np.full(
            [size + 1 for size in value.shape[:-1]] + [value.shape[-1] + margin], np.nan
        )
        inside = *[slice(1, None)] * (value.ndim - 1), slice(margin, None)
        whole[inside] = value
        wholes[name] = cupy.asarray(whole.astype(value.dtype))
        view = wholes[name][inside]
        arguments[name] = view.swapaxes(-1, -2) if transposed else view
    assert_agrees(op, inputs, arguments)
    for name, whole in wholes.items():
        assert np.isnan(whole.get()).sum() == whole.size - np.isfinite(inputs[name]).sum()


@each_kernel
def test_a_request_with_an_illegal_slot_is_padding(op, make):
    inputs = make()
    count = "num_nodes" if "num_nodes" in inputs else "commit_len"
    slots = np.int32([-(2**31), 3])
    padding = inputs | {count: np.zeros_like(inputs[count])}
    assert_agrees(op, padding, upload(inputs | {"state_slots": slots}))


@pytest.mark.parametrize("call", ["conv", "mma", "mma-channel-g", "general"])
def test_a_node_with_an_illegal_parent_is_a_root(call):
    op, make = CALLS[call]
    inputs = make(counts=(5,), nodes=5)
    spoiled = {"parents": np.int32([[4, 1, 3, -(2**31), 2**31 - 1]]), "num_nodes": np.int32([99])}
    roots = {
        name: value[0][:, None] if value.shape[:2] == (1, 5) else value
        for name, value in inputs.items()
    }
    roots |= {"state_slots": inputs["state_slots"].repeat(5), "num_nodes": np.ones(5, np.int32)}
    actual = only_output(getattr(gpu, op)(**upload(inputs | spoiled)))
    assert_close(actual[0], expected_of(op, roots)[:, 0])


def test_a_shared_tree_with_illegal_parents_is_a_forest():
    inputs = delta_inputs((137,), 137, sizes=(64, 64), dtype=np.float16)
    inputs["beta"][:, 0] = inputs["g"][:, 0] = 0  # so the root's children start from its state
    inputs["parents"][:, 30::31] = 0
    spoiled = np.where(inputs["parents"] == 0, 2**30, inputs["parents"])
    assert_agrees("verify_delta_rule", inputs, upload(inputs | {"parents": spoiled}))


@pytest.mark.parametrize("make", [conv_inputs, small_delta_inputs])
def test_an_illegal_path_is_clamped(make):
    inputs = commit_inputs(make(counts=(3,), nodes=3))
    op = "commit_conv" if "x" in inputs else "commit_delta_rule"
    spoiled = {"accepted_path": np.int32([[-7, 1, 2**31 - 1]]), "commit_len": np.int32([99])}
    clamped = {"accepted_path": np.int32([[0, 1, 2]]), "commit_len": np.int32([3])}
    assert_agrees(op, inputs | clamped, upload(inputs | spoiled))


@pytest.mark.parametrize("make", [conv_inputs, small_delta_inputs])
def test_more_separate_layers_than_one_launch_takes(cupy, make):
    small = {} if make is conv_inputs else {"heads": (1, 1)}
    inputs = commit_inputs(make(counts=(2,), nodes=2, **small), layers=82)
    op, pool = ("commit_conv", "conv_state") if "x" in inputs else ("commit_delta_rule", "state")
    arguments = upload(inputs)
    arguments |= {name: list(map(cupy.asarray, inputs[name])) for name in LAYERED & set(inputs)}
    arguments[pool][1] = cupy.asarray(inputs[pool][1].repeat(2, axis=0))[::2]
    assert_agrees(op, inputs, arguments)


def test_refusals(cupy):
    arguments = upload(commit_inputs(small_delta_inputs()))
    with pytest.raises(InputError, match="layers 0 and 1 of state are the same memory"):
        gpu.commit_delta_rule(**arguments | {"state": [arguments["state"][0]] * 2})
    mixed = [arguments["state"][0], cupy.asarray(arguments["state"][1].get().astype(BFLOAT16))]
    with pytest.raises(InputError, match=r"state\[1\] has type bfloat16, but should be float32"):
        gpu.commit_delta_rule(**arguments | {"state": mixed})
    with pytest.raises(InputError, match="key size CK on the GPU"):
        gpu.verify_delta_rule(**upload(small_delta_inputs(sizes=(513, 1))))


@HARDWARE
@each_kernel
def test_a_graph_replays_on_new_contents(cupy, op, make):
    inputs = make()
    arguments = upload({name: np.zeros_like(a) if a.ndim else a for name, a in inputs.items()})
    result = getattr(gpu, op)(**arguments)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        getattr(gpu, op)(**arguments, out=result)
        graph = stream.end_capture()
        for name, value in inputs.items():
            if value.ndim:
                arguments[name].set(value)
        graph.launch()
        assert_close(only_output(result), expected_of(op, inputs))


@HARDWARE
@pytest.mark.parametrize("call", CALLS)
def test_a_pool_past_two_to_the_32_elements(cupy, call):
    op, make = CALLS[call]
    inputs, arguments = make(), upload(make())
    name = "state" if "state" in inputs else "conv_state"
    small = arguments[name]
    memory = cupy.empty(2**32 + 3 * small.size, small.dtype)
    strides = list(small.strides)
    strides[op.startswith("commit")] = (2**31 + small.size) // 8 * 8 * small.itemsize
    arguments[name] = cupy.ndarray(small.shape, small.dtype, memory.data, strides)
    arguments[name][...] = small
    assert_agrees(op, inputs, arguments)


@HARDWARE
@pytest.mark.parametrize("strongest", [0, 1e-4, 0.1])
def test_a_thousand_commits_drift_no_further_than_a_float32_recurrence(cupy, strongest):
    rng, steps, kept, size = np.random.default_rng(0), 1000, 4, 128
    k, v = rng.standard_normal((2, steps, 1, 1, kept, 1, size)).astype(BFLOAT16)
    g, beta = rng.random((2, steps, 1, 1, kept, 1), np.float32)
    g, beta = -strongest * g, beta**4
    first = rng.standard_normal((1, 1, 1, size, size), np.float32)

    def recurrence(dtype):
        state = first[0, 0, 0].astype(dtype)
        nodes = (each.reshape(steps * kept, -1).astype(dtype) for each in (k, v, g, beta))
        for key, value, log_decay, strength in zip(*nodes, strict=True):
            unit = key / np.sqrt(key @ key + dtype(1e-6))
            state = np.exp(log_decay) * state
            state = state + np.outer(strength * (value - state @ unit), unit)
        return state

    state, slots = cupy.asarray(first), cupy.zeros(1, np.int32)
    path = cupy.arange(kept, dtype=np.int32)[None], cupy.full(1, kept, np.int32)
    for nodes in zip(*map(cupy.asarray, (k, v, g, beta)), strict=True):
        gpu.commit_delta_rule(state, slots, *nodes, *path)
    exact = recurrence(np.float64)
    ours, plain = (np.linalg.norm(each - exact) for each in (state.get(), recurrence(np.float32)))
    assert ours <= plain, (ours, plain)


def test_a_strong_decay_times_a_small_scale_does_not_underflow():
    sizes = {"B": 3, "N": 31, "ragged": True, "depth": 2, "H": 1, "CK": 128, "CV": 128}
    params = RecurrentParams("verify_delta_rule", **sizes, decay="strong", keys="huge")
    expected = OPS["verify_delta_rule"].golden("", "", params.inputs(Rng(0)))
    assert_exact(expected, run("verify_delta_rule", expected.inputs))
