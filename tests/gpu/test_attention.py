"""What no attention golden can hold: views, workspaces, illegal values, graphs, huge caches."""

import dataclasses

import numpy as np
import pytest
from device import assert_exact, fetch, run

from kdtr import InputError, gpu
from kdtr.bench.workload import upload
from kdtr.fixtures.attention.inputs.fills import planted
from kdtr.fixtures.attention.params import gqa, listed, mla
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng
from kdtr.gpu.attention.tensor_maps import tensor_maps
from kdtr.gpu.runtime import arrays

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("attention_path")]

TENSOR_CORES = {"mla": mla(3), "gqa": gqa(4, 2, 128)}
KINDS = TENSOR_CORES | {"general-mla": mla(2, 24, 16), "general-gqa": gqa(4, 2, 8)}
PARAMS = listed((330, 5), (5, 3), planted)


def each(kinds):
    return pytest.mark.parametrize("heads", kinds.values(), ids=kinds)


def case(heads, params=PARAMS):
    op = OPS[heads["op"]]
    return op.golden("", "", dataclasses.replace(params, **heads).inputs(Rng(0)))


def call(golden, arguments, **more):
    return getattr(gpu, golden.op.name)(**arguments, **more)


def row_names(golden):
    return [name for name in golden.inputs if name == "q" or name.endswith("cache")]


def spaced(cupy, array, margin):
    """A view of the same values with the leading axes reversed in memory, and NaN between rows."""
    axes = (*range(array.ndim - 2, -1, -1), array.ndim - 1)
    turned = array.transpose(axes)
    wide = np.full((*turned.shape[:-1], array.shape[-1] + 2 * margin), np.nan, array.dtype)
    wide[..., margin:-margin] = turned
    return cupy.asarray(wide)[..., margin:-margin].transpose(axes)


@each(KINDS)
def test_strided_views(cupy, heads):
    golden = case(heads)
    views = {name: spaced(cupy, golden.inputs[name], 8) for name in row_names(golden)}
    assert_exact(golden, fetch(call(golden, upload(golden.inputs) | views)))


@each(TENSOR_CORES)
@pytest.mark.parametrize("page_size", [4, 8, 24, 48, 96])
def test_pages_that_hold_parts_of_a_tile(heads, page_size):
    golden = case(heads, listed((200, 31), (5, 3), planted, page_size=page_size, junk=True))
    assert_exact(golden, run(golden.op.name, golden.inputs))


@pytest.mark.hardware
@each(TENSOR_CORES | {"one-kv-head": gqa(4, 1, 64)})
@pytest.mark.parametrize(("page_size", "box_rows"), [(1, 0), (12, 0), (24, 8), (64, 32)])
def test_tma_takes_the_pages_that_it_can(cupy, heads, page_size, box_rows):
    """Copying row by row gives the same bits, so no golden can tell."""
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("only the Hopper path uses it")
    golden = case(heads, dataclasses.replace(PARAMS, page_size=page_size))
    cache = arrays.view("cache", cupy.asarray(golden.inputs[row_names(golden)[-1]]), 0, None)
    assert tensor_maps(cache, cache, 32, 0, True)["box_rows"] == box_rows


@pytest.mark.hardware
@pytest.mark.parametrize(
    ("heads_first", "memory_bound", "box_rows"),
    [(False, True, 0), (False, False, 32), (True, True, 32)],
)
def test_tma_takes_heads_of_96_unless_its_waste_costs(cupy, heads_first, memory_bound, box_rows):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("only the Hopper path uses it")
    cache = cupy.zeros((2, 32, 32, 96), "float16")
    view = arrays.view("cache", cache.swapaxes(1, 2) if heads_first else cache, 0, None)
    assert tensor_maps(view, view, 32, 0, memory_bound)["box_rows"] == box_rows


