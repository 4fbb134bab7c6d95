"""The parts that an op's declaration is made of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from kdtr.spec.limits import INT32_MAX, INT32_MIN
from kdtr.spec.values import HostArray

if TYPE_CHECKING:
    from kdtr.spec.call import Call

HALF_TYPES = ml_dtypes.bfloat16, np.float16
FP8_TYPES = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


class Role(Enum):
    """What a field's elements mean, which decides how they are converted and compared."""

    EXACT = auto()  # numbers that must be equal
    APPROXIMATE = auto()  # real numbers that are judged by a tolerance
    MASK = auto()  # a boolean matrix whose rows are packed into 32-bit words
    BYTES = auto()  # only the bytes count, whatever numbers they spell
    SET = auto()  # a list in no order; in a file, one number stands for a list of one


@dataclass(frozen=True)
class Field:
    """An argument or an output. An output that is named as an argument changes it in place."""

    name: str
    dtype: DTypeLike
    axes: str = ""  # such as "B D K"; none for a scalar; a last "..." stands for any further axes
    role: Role = Role.EXACT
    optional: bool = False  # an argument with a default, or an output that a port may leave out
    default: float | None = None
    other_types: tuple[DTypeLike, ...] = ()  # allowed besides `dtype`
    # Those of `other_types` that a port gets only if it asks, as for an option: NAME_TYPE.
    optional_types: tuple[DTypeLike, ...] = ()
    typed_by: str = ""  # the argument whose type this field has
    quantized_types: tuple[DTypeLike, ...] = ()  # allowed besides the type of `typed_by`
    strided: bool = False  # a kernel takes any strides, as long as the last axis is contiguous
    bit_axis: str = ""  # of a mask that is not square: the axis that its bits stand for
    layered: bool = False  # may also come as a sequence of arrays that lack the first axis
    length: str = ""  # the per-request count from which an output's slots are padding
    slot_axis: str = ""  # the axis of those slots, if it is not the one after the batch axis
    padding: float | str = 0  # what kdtr puts there: a number, or a scalar argument's name
    indexes: str = ""  # the axis of a pool, such as "pages", that this argument's entries index
    fp8_becomes: str = ""  # its type where `typed_by` is float8, which is too coarse for a result

    @cached_property
    def type_names(self) -> tuple[str, ...]:
        # torch has few operations on uint32, so a mask may hold the same bits as int32.
        others = (np.int32,) if self.role is Role.MASK else self.other_types
        return tuple(np.dtype(each).name for each in (self.dtype, *others))

    def alike(self, name: str, axes: str, **changes: Any) -> Field:
        """Another field, which always has this argument's type."""
        return replace(self, name=name, axes=axes, typed_by=self.name, **changes)

    def type_with(self, chooser: str) -> str:
        """The name of its type, given that of `typed_by`."""
        return self.fp8_becomes if self.fp8_becomes and chooser.startswith("float8") else chooser

    def parts(self, value: Any) -> list[tuple[str, Any, str]]:
        """The arrays of an argument, each with its name for errors and its axes."""
        if self.layered and isinstance(value, Sequence):
            axes = self.axes.partition(" ")[2]
            return [(f"{self.name}[{i}]", array, axes) for i, array in enumerate(value)]
        return [(self.name, value, self.axes)]

    def settled(self, inputs: Mapping[str, HostArray]) -> Field:
        """The field with the one type and rank that it has in a call with `inputs`."""
        if (own := inputs.get(self.name)) is not None and own.dtype in self.quantized_types:
            return replace(self, dtype=own.dtype, other_types=())
        chooser = inputs.get(self.typed_by or self.name)
        if chooser is None:
            return self
        field, axes = self, self.axes.split()
        if axes[-1:] == ["..."] and chooser.ndim >= len(axes) - 1:
            further = (f"axis{i}" for i in range(len(axes) - 1, chooser.ndim))
            field = replace(field, axes=" ".join([*axes[:-1], *further]))
        for dtype in self.other_types:
            if chooser.dtype.name == np.dtype(dtype).name:
                settled = np.dtype(self.type_with(chooser.dtype.name))
                return replace(field, dtype=settled.type, other_types=())
        return field


