"""Calls a function on device arrays, and watches what it does to the memory around them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.check.targets.base import Fault
from kdtr.fixtures.op import Arrays, Op
from kdtr.gpu.runtime import load_cupy

# Repeated, this is NaN or huge in every real type and no plausible integer; -1 is a right answer.
POISON = 0x7F
GUARD_BYTES = 4096
ALIGNMENT = 256


class _Arena:
    """Arrays in one poisoned block with a guard zone between them, so that one copy moves all."""

    def __init__(self, layouts: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> None:
        self._layouts = layouts
        self.spans: dict[str, slice] = {}
        end = 0
        for name, (shape, dtype) in layouts.items():
            start = (end + GUARD_BYTES + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
            end = start + int(np.prod(shape)) * dtype.itemsize
            self.spans[name] = slice(start, end)
        self.size = end + GUARD_BYTES

    def view(self, block: Any, name: str) -> Any:
        shape, dtype = self._layouts[name]
        return block[self.spans[name]].view(dtype).reshape(shape)

    def describe(self, offset: int) -> str:
        """Words a forbidden write at byte `offset`."""
        name, span = min(
            self.spans.items(), key=lambda item: max(item[1].start - offset, offset - item[1].stop)
        )
        if offset < span.start:
            return f"wrote into the guard zone, {span.start - offset} bytes before {name}"
        if offset >= span.stop:
            return f"wrote into the guard zone, {offset - span.stop} bytes past the end of {name}"
        shape, dtype = self._layouts[name]
        index = np.unravel_index((offset - span.start) // dtype.itemsize, shape)
        return f"changed its input {name}{[int(i) for i in index]}"


def call_guarded(op: Op, function: Callable[..., object], arguments: dict[str, Any]) -> Arrays:
    """Call `function` with device copies of `arguments` and poisoned `out=` buffers.

    Raises `Fault` if any byte outside those buffers changes.
    """
    cupy = load_cupy()
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    outputs = op.output_layout({name: np.asarray(value) for name, value in arguments.items()})
    arena = _Arena({name: (value.shape, value.dtype) for name, value in arrays.items()} | outputs)
    before: NDArray[np.uint8] = np.full(arena.size, POISON, np.uint8)
    for name, value in arrays.items():
        arena.view(before, name)[...] = value

    block = cupy.asarray(before)
    on_device = {name: arena.view(block, name) for name in arrays}
    function(**arguments | on_device, out={name: arena.view(block, name) for name in outputs})
    after = block.get()

    changed = before != after
    for name in outputs:
        changed[arena.spans[name]] = False
    if changed.any():
        raise Fault(arena.describe(int(changed.argmax())))
    return {name: arena.view(after, name) for name in outputs}
