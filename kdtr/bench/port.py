"""Checks and times a user's kernel, on the arguments on which the built-in one is timed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from kdtr.bench.timing import captured, eager_microseconds, graph_microseconds
from kdtr.bench.workload import Arguments, Benchmark
from kdtr.check.conform import judge_reply
from kdtr.check.ports import PortFunction
from kdtr.check.runner import not_taken
from kdtr.check.serve import describe_exception
from kdtr.check.targets.base import TargetError, Unsupported
from kdtr.check.targets.guarded import POISON, by_name
from kdtr.errors import KdtrError
from kdtr.fixtures.coerce import packed
from kdtr.fixtures.op import Arrays, Op, check_shape
from kdtr.fixtures.verdict import Grade, Verdict
from kdtr.gpu.runtime.device import load_cupy
from kdtr.spec.attention import VERIFY_ATTN_GQA, VERIFY_ATTN_MLA
from kdtr.spec.logits import DRAFT_TOPK, TARGET_PICK

# Besides requests and layers: the axis along which an op's results do not depend on each other.
_INDEPENDENT = {
    VERIFY_ATTN_MLA.name: "H",
    VERIFY_ATTN_GQA.name: "H",
    DRAFT_TOPK.name: "D",
    TARGET_PICK.name: "N",
}


@dataclass(frozen=True)
class Timing:
    grade: Grade
    detail: str = ""  # why it has no time, or was not timed in a graph
    microseconds: float | None = None
    # Only if it could not be captured. Both times are then by the wall clock.
    kernel_eager_microseconds: float | None = None


def time_port(benchmark: Benchmark, port: PortFunction, required: Grade) -> Timing:
    """Raises if the port has ruined the CUDA context, in which nothing more can be timed."""
    device = load_cupy().cuda.Device()
    device.synchronize()
    try:
        with _on_one_stream() as stream:
            return _Trial(benchmark, port, required).run(stream)
    except Unsupported as refusal:
        return Timing(Grade.SKIPPED, str(refusal))
    except (Exception, SystemExit) as error:
        detail = describe_exception(error) + port.hint(error)
    try:
        device.synchronize()
    except RuntimeError:
        raise KdtrError(f"{port.op.name} ({benchmark.workload.label}): {detail}") from None
    return Timing(Grade.ERROR, detail)


@cache
def _stream() -> Any:
    """Only one, since torch keeps its free memory and its workspaces by stream."""
    return load_cupy().cuda.Stream()


@contextmanager
def _on_one_stream() -> Iterator[Any]:
    """Makes a stream current for CuPy and for torch, whose current stream Triton launches on.

    It is a blocking stream, so a launch on the default stream fails a capture, and cannot escape.
    """
    torch = sys.modules.get("torch")
    cuda = torch.cuda if torch and torch.cuda.is_available() else None
    with _stream(), cuda.stream(cuda.ExternalStream(_stream().ptr)) if cuda else nullcontext():
        yield _stream()


class _Trial:
    def __init__(self, benchmark: Benchmark, port: PortFunction, required: Grade) -> None:
        self._benchmark, self._port, self._op = benchmark, port, port.op
        self._line = max(required.rank, port.op.pass_line.rank)
        self._cupy, self._inputs = load_cupy(), benchmark.inputs
        given = self._op.spec.options_in(self._inputs)
        if lacks := tuple(name for name in given if name not in port.optional_arguments):
            raise Unsupported(not_taken(self._op, lacks))
        self._function = port.bound(self._inputs)
        self._layout = self._op.output_layout(self._inputs)
        # The first set is a copy, which the port may change, and from which it is checked.
        self._original = {
            name: self._cupy.asarray(np.ascontiguousarray(array).view(np.uint8))
            for name, array in self._inputs.items()
            if array.ndim
        }
        self._bytes = {name: array.copy() for name, array in self._original.items()}
        first = {name: a.view(self._inputs[name].dtype) for name, a in self._bytes.items()}
        sets = benchmark.argument_sets
        self._sets = list(map(self._adopted, [sets[0] | first, *sets[1:]]))
        self._results: list[object] = [None] * len(sets)

    def run(self, stream: Any) -> Timing:
        calls = [partial(self._call, index) for index in range(len(self._sets))]
        for call in calls:  # compiles, tunes and allocates
            call()
        if (verdict := self._judged(calls[0], self._buffers())).grade.rank > self._line:
            return Timing(verdict.grade, verdict.detail)
        try:
            # Work that a graph leaves out would cost no time, so a replay must answer too.
            graph = captured(calls[:1], stream)
            if self._judged(graph.launch, self._answer()).grade.rank > self._line:
                raise TargetError("a replay is wrong, so its work is not all on the current stream")
            return Timing(verdict.grade, "", graph_microseconds(calls, stream))
        except Exception as error:
            why = describe_exception(error).partition("\n")[0]
        ours = eager_microseconds(self._benchmark.kernel_calls())
        return Timing(verdict.grade, why, eager_microseconds(calls), ours)

    def _adopted(self, arguments: Arguments) -> Arguments:
        """The same memory, as the port's kind of array. As in `check`, a cache is one array."""
        memory = self._port.memory

        def adopt(array: Any) -> Any:
            array = self._cupy.stack(array) if isinstance(array, list) else array
            return memory.adopt(array.view(np.uint8)).view(memory.dtype(array.dtype))

        adopted = {n: adopt(a) if n in self._original else a for n, a in arguments.items()}
        if self._port.takes_out:
            new = {name: each for name, each in self._layout.items() if name not in arguments}
            adopted["out"] = {name: adopt(self._cupy.empty(*each)) for name, each in new.items()}
        return adopted

    def _call(self, index: int) -> None:
        """Keeps the result, so that each set writes to memory of its own, as with `out`."""
        self._results[index] = self._function(**self._sets[index])

    def _buffers(self) -> dict[str, Any]:
        first = self._sets[0]
        return {n: first[n] for n in self._layout if n in first} | dict(first.get("out", {}))

    def _answer(self) -> dict[str, Any]:
        result = self._results[0]
        named = by_name(self._op, self._buffers() if result is None else result)
        return {name: named[name] for name in self._layout if named.get(name) is not None}

    def _judged(self, call: Callable[[], object], stale: dict[str, Any]) -> Verdict:
        """The verdict on a call that finds the first set's inputs, and poison in `stale`."""
        wait = self._cupy.cuda.Device().synchronize
        wait()
        torch = sys.modules.get("torch")  # which guards some tensors from a change in other modes
        with torch.inference_mode() if torch else nullcontext():
            for array in stale.values():
                array[...] = POISON
        for name, array in self._bytes.items():
            array[...] = self._original[name]
        wait()
        call()
        wait()
        reply = self._port.reply(self._inputs, self._answer())
        for field in (f.settled(self._inputs) for f in self._op.outputs if f.name in reply):
            shape = self._layout[field.name][0]
            reply[field.name] = packed(field, reply[field.name], shape)
            check_shape(field.name, reply[field.name], field, shape)
        return max(self._verdicts(reply), key=lambda verdict: verdict.grade.rank)

    def _verdicts(self, reply: Arrays) -> Iterator[Verdict]:
        """On the workload's sample, and on the part that is farthest from the built-in kernel's.

        The reference would take minutes over the whole.
        """
        sample, ours = self._benchmark.workload.sample, self._benchmark.kernel_outputs
        yield judge_reply(self._benchmark.golden, sample(reply), False)[0]
        for place in farthest(self._op, reply, ours) if sample is not dict else ():
            inputs, answer = (part_of(self._op, each, place) for each in (self._inputs, reply))
            verdict = judge_reply(self._op.golden("bench", "", inputs), answer, False)[0]
            where = ", ".join(f"index {index} of {axis}" for axis, (index, _) in place.items())
            yield Verdict(verdict.grade, f"in the slice at {where}: {verdict.detail}")


