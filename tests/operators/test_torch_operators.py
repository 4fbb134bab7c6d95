"""`kdtr.torch`: the references on CPU tensors, and the kernels on CUDA tensors."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from build_cache import ROOT, installed_apart
from device import assert_exact, fetch, golden, tensors
from doc_examples import run_example
from model_extra import require_packages

from kdtr import InputError
from kdtr.fixtures.registry import OPS
from kdtr.gpu.runtime.device import load_cupy
from kdtr.gpu.runtime.plan import Plan

require_packages()

import torch  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402

import kdtr.torch  # noqa: E402

IN_PLACE = {name: op.spec.outputs[0].name for name, op in OPS.items() if op.spec.outputs[0].layered}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


def assert_right(expected, result):
    outputs = fetch(result)
    if "visibility" in outputs:
        outputs["visibility"] = outputs["visibility"].view(np.uint32)
    assert_exact(expected, outputs)


def as_layers(op, arguments):
    layered = {field.name for field in OPS[op].spec.inputs if field.layered}
    return {k: [x.clone() for x in v] if k in layered else v for k, v in arguments.items()}


@pytest.mark.parametrize("op", OPS)
def test_opcheck(op, device):
    arguments = tensors(golden(f"{op}/default").inputs, device)
    # opcheck compares results, and NaN in unused slots would equal nothing.
    for value in arguments.values():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            value.nan_to_num_()
    overloads = getattr(torch.ops.kdtr, op)
    torch.library.opcheck(overloads.default, (), arguments)
    if op in IN_PLACE:
        torch.library.opcheck(overloads.layers, (), as_layers(op, arguments))


@pytest.mark.parametrize("op", OPS)
def test_it_traces_whole_and_gives_the_goldens(op, device):
    expected, function = golden(f"{op}/default"), getattr(kdtr.torch, op)
    assert_right(expected, function(**tensors(expected.inputs, device)))
    backend = "inductor" if device == "cuda" else "aot_eager"  # the CPU's needs a C++ compiler run
    compiled = torch.compile(lambda given: function(**given), fullgraph=True, backend=backend)
    assert_right(expected, compiled(tensors(expected.inputs, device)))


@pytest.mark.parametrize("op", ["draft_tree", "greedy_step"])
def test_max_nodes_is_the_last_argument(op, device):
    assert getattr(torch.ops.kdtr, op).default._schema.arguments[-1].name == "max_nodes"
    expected = golden(f"{op}/max-nodes")
    assert_right(expected, getattr(kdtr.torch, op)(**tensors(expected.inputs, device)))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_repeated_call_is_not_planned_again(op, monkeypatch):
    expected, function = golden(f"{op}/default"), getattr(kdtr.torch, op)
    arguments, fresh = (tensors(expected.inputs, "cuda") for _ in range(2))
    for _ in range(3):  # until the allocator repeats its addresses
        for output in vars(function(**arguments)).values():
            output.view(torch.uint8).fill_(0x7F)
        del output
    if op in IN_PLACE:
        arguments[IN_PLACE[op]].copy_(fresh[IN_PLACE[op]])
    monkeypatch.setattr(Plan, "__init__", lambda *_: pytest.fail("the call was planned"))
    assert_right(expected, function(**arguments))


@pytest.mark.gpu
def test_results_that_are_kept_stay_as_they_were():
    logits, kept = torch.empty(2, 3, 50, device="cuda"), []
    for _ in range(4):
        kept.append((kdtr.torch.draft_topk(logits.normal_(), 5), logits.topk(5).indices))
    for found, wanted in kept:
        assert torch.equal(found.top_token_ids.long(), wanted)


@pytest.mark.parametrize("op", IN_PLACE)
def test_a_pool_may_come_as_a_list_of_layers(op, device):
    expected, name = golden(f"{op}/default"), IN_PLACE[op]
    arguments = tensors(expected.inputs, device)
    layers = arguments[name] = [layer.clone() for layer in arguments[name]]
    versions = [layer._version for layer in layers]
    assert_right(expected, getattr(kdtr.torch, op)(**arguments))
    assert all(layer._version > old for layer, old in zip(layers, versions, strict=True))


def test_engine_arrays_are_taken(device):
    expected = golden("verify_attn_mla/ragged")
    arguments = tensors(expected.inputs, device)
    q, rows = arguments["q"], torch.arange(len(arguments["q"]), device=device).flip(0)
    cut = arguments["v_dim"]
    arguments |= {"q": q[..., :cut], "q_rope": q[..., cut:].clone(), "request_rows": rows}
    arguments["page_table"] = arguments["page_table"].long().flip(0)
    assert_right(expected, kdtr.torch.verify_attn_mla(**arguments))


def step(draft_logits, root_token, target_logits, cache, page_table, prefix_len):
    top = kdtr.torch.draft_topk(draft_logits, 3)
    tree = kdtr.torch.tree_build(top.top_log_probs, top.top_token_ids, root_token, 8)
    picks = kdtr.torch.target_pick(target_logits).target_predict
    links = tree.next_token, tree.next_sibling
    path = kdtr.torch.tree_accept(tree.tokens, *links, tree.num_nodes, picks)
    kdtr.torch.kv_compact(cache, page_table, prefix_len, path.accepted_path, path.commit_len)
    return path.proposed, tree.visibility


def step_arguments(seed, batch, device):
    torch.manual_seed(seed)
    with torch.device(device):
        cache = [torch.randint(99, (4 * batch, 4, 2)).float() for _ in range(2)]
        table, zeros = torch.randperm(4 * batch).view(batch, 4), torch.zeros(batch).long()
        return torch.randn(batch, 3, 3), zeros, torch.randn(batch, 9, 3), cache, table, zeros + 3


def test_one_trace_serves_every_batch_size(device):
    graphs = []
    compiled = torch.compile(
        step, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for batch in (5, 6, 7):
        found, wanted = (f(*step_arguments(0, batch, device)) for f in (compiled, step))
        torch.testing.assert_close(found, wanted)
    assert len(graphs) == 1


def test_a_step_compiles_with_reduce_overhead(device):
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    cache = step_arguments(0, 4, device)[3]
    for layer in cache:
        torch._dynamo.mark_static_address(layer)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(5):  # a warm-up, a capture and replays
        arguments = step_arguments(seed, 4, device)
        torch._foreach_copy_(cache, arguments[3])
        found = compiled(*arguments[:3], cache, *arguments[4:])
        torch.testing.assert_close(found, step(*arguments))
        torch.testing.assert_close(cache, arguments[3])
    if device == "cuda":
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize(
    ("shape", "k", "message"),
    [((2, 8), 3, "logits has shape"), ((8,), 3, "logits has shape"), ((1, 2, 8), -1, "k must be")],
)
def test_a_wrong_argument_is_named(device, shape, k, message):
    with pytest.raises(InputError, match=message):
        kdtr.torch.draft_topk(torch.zeros(shape, device=device), k)


def test_a_row_outside_the_table_is_refused_on_the_cpu():
    arguments = tensors(golden("kv_compact/default").inputs, "cpu")
    rows = torch.full_like(arguments["commit_len"], -1)
    with pytest.raises(InputError, match=r"request_rows\[0\] is -1: it must be from 0 to"):
        kdtr.torch.kv_compact(**arguments, request_rows=rows)
    arguments["commit_len"][:] = 0
    kdtr.torch.kv_compact(**arguments, request_rows=rows)


def test_small_arguments_may_have_any_strides(device):
    """Inductor may pass such views in place of the caller's `.contiguous()`."""
    expected = golden("tree_accept/default")
    arguments = tensors(expected.inputs, device).items()
    views = {name: torch.stack([value, value - 1], -1)[..., 0] for name, value in arguments}
    for _ in range(3):
        assert_right(expected, kdtr.torch.tree_accept(**views))