class Limit(NamedTuple):
    """The range of an axis, of an integer scalar or of an integer array's entries.

    Only the host checks an array's entries. A kernel clamps them.
    """

    low: int = INT32_MIN
    high: int = INT32_MAX
    within: str = ""  # an axis or a scalar that it must not exceed either
    gpu: tuple[int, int] | None = None  # the kernels' range, where it is narrower
    meaning: str = ""  # of an axis, for errors: "the node count"


@dataclass(frozen=True, eq=False)
class OpSpec:
    """An op's signature. An integer scalar's name can also serve as an axis."""

    name: str
    inputs: Sequence[Field]
    outputs: Sequence[Field]
    limits: Mapping[str, Limit] = dataclasses.field(default_factory=dict)
    # The axes whose size follows from other axes and scalars.
    derived: Mapping[str, Callable[[Mapping[str, int]], int]] = dataclasses.field(
        default_factory=dict
    )
    # Each raises `InputError` for shapes, types or scalars that do not go together.
    rules: Sequence[Callable[[Call], None]] = ()
    batch: str = "B"  # the axis that counts independent requests, if any

    @cached_property
    def type_options(self) -> dict[str, tuple[Field, DTypeLike]]:
        """The optional types, by the names under which a port asks for them."""
        return {
            f"{f.name}_{np.dtype(t).name}": (f, t) for f in self.inputs for t in f.optional_types
        }

    @property
    def options(self) -> list[str]:
        """What a port may lack: the optional arguments and types."""
        return [*(field.name for field in self.inputs if field.optional), *self.type_options]

    def options_in(self, inputs: Mapping[str, HostArray]) -> list[str]:
        types = self.type_options.items()
        typed = [name for name, (f, t) in types if f.name in inputs and inputs[f.name].dtype == t]
        return [name for name in self.options if name in inputs or name in typed]

    def without(
        self, options: Collection[str], inputs: Mapping[str, HostArray]
    ) -> dict[str, HostArray]:
        """`inputs` for a port that lacks these options."""
        kept = {name: array for name, array in inputs.items() if name not in options}
        for name in self.type_options.keys() & options & set(self.options_in(kept)):
            field = self.type_options[name][0]
            kept[field.name] = kept[field.name].astype(field.dtype)
        return kept

    def batch_axis(self, field: Field) -> int | None:
        """Which of the field's axes counts requests. None if they all share the array."""
        axes = field.axes.split()
        return axes.index(self.batch) if self.batch in axes else None

    def slot_axis(self, field: Field) -> str:
        """The axis that a request's `length` counts along, or "" if there is only the batch."""
        axes, batch = field.axes.removesuffix("...").split(), self.batch_axis(field)
        others = axes if batch is None else axes[batch + 1 :] + axes[:batch]
        return field.slot_axis or next(iter(others), "")

    def by_request(self, field: Field, array: HostArray) -> HostArray:
        """A view of `array` as [requests, slots, ...]. A shared array counts as one request."""
        axes = field.axes.split()
        leading = [axes.index(each) for each in (self.batch, self.slot_axis(field)) if each in axes]
        view = np.moveaxis(np.asarray(array), leading, range(len(leading)))
        return view if self.batch in axes else view[np.newaxis]

    def renamed(self, **names: str) -> OpSpec:
        """The same op, reading some of its arguments under other names."""
        inputs = [replace(each, name=names.get(each.name, each.name)) for each in self.inputs]
        return replace(self, inputs=inputs)


def chain(name: str, *stages: OpSpec) -> OpSpec:
    """The op that runs `stages` in turn, each reading the outputs of those before it by name."""
    inputs: dict[str, Field] = {}
    outputs: dict[str, Field] = {}
    for stage in stages:
        inputs = inputs | {f.name: f for f in stage.inputs if f.name not in inputs | outputs}
        outputs = outputs | {f.name: f for f in stage.outputs if f.name not in outputs}
    derived = {axis: size for stage in stages for axis, size in stage.derived.items()}
    return OpSpec(
        name,
        sorted((f for f in inputs.values() if f.name not in derived), key=lambda f: f.optional),
        list(outputs.values()),
        {each: limit for stage in stages for each, limit in stage.limits.items()},
        derived,
        [rule for stage in stages for rule in stage.rules],
    )
