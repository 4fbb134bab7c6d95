"""A call's arrays on the device. All are checked first, so a refused call launches nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import ArrayView, device_of, require_alignment, require_rows, view
from kdtr.gpu.runtime.device import is_torch, load_cupy
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, Struct, filled
from kdtr.gpu.runtime.memory import allocate, scratch
from kdtr.gpu.runtime.streams import resolve_stream
from kdtr.spec import Call, Field, OpSpec, Role
from kdtr.spec.engine import engine_spec
from kdtr.spec.values import bind_axes, integer

Result = TypeVar("Result")

VECTOR_BYTES = 16  # the widest load or store
_SCALAR_TYPES = {"int": np.int32, "u32": np.uint32, "float": np.float32, "double": np.float64}


def _out_buffers(spec: OpSpec, out: object) -> dict[str, Any]:
    names = [field.name for field in spec.outputs]
    if out is None:
        return {}
    if isinstance(out, Mapping):
        if stray := ", ".join(sorted(str(name) for name in out if name not in names)):
            raise InputError(f"out names {stray}, but the outputs are {', '.join(names)}")
        return dict(out)
    if dataclasses.is_dataclass(out):  # it may have more fields: a Step can serve as a Tree
        return {name: buffer for name, buffer in vars(out).items() if name in names}
    raise InputError(
        f"out must be an earlier result or a mapping of names to buffers, not {type(out).__name__}"
    )


class Plan(Call):
    """Holds a launcher's arguments to its spec, and gives each output a buffer.

    `arguments` may also have `out`, `stream` and `workspace`. `plan[name]` is an `ArrayView`.
    """

    on_gpu = True

    def __init__(self, spec: OpSpec, arguments: Mapping[str, Any]) -> None:
        load_cupy()
        spec = engine_spec(spec, arguments)
        self.allocated = False  # whether an output needed a new buffer
        self.scratch: Any = None  # the workspace, if kdtr supplies it
        out = _out_buffers(spec, arguments.get("out"))
        self._workspace = arguments.get("workspace")
        self._allocate_scratch = getattr(arguments.get("out"), "allocate_scratch", None)
        given = {
            label: array
            for field in spec.inputs
            if field.axes
            for label, array, _ in field.parts(arguments.get(field.name))
        }
        given |= {f"out[{name!r}]": out[name] for name in out if name not in arguments}
        given["workspace"] = self._workspace
        given = {label: array for label, array in given.items() if array is not None}
        self._first = next(iter(given), "")
        self.device = device_of(self._first, given[self._first]) if given else 0
        self.uses_torch = any(is_torch(array, "Tensor") for array in given.values())
        self.stream = resolve_stream(arguments.get("stream"), self.device, self.uses_torch)

        super().__init__(spec, arguments)
        self.int64: set[str] = set()  # the arguments that came as int64 in place of int32
        for field in spec.inputs:
            self.check_input(field)
        self.outputs = {
            field.name: self._output(field, out.get(field.name), arguments.get(field.name))
            for field in spec.outputs
        }

    def array(self, field: Field | None, label: str, value: Any) -> ArrayView:
        if (device := device_of(label, value)) != self.device:
            raise InputError(f"{label} is on device {device}, but {self._first} on {self.device}")
        return view(label, value, self.device, self.stream)

    def check_input(self, field: Field) -> None:
        for label, array in self.arrays.get(field.name, {}).items():
            if array.dtype == "int64" and field.type_names == ("int32",):
                self.int64.add(field.name)
            else:
                self.check_type(field, label, array)
            if field.role is not Role.BYTES:
                require_rows(label, array, strided=field.strided or bool(field.indexes))

    def _output(self, field: Field, buffer: Any, argument: Any) -> Any:
        name, label = field.name, f"out[{field.name!r}]"
        if name in self.arrays:
            if buffer is not None and buffer is not argument:
                raise InputError(f"{name} changes in place, so out can only give {name} itself")
            return argument
        shape = self.shape(field)
        if buffer is None:
            self.allocated = True
            buffer = allocate(shape, self.type_name(field), self.device, self.stream)
            array = view(label, buffer, self.device, self.stream)
        else:
            array = self.array(field, label, buffer)
            self.check_type(field, label, array)
            bind_axes(self.sizes, label, array.shape, field.axes)
            require_rows(label, array)
            self._refuse_overlap(label, array)
        self.values[name], self.arrays[name] = array, {name: array}
        return buffer

    def workspace(self, size: int) -> int:
        """The address of `size` bytes of scratch memory: the argument `workspace`, if given."""
        if self._workspace is None and self._allocate_scratch:
            self._workspace = self._allocate_scratch(size)
        elif self._workspace is None:
            self._workspace = self.scratch = scratch(size, self.device, self.stream)
        array = self.array(None, "workspace", self._workspace)
        require_rows("workspace", array)
        if array.nbytes < size:
            raise InputError(f"workspace has {array.nbytes} bytes, but this call needs {size}")
        require_alignment("workspace", array, VECTOR_BYTES)
        self._refuse_overlap("workspace", array)
        return array.pointer

    def own_workspace(self, size: int) -> None:
        """Give the plan scratch memory that lasts as long as it does."""
        self._workspace = allocate((size,), "uint8", self.device, self.stream)

    def launch(
        self, kernel: Kernel, grid: tuple[int, ...], threads: int, /, **given: Any
    ) -> Launch:
        """Each of the kernel's parameters gets the value of its name in `given`, or in this call.

        A kernel must declare an integer argument by `INTS`.
        """
        arguments = []
        for name, c_type in kernel.parameters.items():
            value = self._value(name, given)
            if not isinstance(value, np.ndarray):  # a struct
                value = np.array(value, np.uint64 if "*" in c_type else _SCALAR_TYPES[c_type])
            arguments.append(value)
        return Launch(kernel.with_int64(self.int64), grid, threads, tuple(arguments))

    def struct(self, struct: np.dtype[np.void], /, **given: Any) -> Struct:
        """Likewise for the members of a `c_struct`."""
        return filled(struct, **{name: self._value(name, given) for name in struct.names or ()})

    def _value(self, name: str, given: Mapping[str, Any]) -> Any:
        """An option that was left out is 0."""
        if name in given:
            return given[name]
        if name not in self.values or name in self.spec.derived:
            return self.size(name)
        return self.address(name) if isinstance(self[name], ArrayView | None) else self[name]

    def address(self, name: str) -> int:
        """An array's address, or 0 if this call has no such array."""
        array = self.values.get(name)
        return 0 if array is None else int(array.pointer)

    def size(self, axis: str) -> int:
        """For a kernel's `int`."""
        return integer(axis, self.sizes[axis])

    def result(self, result_type: type[Result]) -> Result:
        """The outputs that the dataclass `result_type` names."""
        fields = dataclasses.fields(result_type)  # type: ignore[arg-type]
        return result_type(*(self.outputs[field.name] for field in fields))

    def _refuse_overlap(self, label: str, array: ArrayView) -> None:
        start, end = array.pointer, array.pointer + array.nbytes
        for arrays in self.arrays.values():
            for name, other in arrays.items():
                overlap = max(start, other.pointer) < min(end, other.pointer + other.nbytes)
                if overlap and other.contiguous_from(0):  # a strided view has gaps to use
                    raise InputError(f"{label} overlaps {name} in memory")
