"""What the recurrent launchers share: an argument's layers, and their strides."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import ArrayView
from kdtr.gpu.runtime.plan import VECTOR_BYTES, Plan

Layer = dict[str, ArrayView]
"""One layer's arrays, by their arguments' names."""

MAX_LAYERS = 80  # keeps a launch's arguments within 4 KB


def element_strides(array: ArrayView) -> list[int]:
    """An axis of one element may have any stride, so it gets 0."""
    axes = zip(array.shape, array.strides, strict=True)
    return [stride // array.itemsize if size > 1 else 0 for size, stride in axes]


def has_vector_rows(array: ArrayView) -> bool:
    """Whether the last axis is made of whole, aligned 16-byte vectors."""
    steps = *element_strides(array)[:-1], array.shape[-1]
    return not (
        array.pointer % VECTOR_BYTES or any(n * array.itemsize % VECTOR_BYTES for n in steps)
    )


def only_layer(plan: Plan) -> Layer:
    return {name: plan[name] for name in plan.arrays}


def addresses(struct: np.dtype[np.void], layers: list[Layer], room: int = 1) -> NDArray[np.void]:
    """An array of `room` structs of pointers, which are null where a layer has no such array."""
    packed = np.zeros(room, struct)
    for name in set(struct.names or ()) & set(layers[0]):
        packed[name][: len(layers)] = [layer[name].pointer for layer in layers]
    return packed


def _layers(plan: Plan, name: str) -> list[ArrayView]:
    if (stacked := plan.arrays[name].get(name)) is None:
        return list(plan.arrays[name].values())
    first = stacked._replace(shape=stacked.shape[1:], strides=stacked.strides[1:])
    pointers = (stacked.pointer + i * stacked.strides[0] for i in range(stacked.shape[0]))
    return [first._replace(pointer=pointer) for pointer in pointers]


def layer_batches(plan: Plan) -> Iterator[list[Layer]]:
    """A commit's layers, in batches that one launch can take: alike in strides and alignment."""
    fields = [field for field in plan.spec.inputs if field.layered and field.name in plan.arrays]
    for field in fields:  # its layers must agree on one of its types
        for label, array in plan.arrays[field.name].items():
            plan.check_type(replace(field, typed_by=field.name), label, array)
    names, pool = [field.name for field in fields], plan.spec.outputs[0].name
    alike: dict[object, list[Layer]] = {}
    first_use: dict[int, int] = {}
    for i, arrays in enumerate(zip(*(_layers(plan, name) for name in names), strict=True)):
        layer = dict(zip(names, arrays, strict=True))
        if layer[pool].nbytes and (first := first_use.setdefault(layer[pool].pointer, i)) != i:
            raise InputError(f"layers {first} and {i} of {pool} are the same memory")
        layout = layer[pool].pointer % VECTOR_BYTES, *(array.strides for array in arrays)
        alike.setdefault(layout, []).append(layer)
    for layers in alike.values():
        for start in range(0, len(layers), MAX_LAYERS):
            yield layers[start : start + MAX_LAYERS]
