"""`kdtr bench --impl`: rehearsed on the host shim, and with torch, Triton and CuPy on a GPU."""

import json
import subprocess
import sys
from itertools import count

import pytest
from host_shim import ROOT, python

from kdtr.bench.port import farthest, part_of
from kdtr.bench.timing import in_turn
from kdtr.fixtures.registry import OPS

# The shim has no graphs or events. These graphs hold only what a port gives to `enqueue`.
FAKE_TIMING = """
import sys, time, types, cupy, numpy as np
from kdtr.bench import attention, cache, data, registry, roofline, tree
from kdtr.cli import main

class Event:
    def record(self): self.time = time.perf_counter()
    def synchronize(self): pass

def end_capture(self):
    work, cupy.Stream.work = cupy.Stream.work, None
    return types.SimpleNamespace(launch=lambda: [each() for each in work[:1]])

cupy.Stream.work, cupy.Stream.end_capture = None, end_capture
cupy.Stream.begin_capture = lambda self: setattr(cupy.Stream, "work", [])
cupy.enqueue = lambda work: work() if cupy.Stream.work is None else cupy.Stream.work.append(work)
cupy.cuda.Event, cupy.cuda.get_elapsed_time = Event, lambda a, b: 1000 * (b.time - a.time)
cupy.cuda.runtime.getDeviceProperties = lambda device: {"name": b"shim"}
cupy.stack = lambda arrays: cupy.asarray(np.stack(arrays))
cupy.resize = lambda *arguments: cupy.asarray(np.resize(*arguments))
roofline.peak_bytes, roofline.peak_operations = lambda: 1e3, lambda: 1e9
sys.modules["kdtr.bench.timing"].MIN_CALLS_IN_A_GRAPH = data.ROTATION_BYTES = 2
"""
REHEARSAL = f"""{FAKE_TIMING}
cache.TENSORS = cache.ARGUMENT_SETS = 2
registry.WORKLOADS[:] = *cache.WORKLOADS, attention.gqa(2, 5, 9, (4, 2, 64, 64))
for name in sys.argv[2:]:
    flags = "--impl", f"{{sys.argv[1]}}/{{name}}.py", "--json", f"{{sys.argv[1]}}/{{name}}.json"
    try:
        main(["bench", *flags])
    except SystemExit as exit:
        print(name, "exited with", exit.code)
"""
# On the host, `kdtr.torch` runs the references, whose bits are not the kernels'.
SWEEP = f"""{FAKE_TIMING}
from benchmarks import families, sweep, sweep_rows, torch_timing
sweep.require_gpu, sweep.same_bits = lambda: "shim", lambda a, b: a.shape == b.shape
torch_timing._graph = lambda calls: types.SimpleNamespace(replay=lambda: None)
sweep.LEAST_CALLS = sweep.STEP_SETS = 1
sweep_rows.SIZES, sweep_rows.RANKS, sweep_rows.LAYERS = [(2, 17, 70)], [2], 2
sweep_rows.MASKS, families.STEPS = [(2, 17, 300, 64)], dict(a=(2000, 2, 2))
families.RECURRENT = dict(a=families.Recurrent(2, 2, 64, 64, channel_g=True))
layer = families.Attention(4, 2, 64, window=32, softcap=2, sinks=0)
families.ATTENTION = dict(a=layer, same=layer, odd=layer._replace(size=20))
mask = sweep.gpu.layouts.flashinfer_mask
sweep.gpu.layouts.flashinfer_mask = lambda **given: mask(**given | dict(window=None))
parts = "masks", "attention", "recurrent", "steps", "cache"
sweep.main(["--json", sys.argv[1], *("--part=" + part for part in parts)])
"""
SHIM_PORT = """
import cupy
from kdtr import gpu
from kdtr.porting import Unsupported
KDTR_ARRAYS = "cupy"

def kv_compact(**a):
    work = lambda: gpu.kv_compact(**a)
    {}

def verify_attn_gqa(out, **a):
    def work():
        gpu.verify_attn_gqa(**a, out=out)
        {}
    {}
"""
SHIM_PORTS = {  # how it launches, and a fault; then the status, and each op's grade and detail
    "sound": ("cupy.enqueue(work)", "", 0, ("exact", ""), ("exact", "")),
    "escaping": ("work()", "", 0, *[("exact", "not all on the current stream")] * 2),
    "syncing": ("assert cupy.Stream.work is None; work()", "", 0, *[("exact", "Assertion")] * 2),
    "idle": ("pass", "", 1, ("wrong", ""), ("wrong", "")),
    "one_head": (
        "cupy.enqueue(work)",
        'out["output"][0, :, 1] = 0',
        *(1, ("exact", ""), ("wrong", "index 0 of B, index 1 of H")),
    ),
    "raising": ("1 / 0", "", 1, *[("error", "ZeroDivisionError")] * 2),
    "exiting": ("raise SystemExit", "", 1, *[("error", "SystemExit")] * 2),
    "declining": ("raise Unsupported('too small')", "", 2, *[("skipped", "too small")] * 2),
}


@pytest.mark.slow
def test_only_a_right_answer_gets_a_time_and_only_a_whole_graph_is_replayed(tmp_path):
    for name, (launch, fault, *_) in SHIM_PORTS.items():
        (tmp_path / f"{name}.py").write_text(SHIM_PORT.format(launch, fault, launch))
    (tmp_path / "host.py").write_text("def tree_build(): pass")
    done = python("-c", REHEARSAL, tmp_path, *SHIM_PORTS, "host", "absent")
    assert done.returncode == 0, done.stderr
    assert "host.py takes arrays on the host" in done.stderr
    assert "absent.py could not start: there is no file" in done.stderr
    for name, (_, _, status, *expected) in SHIM_PORTS.items():
        assert f"{name} exited with {status}" in done.stdout, done.stdout
        rows = json.loads((tmp_path / f"{name}.json").read_text())["timings"]
        for row, (grade, detail) in zip(rows, expected, strict=True):
            port, is_timed = row["port"], grade == "exact"
            assert port["grade"] == grade, (name, port)
            assert detail in port["detail"], (name, port)
            assert bool(port["microseconds"]) == is_timed
            assert bool(port["kernel_eager_microseconds"]) == bool(is_timed and detail)
            assert row["roofline_microseconds"] > 0


@pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
def test_the_slice_with_a_wrong_value_can_be_judged_alone(op):
    golden = op.generate(next(case for case in op.cases() if case.name == "default"), 0)
    name, right = next(iter(golden.outputs.items()))
    wrong = right.copy()
    wrong.flat[0] = 99
    (place,) = farthest(op, {name: wrong}, {name: right})
    assert 99 in part_of(op, {name: wrong}, place)[name]
    inputs, outputs = (part_of(op, each, place) for each in (golden.inputs, golden.outputs))
    assert op.judge(op.golden("part", "", inputs), outputs, False).grade.rank <= op.pass_line.rank


GPU_PORT = """
import cupy, torch, triton, triton.language as tl
from kdtr import gpu
KDTR_ARRAYS = "{}"
side = torch.cuda.Stream()

@triton.jit
def argmax(logits, picks, V, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    best = float("-inf")
    at = 0
    for start in range(0, V, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        block = tl.load(logits + row.to(tl.int64) * V + ids, ids < V, float("-inf")).to(tl.float32)
        top = tl.max(block, 0)
        at = tl.where(top > best, start + tl.argmax(block, 0), at)
        best = tl.maximum(best, top)
    tl.store(picks + row, at)

def by_triton(logits, unwritten=0):
    picks = logits.new_zeros(logits.shape[:2], dtype=torch.int32)
    argmax[(picks.numel() - unwritten,)](logits, picks, logits.shape[2], 4096)
    return picks

def on(stream, logits):
    torch.cuda.synchronize() if not torch.cuda.is_current_stream_capturing() else None
    with torch.cuda.stream(stream):
        return logits.argmax(-1)

def target_pick(logits):
    return dict(target_predict={})
"""
GPU_PORTS = {  # its arrays and its answer; whether a graph holds it, or None if it is wrong
    "torch": ("torch", "torch.inference_mode()(torch.argmax)(logits, -1)", True),
    "triton": ("torch", "by_triton(logits)", True),
    "cupy": ("cupy", "gpu.target_pick(logits).target_predict", True),
    "syncing": ("torch", "logits.argmax(-1).cpu().cuda()", False),
    "default-stream": ("torch", "on(torch.cuda.default_stream(), logits)", False),
    "own-stream": ("torch", "on(side, logits)", False),
    "short-grid": ("torch", "by_triton(logits, 1)", None),
}


def bench(tmp_path, status, *flags):
    command = [sys.executable, "-m", "kdtr", "bench", *flags, "--json", tmp_path / "bench.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == status
    return json.loads((tmp_path / "bench.json").read_text())["timings"]


@pytest.fixture
def torch():
    """By its name, it deselects a test where torch has no CUDA."""


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("name", GPU_PORTS)
def test_ports_on_a_gpu(tmp_path, torch, name):
    arrays, answer, in_graph = GPU_PORTS[name]
    (port := tmp_path / "port.py").write_text(GPU_PORT.format(arrays, answer))
    rows = bench(tmp_path, int(in_graph is None), "--impl", port)
    taken = [row for row in rows if row["port"]["grade"] != "skipped"]
    assert [row["shape"]["batch"] for row in taken] == [1, 8, 64, 12, 12]
    for row in taken:
        if in_graph is None:
            assert (row["port"]["grade"], row["port"]["microseconds"]) == ("wrong", None)
        else:
            # An empty graph would beat the roofline by far.
            assert row["port"]["microseconds"] > row["roofline_microseconds"] / 2
            assert (row["port"]["kernel_eager_microseconds"] is None) == in_graph


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize(
    ("op", "arrays"),
    [
        *((op, "torch") for op in ("verify_attn_mla", "kv_compact", "tree_sample")),
        *((op, "cupy") for op in ("verify_conv", "commit_conv")),
    ],
)
def test_the_kernels_are_timed_as_a_port(tmp_path, torch, op, arrays):
    port = tmp_path / "port.py"
    port.write_text(f"from kdtr.gpu import {op}\nKDTR_ARRAYS = {arrays!r}")
    for row in bench(tmp_path, 0, "--impl", port):
        assert row["port"]["microseconds"] > 0
        assert row["port"]["detail"] == ""


def test_no_contender_gains_from_its_place_on_a_gpu_that_slows_down():
    clock = count(100)
    times = in_turn(dict.fromkeys("abcd", lambda: next(clock)), seconds=float("inf"))
    assert max(times.values()) - min(times.values()) < 4


@pytest.mark.slow
def test_the_sweep_flags_general_kernels_and_outlives_a_wrong_answer(tmp_path):
    pytest.importorskip("torch")
    done = python("-c", SWEEP, tmp_path / "sweep.json")
    assert done.returncode == 1
    assert "Timed 11 of 12 shapes" in done.stdout, done.stdout + done.stderr
    _, failed = done.stdout.split("\nFailed\n")
    assert failed.count("batch") == failed.count("flashinfer_mask") == 1
    rows = json.loads((tmp_path / "sweep.json").read_text())["timings"]
    assert [row["models"] for row in rows if row["general"]] == [["odd / 2"]]