@pytest.mark.hardware
@pytest.mark.parametrize("step", [0, -1])
def test_a_cache_whose_heads_are_broadcast_or_reversed(cupy, step):
    inputs = case(TENSOR_CORES["gqa"]).inputs
    stored = inputs["v_cache"][:, :, ::-1] if step else inputs["v_cache"][:, :, :1]
    view = cupy.asarray(np.ascontiguousarray(stored))
    view = view[:, :, ::-1] if step else cupy.broadcast_to(view, inputs["v_cache"].shape)
    seen = inputs["v_cache"] if step else np.repeat(stored, 2, axis=2)
    golden = OPS["verify_attn_gqa"].golden("", "", inputs | {"v_cache": seen})
    assert_exact(golden, fetch(call(golden, upload(inputs) | {"v_cache": view})))


@each(TENSOR_CORES)
def test_misaligned_rows_are_refused(cupy, heads):
    golden = case(heads)
    for name in row_names(golden):
        view = spaced(cupy, golden.inputs[name], 4)
        with pytest.raises(InputError, match=f"{name} must be aligned to 16 bytes"):
            call(golden, upload(golden.inputs) | {name: view})


def test_misaligned_rows_of_other_sizes_take_the_general_kernel(cupy):
    golden = case(gqa(4, 2, 96))
    views = {name: spaced(cupy, golden.inputs[name], 4) for name in row_names(golden)}
    assert_exact(golden, fetch(call(golden, upload(golden.inputs) | views)))


@pytest.mark.parametrize("heads", [mla(2, 24, 16), mla(3)])
def test_q_rope_may_be_any_part_of_the_query(cupy, heads):
    golden = case(heads)
    arguments = upload(golden.inputs)
    parts = {"q": arguments["q"][..., :8], "q_rope": arguments["q"][..., 8:]}
    assert_exact(golden, fetch(call(golden, arguments | parts)))


def rows(cupy, like, axis, size):
    shape = list(like.shape)
    shape[axis] = size
    return cupy.empty(shape, like.dtype)


