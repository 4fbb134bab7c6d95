"""The layout kernels against the host functions, bit for bit."""

import dataclasses

import numpy as np
import pytest
from device import tensor
from layout_scenes import VARIANT_IDS, VARIANTS, call, changed, scene

from kdtr import InputError, gpu, layouts

pytestmark = pytest.mark.gpu

every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=VARIANT_IDS)
POISON = 0x7F


def moved(move, value):
    """`value` with `move` applied to each array in it."""
    if dataclasses.is_dataclass(value):
        return type(value)(**moved(move, vars(value)))
    if isinstance(value, dict):
        return {key: moved(move, each) for key, each in value.items()}
    return move(value) if hasattr(value, "shape") else value


def arrays_of(arguments):
    results = (vars(arguments[name]).values() for name in ("tree", "acceptance"))
    return [arguments["prefix_len"], *(array for arrays in results for array in arrays)]


def poisoned(array):
    return np.full(array.nbytes, POISON, np.uint8).view(array.dtype).reshape(array.shape)


def assert_same(result, wanted):
    assert type(result) is type(wanted)
    for field, array in vars(wanted).items():
        found = getattr(result, field).get()
        assert (found.dtype, found.shape) == (array.dtype, array.shape), field
        assert found.tobytes() == array.tobytes(), field


def check(cupy, name, options, arguments, legal=None):
    """On `arguments`, the kernel must give what the host gives on `legal`."""
    wanted = call(layouts, name, legal or arguments, **options)
    out = moved(lambda array: cupy.asarray(poisoned(array)), wanted)
    result = call(gpu.layouts, name, moved(cupy.asarray, arguments), **options, out=out)
    assert all(getattr(result, field) is buffer for field, buffer in vars(out).items())
    assert_same(result, wanted)


SCENES = {
    "empty": (3, [], 4),
    "root": (1, [0, 3, 9], 9),
    "rows-shorter-than-a-byte": (3, [0, 1, 2, 0], 2),
    "no-prefix": (31, [0, 0, 0], 0),
    "one-word": (32, [8, 7, 1], 8),
    "two-words": (33, [5, 0, 16, 9], 40),
    "long-rows": (5, [2500, 17, 300], 2600),
    "rows-in-parts": (2, [131_075, 17], 132_001),
    "more-requests-than-lanes": (2, list(range(70)), 69),
    "more-nodes-than-threads": (289, [3, 1], 4),
}


@every_variant
@pytest.mark.parametrize("shape", SCENES)
def test_equals_the_host(cupy, name, options, shape):
    check(cupy, name, options, scene(*SCENES[shape]))


@every_variant
def test_allocates_its_outputs(cupy, name, options):
    arguments = scene(4, [1, 2])
    result = call(gpu.layouts, name, moved(cupy.asarray, arguments), **options)
    assert_same(result, call(layouts, name, arguments, **options))


@every_variant
def test_illegal_values_are_taken_as_documented(cupy, name, options):
    arguments = scene(33, [0, 0, 0, 0], 6)
    tree, acceptance = arguments["tree"], arguments["acceptance"]
    tree.visibility[:] = np.random.default_rng(0).integers(2**32, size=tree.visibility.shape)
    legal = moved(np.copy, arguments)
    most, least = 2**31 - 1, -(2**31)
    tree.num_nodes[:], legal["tree"].num_nodes[:] = [most, 20, least, 34], [33, 20, 0, 33]
    tree.next_token[0, :3], legal["tree"].next_token[0, :3] = [33, most, least], -1
    acceptance.commit_len[2] = least
    arguments["prefix_len"][:] = [least, 7, most, 3]
    legal["prefix_len"][:] = [0, 7, most, 3] if name == "sglang_tree" else [0, 6, 6, 3]
    check(cupy, name, options, arguments, legal)


def test_a_path_out_of_range_stays_in_bounds(cupy):
    path, proposed = np.array([[[0, 3, -9]], [[5, 6, 7]]], np.int32)
    fields = {"accepted_path": path, "proposed": proposed, "commit_len": np.array([99], np.int32)}
    arguments = moved(cupy.asarray, changed(scene(3, [0]), "acceptance", **fields))
    result = gpu.layouts.sglang_accept(arguments["acceptance"], width=4)
    assert result.predicts.get().tolist() == [5, 0, 0]
    assert result.accept_index.get().tolist() == [[0, -1, -1, -1]]
    assert result.accept_token_num.get().tolist() == [2]


GOOD = scene(33, [4, 2])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("sglang_tree", GOOD | {"prefix_len": np.zeros(2, np.int16)}, "has type int16"),
        ("sglang_tree", GOOD | {"tree": None}, "tree must be a result"),
        ("sglang_accept", GOOD | {"width": 0}, "width must be from 1"),
        ("sglang_full_mask", GOOD | {"max_prefix": -1}, "max_prefix must be from 0"),
        ("sglang_full_mask", GOOD | {"out": {"mask": np.zeros(9, bool)}}, "bytes=2442"),
        ("flashinfer_mask", GOOD | {"max_prefix": 2**30}, "too many for its int32 offsets"),
        ("vllm_bias", changed(GOOD, "tree", visibility=np.ones((2, 33, 1), "u4")), "W=2"),
        ("vllm_bias", changed(GOOD, "tree", visibility=np.ones((2, 1026, 33), "u4")), "to 1025"),
        ("transformers_inputs", GOOD | {"dtype": "float64"}, "dtype is float64"),
    ],
)
def test_refusals(cupy, name, arguments, message):
    with pytest.raises(InputError, match=message):
        call(gpu.layouts, name, moved(cupy.asarray, arguments))