@pytest.mark.gpu
def test_a_deleted_graph_frees_its_scratch_memory():
    expected = golden("verify_attn_mla/default")
    arguments, pool = tensors(expected.inputs, "cuda"), load_cupy().get_default_memory_pool()
    used = []
    for _ in range(4):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = kdtr.torch.verify_attn_mla(**arguments)
        graph.replay()
        assert_right(expected, result)
        del graph, result
        torch.cuda.empty_cache()
        used.append((pool.used_bytes(), torch.cuda.memory_reserved()))
    assert len(set(used)) == 1


@pytest.mark.gpu
def test_no_private_name_of_torchs_is_needed(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo, "guards")
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream")
    for op in ("kv_compact", "draft_topk") * 3:
        expected = golden(f"{op}/default")
        arguments = as_layers(op, tensors(expected.inputs, "cuda"))
        assert_right(expected, getattr(kdtr.torch, op)(**arguments))


@pytest.mark.gpu
def test_a_tensor_without_storage_is_unwrapped_or_refused():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    inputs = golden("verify_attn_gqa/default").inputs
    inputs["sinks"] = np.full(inputs["q"].shape[2], 9, np.float32)
    arguments = tensors(inputs, "cuda")
    wrapped, freed = AsyncCollectiveTensor(arguments["sinks"]), arguments["sinks"].repeat(2)
    found = kdtr.torch.verify_attn_gqa(**arguments | {"sinks": wrapped})
    assert_right(OPS["verify_attn_gqa"].golden("", "", inputs), found)
    (freed := freed[len(wrapped) :]).untyped_storage().resize_(0)
    for sinks in wrapped, freed, arguments["sinks"].to_sparse():
        with pytest.raises(InputError, match=r"sinks is a \w+ without dense storage"):
            kdtr.gpu.verify_attn_gqa(**arguments | {"sinks": sinks})


def test_the_readmes_example_writes_kv_and_copies_no_cache():
    try:
        example, codes = run_and_get_code(run_example, "README.md", "kdtr.torch")
    finally:
        torch.set_default_device(None)
    assert example["prefix_len"].is_cuda == torch.cuda.is_available()
    assert torch.equal(example["cache"][3][1, 100 - 64], example["inputs"][3][0, 0])
    allocated = re.findall(r"= empty_strided_\w+\(\((.*?)\)", "".join(codes))
    assert not [shape for shape in allocated if shape.endswith("576")]
    assert "kdtr.kv_compact" in "".join(codes)


def test_the_lowest_torch_runs_it_too():
    lowest = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    path = os.pathsep.join(map(str, [installed_apart(f"torch=={lowest}.0"), ROOT]))
    tests = "readmes_example or (cpu and (list_of_layers or one_trace))"
    command = sys.executable, "-m", "pytest", "-q", __file__, "-k", tests
    subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}, check=True
    )