Place = dict[str, tuple[int, int]]
"""For some axes, an index and the axis's size."""


@np.errstate(invalid="ignore", over="ignore")
def farthest(op: Op, theirs: Arrays, ours: Arrays) -> Iterator[Place]:
    """For each output that differs: where it differs most."""
    independent = op.spec.batch, "layers", _INDEPENDENT.get(op.name)
    for field in (each for each in op.outputs if each.name in theirs):
        got, want = theirs[field.name], ours[field.name]
        if (differs := got != want).any():
            gaps = np.where(differs, abs(got.astype(np.float32) - want.astype(np.float32)), -1)
            at = np.unravel_index(gaps.argmax(), gaps.shape)  # a NaN counts as the largest
            axes = zip(field.axes.split(), at, gaps.shape, strict=False)
            yield {axis: (int(index), size) for axis, index, size in axes if axis in independent}


def part_of(op: Op, arrays: Arrays, place: Place) -> Arrays:
    """Cuts each of the place's axes to its one index."""
    axes, part = {f.name: f.axes.split() for f in (*op.inputs, *op.outputs)}, {}
    for name, array in arrays.items():
        for position, axis in enumerate(axes[name]):
            # A query head reads the key head that lies as far along its own axis.
            if found := place.get("H" if axis == "H_kv" else axis):
                array = array.take([found[0] * array.shape[position] // found[1]], position)
        part[name] = array
    return part
