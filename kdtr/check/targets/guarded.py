"""Calls a function on a port's kind of arrays, and watches the memory in and around them."""

import dataclasses
import resource
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.check.targets.base import Fault, TargetError, Unsupported
from kdtr.check.targets.memory import Memory
from kdtr.check.targets.views import FAR_BYTES, Layout
from kdtr.fixtures.compare import first_marked
from kdtr.fixtures.op import Arrays, Op, keywords
from kdtr.spec import Role

# As every byte of a value, this is NaN or huge in any type. 0xFF would make -1, a right answer.
POISON = 0x7F
GUARD_BYTES = 4096
ALIGNMENT = 256
_SPARE_BYTES = 4 << 30  # that a port may hold beside a far block: too few to copy it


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

    def filled(self, arrays: Arrays) -> NDArray[np.uint8]:
        spare = np.full(self.size + ALIGNMENT, POISON, np.uint8)
        block = spare[-spare.ctypes.data % ALIGNMENT :][: self.size]
        for name, value in arrays.items():
            self.view(block, name)[...] = value
        return block

    def changes(self, block: NDArray[np.uint8], constant: Arrays) -> Iterator[int]:
        """The offset of the first changed byte of each guard zone and each of these arrays."""
        end = 0
        for name, span in [*self.spans.items(), ("", slice(self.size, None))]:
            if (changed := block[end : span.start] != POISON).any():
                yield end + int(changed.argmax())
            if name in constant:
                original = constant[name].ravel().view(np.uint8)
                if (at := first_marked(np.not_equal, block[span], original)) is not None:
                    yield span.start + at
            end = span.stop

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
    op: Op,
    function: Callable[..., object],
    inputs: Arrays,
    memory: Memory,
    *,
    out: bool = True,
    layout: str = "",
) -> dict[str, object]:
    """Call `function` with copies of `inputs` in `memory` and, with `out`, poisoned buffers.

    An output that is named as an input is that input, changed in place. Returns what the function
    returns, by name, or else those buffers. Raises `Fault` if any other byte changes.
    With a `layout`, the strided arguments are moved to views for the call, and back after it.
    """
    placed = Layout(op.spec, inputs, layout)
    inputs = placed.inputs
    arrays = {name: value for name, value in inputs.items() if value.ndim}
    writable = {
        name: each for name, each in op.output_layout(inputs).items() if out or name in arrays
    }
    arena = _Arena({name: (value.shape, value.dtype) for name, value in arrays.items()} | writable)
    block = memory.upload(arena.filled(arrays))
    types = {field.name: memory.movable for field in op.inputs if field.role is Role.BYTES}
    views = {name: arena.view(block, name, types.get(name) or memory.dtype) for name in arena.spans}
    pool = _zeros(memory, placed.size) if placed.views else None
    moves = []
    for name, view in placed.views.items():
        dtype = arrays[name].dtype
        home = block[arena.spans[name]].reshape(*arrays[name].shape, dtype.itemsize)
        away = view.of(pool, dtype.itemsize)
        away[...] = home
        moves.append((home, away))
        views[name] = view.of(pool, dtype.itemsize, views[name].dtype)
    arguments = keywords(inputs) | {name: views[name] for name in arrays}
    if out:
        arguments["out"] = {name: views[name] for name in writable if name not in arrays}
    memory.wait()
    is_far = placed.size >= FAR_BYTES
    with _no_copies(placed.size) if is_far and not memory.on_device else nullcontext():
        result = function(**arguments)
    memory.wait()
    for home, away in moves:
        home[...] = away
        away[...] = 0
    if pool is not None and not is_far and pool.any():
        raise Fault(f"wrote between the rows of {' or '.join(placed.views)}")
    after = memory.download(block)

    for offset in arena.changes(after, {n: a for n, a in arrays.items() if n not in writable}):
        raise Fault(arena.describe(offset))
    if result is None and writable:
        result = {name: views[name] for name in writable}
    return {
        name: arena.view(after, name)
        if name in views and value is views[name]
        else placed.gathered(name, value)
        for name, value in by_name(op, result).items()
    }


def _zeros(memory: Memory, size: int) -> Any:
    try:
        return memory.zeros(size)
    except (MemoryError, OSError, RuntimeError):  # CuPy's, mmap's and torch's
        raise Unsupported(f"there is no room for {size / 2**30:.0f} GiB") from None


@contextmanager
def _no_copies(size: int) -> Iterator[None]:
    """A port on the host that copied a whole far block could take all of the machine's memory."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (size + _SPARE_BYTES, hard))
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):  # as torch says it
            raise Unsupported("the port copies the whole pool") from None
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def by_name(op: Op, result: Any) -> Mapping[str, object]:
    if isinstance(result, Mapping):
        return result
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return dict(zip(result._fields, result, strict=True))
    entries = ", ".join(f'"{field.name}": ...' for field in op.outputs if not field.optional)
    raise TargetError(
        f"returned {type(result).__name__}, but should return a mapping, dataclass or named tuple, "
        f"such as {{{entries}}}"
    )
