"""One op at one shape, and its measurement."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from kdtr import gpu
from kdtr.bench.timing import graph_microseconds
from kdtr.errors import KdtrError
from kdtr.fixtures.op import Arrays, Golden, keywords
from kdtr.fixtures.registry import OPS
from kdtr.gpu.runtime.device import load_cupy
from kdtr.spec.op import FP8_TYPES
from kdtr.spec.values import HostArray, to_numpy

Arguments = dict[str, Any]
"""An op's keyword arguments, with its arrays on the device."""


def upload(inputs: Arrays) -> Arguments:
    """Copy to the device. Each array gets an allocation of its own."""
    return {
        name: _on_device(value) if isinstance(value, np.ndarray) else value
        for name, value in keywords(inputs).items()
    }


def _on_device(array: HostArray) -> Any:
    """CuPy has no kernels for fp8, but can view bytes as it."""
    if array.dtype in FP8_TYPES:
        return load_cupy().asarray(array.view(np.uint8)).view(array.dtype)
    return load_cupy().asarray(array)


def download(values: Mapping[str, Any]) -> Arrays:
    """Copy to the host. A list of arrays is stacked."""
    return {name: to_numpy(name, value) for name, value in values.items()}


@dataclass(frozen=True)
class Workload:
    op: str
    shape: Mapping[str, int | str]
    make: Callable[[], Iterable[Arguments]]  # sets of arguments, which the calls take in turn
    operations: int = 0  # with `bytes_moved`, the least that any kernel must do
    bytes_moved: int = 0
    sample: Callable[[Arrays], Arrays] = dict  # cuts inputs and outputs to the part that is checked

    @property
    def label(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.shape.items())


class Benchmark:
    """A workload's arguments on the device."""

    def __init__(self, workload: Workload, most_sets: int | None = None) -> None:
        self.workload = workload
        self._sets = islice(workload.make(), most_sets)
        self.first = next(self._sets)
        self.kernel_outputs: Arrays = {}  # for `inputs`, once the kernel has run

    @cached_property
    def argument_sets(self) -> list[Arguments]:
        return [self.first, *self._sets]

    @cached_property
    def inputs(self) -> Arrays:
        """The first set of arguments, on the host."""
        return OPS[self.workload.op].typed(download(self.first))

    @cached_property
    def golden(self) -> Golden:
        """The reference's answer to the sample of `inputs`."""
        return OPS[self.workload.op].golden("bench", "", self.workload.sample(self.inputs))

    def kernel_microseconds(self, **options: bool) -> float:
        """Time the built-in kernel, once it has given the right answer."""
        return graph_microseconds(self.checked_calls(**options))

    def checked_calls(self, **options: bool) -> list[partial[object]]:
        golden = self.golden  # before an op that works in place has changed its inputs
        calls = self.kernel_calls(**options)
        self.kernel_outputs = download(vars(calls[0].keywords["out"]))
        verdict = golden.op.judge(golden, self.workload.sample(self.kernel_outputs), True)
        if verdict.grade.rank > golden.op.pass_line.rank:
            raise KdtrError(f"{self.workload.op} ({self.workload.label}): {verdict.detail}")
        return calls

    def kernel_calls(self, **options: bool) -> list[partial[object]]:
        """Runs the kernel on each set, and gives the calls that do so again into its outputs."""
        function = partial(getattr(gpu, self.workload.op), **options)
        return [partial(function, **each, out=function(**each)) for each in self.argument_sets]


def device_name() -> str:
    cuda = load_cupy().cuda
    return str(cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode())