def rounds():
    """The second has shorter prefixes and smaller trees, so anything stale would show."""
    first, second = scene(33, [40, 31, 38], 40), scene(33, [2, 9, 0], 40, seed=1)
    return first, changed(second, "tree", num_nodes=np.array([3, 0, 9], np.int32)), first


@pytest.mark.hardware
@every_variant
def test_a_cupy_graph_replays_new_trees_and_prefixes(cupy, name, options):
    with cupy.cuda.Stream() as stream:
        arguments = moved(cupy.asarray, rounds()[0])
        out = call(gpu.layouts, name, arguments, **options)
        stream.begin_capture()
        call(gpu.layouts, name, arguments, **options, out=out, stream=stream)
        graph = stream.end_capture()
        for each in rounds():
            for buffer, array in zip(arrays_of(arguments), arrays_of(each), strict=True):
                buffer.set(array)
            graph.launch(stream)
            assert_same(out, call(layouts, name, each, **options))


@pytest.mark.hardware
@every_variant
def test_a_torch_graph_replays_into_tensors(torch, name, options):
    arguments = moved(tensor, rounds()[0])
    shapes = call(layouts, name, rounds()[0], **options)
    out = moved(lambda array: tensor(poisoned(array)), shapes)
    call(gpu.layouts, name, arguments, **options, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(gpu.layouts, name, arguments, **options, out=out)
    for each in rounds()[1:]:
        for buffer, array in zip(arrays_of(arguments), arrays_of(each), strict=True):
            buffer.copy_(tensor(array))
        graph.replay()
        for field, array in vars(call(layouts, name, each, **options)).items():
            assert torch.equal(getattr(out, field), tensor(array)), field


@pytest.mark.hardware
@pytest.mark.parametrize("name", ["sglang_full_mask", "transformers_inputs"])
def test_offsets_past_32_bits(cupy, name):
    """The last request starts past entry 2^31, and its last row ends the buffer."""
    slots, prefix = 33, 2**25
    arguments = scene(slots, [prefix] * 3)
    arguments["tree"].num_nodes[:] = slots
    options = {"dtype": "float16"} if name == "transformers_inputs" else {}
    result = call(gpu.layouts, name, moved(cupy.asarray, arguments), **options)
    mask = result.attention_mask if options else result.mask
    ends = mask.reshape(3 * slots, prefix + slots)
    found = np.array([row[prefix - 2 :].get() for row in ends])
    visible = found == 0 if options else found
    assert visible[:, :2].all()
    assert (visible[:, 2:].ravel() == layouts.sglang_tree_mask(arguments["tree"]).mask).all()
    del result, mask, ends
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.hardware
def test_flashinfer_packs_our_full_mask_to_our_packed_one(cupy, torch):
    flashinfer = pytest.importorskip("flashinfer")
    arguments = moved(cupy.asarray, scene(33, [5, 0, 16, 301], 400))
    full = moved(torch.from_dlpack, call(gpu.layouts, "sglang_full_mask", arguments))
    ours = moved(torch.from_dlpack, call(gpu.layouts, "flashinfer_mask", arguments))
    packed, indptr = flashinfer.segment_packbits(
        full.mask[: int(full.indptr[-1])], full.indptr.int(), bitorder="little"
    )
    assert torch.equal(ours.indptr, indptr)
    assert torch.equal(ours.mask[: len(packed)], packed)


@pytest.mark.hardware
def test_flashinfer_attends_by_our_mask(cupy, torch):
    """With equal scores and one-hot values, an output row shows which keys it saw."""
    flashinfer = pytest.importorskip("flashinfer")
    slots, prefixes, page_size, size = 9, [5, 0, 14], 32, 128
    host = scene(slots, prefixes)
    arguments = moved(tensor, host)
    ours = moved(torch.from_dlpack, call(gpu.layouts, "flashinfer_mask", arguments))
    pages = torch.arange(len(prefixes) + 1, dtype=torch.int32, device="cuda")
    paging = (pages * slots, pages, pages[:-1], arguments["prefix_len"] + slots)
    names = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        torch.zeros(256 << 20, dtype=torch.uint8, device="cuda"),
        "NHD",
        backend="fa2",
        use_cuda_graph=True,
        custom_mask_buf=ours.mask,
        mask_indptr_buf=ours.indptr,
        **{f"{name}_buf": array.clone() for name, array in zip(names, paging, strict=True)},
    )
    values = torch.eye(page_size, size, dtype=torch.bfloat16, device="cuda")
    values = values[None, :, None].repeat(len(prefixes), 1, 1, 1)
    q = values.new_zeros(len(prefixes) * slots, 1, size)
    blank = torch.zeros_like(ours.mask)
    wrapper.plan(*paging, 1, 1, size, page_size, packed_custom_mask=blank, q_data_type=q.dtype)
    call(gpu.layouts, "flashinfer_mask", arguments, out=ours)
    seen = wrapper.run(q, (torch.zeros_like(values), values)) > 0

    wanted = call(layouts, "transformers_inputs", host | {"max_prefix": size - slots})
    assert (seen.cpu().numpy().ravel() == (wanted.attention_mask == 0).ravel()).all()
