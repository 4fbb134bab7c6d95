"""Calls a function on a port's kind of arrays, and watches the memory in and around them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.check.targets.base import Fault, TargetError
from kdtr.check.targets.memory import Memory
from kdtr.fixtures.op import Arrays, Op, keywords
from kdtr.spec import Role

# As every byte of a value, this is NaN or huge in any type. 0xFF would make -1, a right answer.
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

    def view(self, block: Any, name: str, typed: Callable[[Any], Any] = np.dtype) -> Any:
        shape, dtype = self._layouts[name]
        return block[self.spans[name]].view(typed(dtype)).reshape(shape)

    def describe(self, offset: int) -> str:
        """Describes a forbidden write at byte `offset`."""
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


def call_guarded(
    op: Op, function: Callable[..., object], inputs: Arrays, memory: Memory, *, out: bool = True
) -> dict[str, object]:
    """Call `function` with copies of `inputs` in `memory` and, with `out`, poisoned buffers.

    An output that is named as an input is that input, changed in place. Returns what the function
    returns, by name, or else those buffers. Raises `Fault` if any other byte changes.
    """
    arrays = {name: value for name, value in inputs.items() if value.ndim}
    writable = {
        name: layout for name, layout in op.output_layout(inputs).items() if out or name in arrays
    }
    arena = _Arena({name: (value.shape, value.dtype) for name, value in arrays.items()} | writable)
    before: NDArray[np.uint8] = np.full(arena.size, POISON, np.uint8)
    for name, value in arrays.items():
        arena.view(before, name)[...] = value

    block = memory.upload(before)
    types = {field.name: memory.movable for field in op.inputs if field.role is Role.BYTES}
    views = {name: arena.view(block, name, types.get(name) or memory.dtype) for name in arena.spans}
    arguments = keywords(inputs) | {name: views[name] for name in arrays}
    if out:
        arguments["out"] = {name: views[name] for name in writable if name not in arrays}
    memory.wait()
    result = function(**arguments)
    memory.wait()
    after = memory.download(block)

    changed = before != after
    for name in writable:
        changed[arena.spans[name]] = False
    if changed.any():
        raise Fault(arena.describe(int(changed.argmax())))
    if result is None and writable:
        result = {name: views[name] for name in writable}
    return {
        name: arena.view(after, name) if name in views and value is views[name] else value
        for name, value in _by_name(result).items()
    }


def _by_name(result: Any) -> Mapping[str, object]:
    if isinstance(result, Mapping):
        return result
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return dict(zip(result._fields, result, strict=True))
    raise TargetError(
        f"returned {type(result).__name__}, but should return a mapping, dataclass or named tuple"
    )
