"""A call's arrays and launches. Everything is checked first, so a refused call launches nothing."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from kdtr.arguments import bind_axes
from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import (
    DeviceArray,
    device_of,
    require_alignment,
    require_rows,
    require_type,
    view,
)
from kdtr.gpu.runtime.device import allocate, is_torch, load_cupy, resolve_stream, scratch
from kdtr.gpu.runtime.kernel import Launch, launch_all

Result = TypeVar("Result")

# torch has few operations on uint32, so masks may hold the same bits as int32.
_SAME_BITS = {"uint32": ("uint32", "int32")}
VECTOR_BYTES = 16  # the widest load or store


def pointer(array: DeviceArray | None) -> np.uint64:
    """`array` as a kernel argument; null for one that was left out."""
    return np.uint64(0 if array is None else array.pointer)


def out_buffers(out: object) -> Mapping[str, Any]:
    if out is None:
        return {}
    if isinstance(out, Mapping):
        return out
    if dataclasses.is_dataclass(out):
        return vars(out)
    raise InputError(
        f"out must be an earlier result or a mapping of names to buffers, not {type(out).__name__}"
    )


class Plan:
    """Collects the launches of one or more ops on the same device."""

    def __init__(self, arrays: Mapping[str, Any], out: object, stream: object) -> None:
        """`arrays` holds the call's array arguments by name, with None for those left out."""
        load_cupy()
        self._out = out_buffers(out)
        # A mapping's stray name is a typo, whereas a Step may well be reused as a Tree.
        self._stray = set(out) if isinstance(out, Mapping) else set()
        self._arrays = dict(arrays)
        given = {name: value for name, value in arrays.items() if value is not None}
        given.update((f"out[{name!r}]", buffer) for name, buffer in self._out.items())
        devices = {name: device_of(name, value) for name, value in given.items()}
        self.device = next(iter(devices.values()), 0)
        for name, device in devices.items():
            if device != self.device:
                first = next(iter(devices))
                raise InputError(f"{name} is on device {device}, but {first} on {self.device}")
        self.uses_torch = any(is_torch(value, "Tensor") for value in given.values())
        self.stream = resolve_stream(stream, self.device, self.uses_torch)
        self.sizes: dict[str, int] = {}
        self.launches: list[Launch] = []
        self._views: dict[str, DeviceArray] = {}

    def dtype(self, name: str, allowed: Collection[str] = ()) -> str:
        """An argument's type, which must be one of `allowed` if there are any."""
        if allowed:
            require_type(name, self.view(name), allowed)
        return self.view(name).dtype

    def input(self, name: str, dtype: str, axes: str, *, strided: bool = False) -> DeviceArray:
        """The argument, or the output of an earlier op in this plan, that has this name.

        Of a `strided` one, only the last axis must be contiguous.
        """
        return self._checked(name, self.view(name), dtype, axes, strided)

    def optional(self, name: str, dtype: str, axes: str) -> DeviceArray | None:
        return None if self._arrays[name] is None else self.input(name, dtype, axes)

    def output(self, name: str, dtype: str, axes: str) -> DeviceArray:
        """The buffer that `out` gives for `name`, or else a new one."""
        self._stray.discard(name)
        label = f"out[{name!r}]"
        buffer = self._out.get(name)
        if buffer is None:
            shape = tuple(self.sizes[axis] for axis in axes.split())
            buffer = allocate(shape, dtype, self.device, self.stream)
        array = self._checked(label, view(label, buffer, self.stream), dtype, axes)
        if name in self._out:
            self._refuse_overlap(label, array)
        self._arrays[name], self._views[name] = buffer, array
        return array

    def workspace(self, size: int) -> DeviceArray:
        """At least `size` bytes of scratch memory: the argument `workspace`, if there is one."""
        buffer = self._arrays["workspace"]
        if buffer is None:
            buffer = scratch(size, self.device, self.stream)
        array = view("workspace", buffer, self.stream)
        require_rows("workspace", array)
        self._views.pop("workspace", None)  # an earlier op of this plan may have used it
        if array.nbytes < size:
            raise InputError(f"workspace has {array.nbytes} bytes, but this call needs {size}")
        require_alignment("workspace", array, VECTOR_BYTES)
        self._refuse_overlap("workspace", array)
        self._views["workspace"] = array
        return array

    def own_workspace(self, size: int) -> None:
        """Give the plan scratch memory that lasts as long as it does."""
        self._arrays["workspace"] = allocate((size,), "uint8", self.device, self.stream)

    def result(self, result_type: type[Result]) -> Result:
        """The outputs that the dataclass `result_type` names."""
        names = [field.name for field in dataclasses.fields(result_type)]  # type: ignore[arg-type]
        if self._stray:
            stray = ", ".join(sorted(map(str, self._stray)))
            raise InputError(f"out names {stray}, but the outputs are {', '.join(names)}")
        return result_type(*(self._arrays[name] for name in names))

    def run(self, result_type: type[Result]) -> Result:
        result = self.result(result_type)
        launch_all(self.launches, self.device, self.stream)
        return result

    def view(self, name: str) -> DeviceArray:
        if name not in self._views:
            if self._arrays[name] is None:
                raise InputError(f"{name} must be a device array, not None")
            self._views[name] = view(name, self._arrays[name], self.stream)
        return self._views[name]

    def _checked(
        self, name: str, array: DeviceArray, dtype: str, axes: str, strided: bool = False
    ) -> DeviceArray:
        require_type(name, array, _SAME_BITS.get(dtype, (dtype,)))
        bind_axes(self.sizes, name, array.shape, axes)
        require_rows(name, array, strided=strided)
        return array

    def _refuse_overlap(self, label: str, array: DeviceArray) -> None:
        start, end = array.pointer, array.pointer + array.nbytes
        for name, other in self._views.items():
            overlap = max(start, other.pointer) < min(end, other.pointer + other.nbytes)
            if overlap and other.contiguous_from(0):  # a strided view has gaps for others to use
                raise InputError(f"{label} overlaps {name} in memory")