REFUSALS = {
    "the last axis of q must be contiguous": lambda c, a: {"q": rows(c, a["q"], 3, 256)[..., ::2]},
    "q has type float64, but should be float32 or bfloat16": lambda c, a: {
        "q": c.empty(a["q"].shape, "f8")
    },
    "v_cache has type float16": lambda c, a: {"v_cache": c.empty(a["v_cache"].shape, "f2")},
    "3 heads, which is not a multiple of the caches. 2": lambda c, a: {"q": rows(c, a["q"], 2, 3)},
    "from 1 to 1025, not 1026": lambda c, a: {"q": rows(c, a["q"], 1, 1026)},
    "visibility has shape": lambda c, a: {"visibility": rows(c, a["visibility"], 2, 2)},
    "window must be from 1": lambda c, a: {"window": 0},
    "scale must be finite": lambda c, a: {"scale": float("inf")},
    "workspace has 64 bytes, but this call needs": lambda c, a: {"workspace": c.empty(64, "u1")},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(cupy, message):
    golden = case(TENSOR_CORES["gqa"])
    arguments = upload(golden.inputs)
    with pytest.raises(InputError, match=message):
        call(golden, arguments | REFUSALS[message](cupy, arguments))


@each(KINDS)
def test_a_workspace_of_the_stated_size_serves_whatever_it_holds(cupy, heads):
    golden = case(heads)
    size = gpu.attention_workspace_size(heads.get("values", heads["C"]))
    workspace = cupy.asarray(np.full(size, 0xFF, np.uint8))
    assert_exact(golden, fetch(call(golden, upload(golden.inputs), workspace=workspace)))
    assert (workspace.get() != 0xFF).any() == (heads in TENSOR_CORES.values())


@each(KINDS)
@pytest.mark.parametrize("value", [-(2**31), -1, 2**31 - 1])
@pytest.mark.parametrize("name", ["page_table", "prefix_len", "num_nodes"])
def test_an_illegal_request_stays_in_bounds_and_spares_the_others(heads, name, value):
    golden = case(heads, listed((40, 5), (5, 3)))
    spoiled = golden.inputs[name].copy()
    spoiled[0] = value
    outputs = run(golden.op.name, golden.inputs | {name: spoiled})
    for output, expected in golden.outputs.items():
        outputs[output][0] = expected[0]
    assert_exact(golden, outputs)


@each(KINDS)
def test_an_empty_batch(heads):
    golden = case(heads)
    empty = {k: v if "cache" in k or not v.ndim else v[:0] for k, v in golden.inputs.items()}
    assert run(golden.op.name, empty)["lse"].shape == (0, 5, heads["H"])


@each(KINDS)
def test_a_cache_without_pages_gives_zeros(heads):
    golden = case(heads, listed((40, 5), (5, 3)))
    empty = {name: golden.inputs[name][:0] for name in row_names(golden)[1:]}
    assert not run(golden.op.name, golden.inputs | empty)["output"].astype("f4").any()


BUSY = listed((9000, 700, 0), (65, 33, 9), page_size=64)


@pytest.mark.hardware
@each({"mla": mla(8), "gqa": gqa(8, 2, 128)})
def test_every_run_gives_the_same_bits(heads):
    golden = case(heads, BUSY)
    arguments = upload(golden.inputs)
    results = [fetch(call(golden, arguments)) for _ in range(20)]
    assert_exact(golden, results[0])
    assert len({(r["output"].tobytes(), r["lse"].tobytes()) for r in results}) == 1


@pytest.mark.hardware
@each(KINDS)
def test_one_graph_serves_a_growing_sequence_and_a_shrinking_tree(cupy, heads):
    full = case(heads, listed((3000, 3000), 9))
    arguments = upload(full.inputs)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        out = call(full, arguments)
        graph = stream.end_capture()
        for prefixes, counts in [((0, 1), (9, 9)), ((63, 900), (9, 2)), ((3000, 2000), (1, 0))]:
            now = {"prefix_len": np.int32(prefixes), "num_nodes": np.int32(counts)}
            for name, value in now.items():
                arguments[name].set(value)
            graph.launch(stream)
            assert_exact(full.op.golden("", "", full.inputs | now), fetch(out))


@pytest.mark.hardware
def test_the_default_workspace_is_one_for_each_capture(cupy):
    golden = case(mla(8), BUSY)
    arguments = upload(golden.inputs)
    out = call(golden, arguments)
    pool = cupy.get_default_memory_pool()
    before, used = pool.used_bytes(), []
    with cupy.cuda.Stream() as stream:
        for _ in range(2):
            stream.begin_capture()
            for _ in range(3):
                call(golden, arguments, out=out)
            graph = stream.end_capture()
            used.append(pool.used_bytes() - before)
        assert 0 < used[0] <= gpu.attention_workspace_size(512) + 512  # the pool rounds up
        assert used[1] == 2 * used[0]
        pool.free_all_blocks()
        out.lse.fill(0)
        graph.launch(stream)
        assert_exact(golden, fetch(out))


@pytest.mark.hardware
@each(KINDS)
def test_torch_tensors_in_a_torch_graph(cupy, torch, heads):
    golden = case(heads)
    arguments = upload(golden.inputs)
    for name in row_names(golden):
        arguments[name] = torch.from_dlpack(arguments[name].view("int16")).view(torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call(golden, arguments)
    graph.replay()
    torch.cuda.synchronize()
    assert_exact(golden, fetch(out))
    assert torch.from_dlpack(out.output).dtype == torch.bfloat16


@pytest.mark.hardware
@each(KINDS)
@pytest.mark.parametrize("page_size", [1, 64])
def test_a_cache_past_two_to_the_31_elements(cupy, heads, page_size):
    golden = case(heads, dataclasses.replace(PARAMS, page_size=page_size))
    arguments = upload(golden.inputs)
    for name in row_names(golden)[1:]:
        small = arguments[name]
        skipped = 2**31 // small[0].size + 1
        arguments[name] = rows(cupy, small, 0, skipped + len(small))
        arguments[name].view("uint8").fill(0xFF)
        arguments[name].view("uint8")[skipped:] = small.view("uint8")
    arguments["page_table"] += skipped
    assert_exact(golden, fetch(call(golden, arguments)))


@pytest.mark.hardware
def test_the_portable_path_can_be_forced(cupy, monkeypatch):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("only Hopper has a second path")
    golden = case(mla(8), BUSY)
    arguments = upload(golden.inputs)

    def bits(variable, **more):
        monkeypatch.setenv("KDTR_PORTABLE", variable)
        return call(golden, arguments, **more).lse.get().tobytes()

    assert bits("0") != bits("1") == bits("0", portable=True)
