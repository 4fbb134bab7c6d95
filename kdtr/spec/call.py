"""Holds one call's arguments to an op's spec, with one wording for each error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kdtr.errors import InputError
from kdtr.spec.limits import INT32_MAX
from kdtr.spec.op import Field, Limit, OpSpec, Role
from kdtr.spec.values import HostArray, bind_axes, boolean, integer, is_real, real, refuse, to_numpy


class _Sizes(dict[str, int]):
    """Axes and integer scalars. Each is held to its limit, and derived ones appear when read."""

    def __init__(self, spec: OpSpec, on_gpu: bool) -> None:
        self._spec, self._on_gpu = spec, on_gpu

    def __missing__(self, name: str) -> int:
        return self.add(name, self._spec.derived[name](self))

    def setdefault(self, name: str, size: int, /) -> int:
        return self[name] if name in self or name in self._spec.derived else self.add(name, size)

    def add(self, name: str, value: Any, fits_int32: bool = False) -> int:
        if name in self._spec.limits or fits_int32:
            limit = self._spec.limits.get(name, Limit())
            label = f"{limit.meaning} {name}".strip()
            if self._on_gpu and limit.gpu:
                value = integer(f"{label} on the GPU", value, *limit.gpu)
            value = integer(label, value, limit.low, self.highest(limit))
        self[name] = value
        return self[name]

    def highest(self, limit: Limit) -> int:
        return min(limit.high, self[limit.within]) if limit.within else limit.high


class Call:
    """Arguments whose scalars and shapes fit the spec. `call[name]` is None if one was left out."""

    on_gpu = False

    def __init__(self, spec: OpSpec, arguments: Mapping[str, Any]) -> None:
        self.spec = spec
        self.sizes = _Sizes(spec, self.on_gpu)
        self.values: dict[str, Any] = {}
        self.arrays: dict[str, dict[str, Any]] = {}  # of each field, by their names in errors
        # An option that overrides a derived axis comes before the arrays that have that axis.
        for field in sorted(spec.inputs, key=lambda field: field.name not in spec.derived):
            self.bind(field, arguments.get(field.name))
        for rule in spec.rules:
            rule(self)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def bind(self, field: Field, value: Any) -> None:
        value = field.default if value is None else value
        if value is None:
            if not field.optional:
                raise InputError(f"{field.name} must not be None")
        elif field.axes:
            arrays, parts = {}, field.parts(value)
            if field.layered and isinstance(value, Sequence):
                layers = self.sizes.setdefault(field.axes.split()[0], len(parts))
                if layers != len(parts):
                    raise InputError(f"{field.name} has {len(parts)} layers, not {layers}")
            for label, part, axes in parts:
                arrays[label] = self.array(field, label, part)
                bind_axes(self.sizes, label, arrays[label].shape, axes)
            self.arrays[field.name] = arrays
            value = arrays.get(field.name, value)
        elif "int" in field.type_names[0]:
            value = self.sizes.add(field.name, value, fits_int32=True)
        elif field.type_names[0] == "bool":
            value = boolean(field.name, value)
        else:
            value = real(field.name, value)
        self.values[field.name] = value

    def array(self, field: Field, label: str, value: Any) -> Any:
        """One of an argument's arrays, as something with a `shape` and a `dtype`."""
        return value

    def shape(self, field: Field) -> tuple[int, ...]:
        """An output's shape."""
        if field.name in self.arrays:
            return tuple(self[field.name].shape)
        return tuple(self.sizes[axis] for axis in field.axes.split())

    def type_name(self, field: Field) -> str:
        """An output's type."""
        if not field.typed_by:
            return field.type_names[0]
        return field.type_with(str(next(iter(self.arrays[field.typed_by].values())).dtype))

    def check_type(self, field: Field, label: str, array: Any) -> None:
        """`array` must have one of the field's own types."""
        allowed = (self.type_name(field),) if field.typed_by else field.type_names
        if str(array.dtype) in (np.dtype(each).name for each in field.quantized_types):
            return
        if field.role is not Role.BYTES and str(array.dtype) not in allowed:
            chooser = "" if field.fp8_becomes else field.typed_by
            raise wrong_type(label, array, " or ".join(allowed), chooser)


class HostCall(Call):
    """A reference's arguments, as numpy arrays.

    Integers of any width become the field's type, or int64 if their limit lies past int32's. Real
    numbers stay in the type that they came in.
    """

    def __init__(self, spec: OpSpec, arguments: Mapping[str, Any]) -> None:
        super().__init__(spec, arguments)
        for field in spec.inputs:
            if field.name in self.arrays and field.role is not Role.BYTES:
                arrays = self.arrays[field.name].items()
                parts = {label: self._converted(field, label, array) for label, array in arrays}
                self.values[field.name] = parts.get(field.name, list(parts.values()))

    def array(self, field: Field, label: str, value: Any) -> HostArray:
        if all(output.name != field.name for output in self.spec.outputs):
            return to_numpy(label, value)
        if not isinstance(value, np.ndarray) or not value.flags.writeable:
            raise InputError(f"{label} must be a writable numpy array, as it is changed in place")
        return value

    def padded_outputs(self) -> dict[str, HostArray]:
        """New arrays for the outputs, filled with their padding."""
        return {
            field.name: np.full(
                self.shape(field),
                self[field.padding] if isinstance(field.padding, str) else field.padding,
                self.type_name(field),
            )
            for field in self.spec.outputs
        }

    def _converted(self, field: Field, name: str, array: HostArray) -> HostArray:
        holds_integers = array.dtype.kind in "iu"
        if field.typed_by or field.role is Role.MASK or field.type_names[0] == "bool":
            self.check_type(field, name, array)
            return array if field.typed_by else array.astype(field.dtype, copy=False)
        if "int" not in field.type_names[0]:
            if field.other_types:  # its layers must agree on one of them
                self.check_type(replace(field, typed_by=field.name), name, array)
            types_an_output = any(output.typed_by == field.name for output in self.spec.outputs)
            is_taken = is_real(array) or array.dtype.name in field.type_names
            if not is_taken and (types_an_output or not holds_integers):
                raise wrong_type(name, array, "a real type")
            return array
        if array.size and not holds_integers:  # an empty list arrives as float64
            raise wrong_type(name, array, "an integer type")
        limit = self.spec.limits.get(name, Limit())
        low, high = limit.low, self.sizes.highest(limit)
        rule = "it must fit int32" if limit == Limit() else f"it must be from {low} to {high}"
        refuse(name, array, (array < low) | (array > high), rule)
        return array.astype(np.int64 if high > INT32_MAX else field.dtype, copy=False)


def finite_scale(call: Call) -> None:
    if math.isinf(call["scale"]):
        raise InputError(f"scale must be finite, not {call['scale']}")


def wrong_type(label: str, array: Any, wanted: str, chooser: str = "") -> InputError:
    reason = f", as {chooser} is" if chooser else ""
    return InputError(f"{label} has type {array.dtype}, but should be {wanted}{reason}")
