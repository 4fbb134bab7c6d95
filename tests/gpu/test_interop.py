"""Torch tensors, DLPack, streams and graphs."""

import gc

import numpy as np
import pytest
from device import Foreign, assert_exact, fetch, golden, tensors

from kdtr import InputError, gpu
from kdtr.bench.workload import upload

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

BUSY_CYCLES = 200_000_000  # about a tenth of a second


@pytest.fixture
def step():
    return golden("greedy_step/batch16")


@pytest.fixture
def pruned(step):
    """A step with a score floor, and the same with tables that leave much smaller trees."""
    inputs = step.inputs | {"min_score": np.array(-30, np.float32)}
    poorer = inputs | {"top_log_probs": inputs["top_log_probs"] - np.float32(14)}
    large, small = (step.op.golden("", "", each) for each in (inputs, poorer))
    assert (small.outputs["num_nodes"] < large.outputs["num_nodes"]).any()
    return large, small


def test_torch_in_and_out(cupy, torch, step):
    arguments = tensors(step.inputs)
    assert isinstance(gpu.greedy_step(**arguments).tokens, cupy.ndarray)
    out = {name: torch.from_numpy(np.full_like(a, 77)).cuda() for name, a in step.outputs.items()}
    assert gpu.greedy_step(**arguments, out=out).tokens is out["tokens"]
    assert_exact(step, {name: value.cpu().numpy() for name, value in out.items()})


def test_a_cpu_tensor_is_refused(torch, step):
    arguments = tensors(step.inputs)
    with pytest.raises(InputError, match="root_token is in host memory"):
        gpu.greedy_step(**arguments | {"root_token": arguments["root_token"].cpu()})


def test_dlpack_in_and_out(cupy, step):
    arguments = upload(step.inputs)
    foreign = {k: Foreign(v) for k, v in arguments.items() if isinstance(v, cupy.ndarray)}
    tokens = cupy.empty_like(arguments["target_predict"])
    out = {"tokens": Foreign(tokens)}
    assert gpu.greedy_step(**arguments | foreign, out=out).tokens is out["tokens"]
    assert (tokens.get() == step.outputs["tokens"]).all()


def test_arrays_on_two_devices_are_refused(step):
    arguments = upload(step.inputs)
    with pytest.raises(InputError, match="root_token is on device 1, but top_log_probs on 0"):
        gpu.greedy_step(**arguments | {"root_token": Foreign(arguments["root_token"], 1)})


@pytest.mark.parametrize("form", ["current", "torch", "cupy", "handle"])
def test_the_kernels_queue_on_the_stream_without_waiting(cupy, torch, step, form):
    arguments = tensors(step.inputs)
    gpu.greedy_step(**arguments)
    table = arguments["top_log_probs"].clone()
    arguments["top_log_probs"].zero_()
    cupy_stream = cupy.cuda.Stream(non_blocking=True)
    stream = torch.cuda.ExternalStream(cupy_stream.ptr)
    torch.cuda.synchronize()

    # The table is only right after a long wait on this stream, so any other would read zeros.
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        arguments["top_log_probs"].copy_(table)
    with torch.cuda.stream(stream if form == "current" else None):
        given = {"current": None, "torch": stream, "cupy": cupy_stream, "handle": cupy_stream.ptr}
        result = gpu.greedy_step(**arguments, stream=given[form])
    assert not stream.query()
    stream.synchronize()
    assert_exact(step, fetch(result))


LATE_COPY = """
extern "C" __global__ void late_copy(const char* from, char* to, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long end = clock64() + 20000000; clock64() < end;) {}
  for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}
"""


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("tree_build/default", "top_log_probs"),
        ("tree_build/max-budget", "top_log_probs"),
        ("verify_attn_mla/default", "num_nodes"),
        ("verify_attn_gqa/default", "num_nodes"),
    ],
)
def test_a_kernel_that_starts_early_still_waits_for_its_inputs(cupy, case, name):
    """The kernel before it lets it start at once, and only writes `name` much later."""
    expected = golden(case)
    function, arguments = getattr(gpu, expected.op.name), upload(expected.inputs)
    right, given = arguments[name], cupy.zeros_like(arguments[name])
    with cupy.cuda.Stream():
        out = function(**arguments | {name: given})
        cupy.RawKernel(LATE_COPY, "late_copy")((1,), (256,), (right, given, np.int32(right.nbytes)))
        function(**arguments | {name: given}, out=out)
        assert_exact(expected, fetch(out))


def test_a_cupy_graph_replays_new_contents(cupy, pruned):
    arguments = upload(pruned[0].inputs)
    with cupy.cuda.Stream() as stream:
        out = gpu.greedy_step(**arguments)
        stream.begin_capture()
        gpu.greedy_step(**arguments, out=out)
        graph = stream.end_capture()
        for each in (*pruned, *pruned):
            arguments["top_log_probs"].set(each.inputs["top_log_probs"])
            graph.launch(stream)
            assert_exact(each, fetch(out))


def test_a_torch_graph_may_allocate_and_keeps_what_it_allocated(cupy, torch, pruned):
    arguments = tensors(pruned[0].inputs)
    cupy.get_default_memory_pool().free_all_blocks()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dropped = gpu.greedy_step(**arguments).tokens.data.ptr
        gc.collect()
        result = gpu.greedy_step(**arguments)
    assert dropped not in [buffer.data.ptr for buffer in vars(result).values()]
    cupy.get_default_memory_pool().free_all_blocks()
    for each in pruned:
        arguments["top_log_probs"].copy_(torch.from_numpy(each.inputs["top_log_probs"].copy()))
        graph.replay()
        torch.cuda.synchronize()
        assert_exact(each, fetch(result))
