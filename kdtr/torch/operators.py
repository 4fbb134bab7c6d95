"""Makes a torch custom operator from an op's spec."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import starmap
from operator import is_not
from typing import Any

import numpy as np
import torch

from kdtr import gpu, reference
from kdtr.gpu.runtime.repeat import KeyedOutputs, describe, launch_again, recall, remember
from kdtr.spec import Call, Field, OpSpec, Role
from kdtr.spec.engine import ENGINE_ARRAYS, engine_spec, plain_arguments
from kdtr.spec.values import to_numpy

Arguments = Mapping[str, Any]

LIBRARY = torch.library.Library("kdtr", "DEF")
# torch 2.8 added the second, which keeps Inductor from changing an argument's strides.
TAGS = [
    getattr(torch.Tag, t)
    for t in ("pt2_compliant_tag", "needs_exact_strides")
    if t in dir(torch.Tag)
]
LIBRARY_ONLY = "out", "stream", "workspace", "portable"  # torch's allocator and stream stand in


class _Sizes(dict[str, Any]):
    """Axes and integer scalars, unchecked, so that they may be symbolic while torch traces."""

    def __init__(self, operator: "_Operator", arguments: Arguments) -> None:
        self._operator, self._arguments = operator, arguments

    def __missing__(self, name: str) -> Any:
        if (size := self._arguments.get(name)) is None:
            if name in self._operator.spec.derived:
                size = self._operator.spec.derived[name](self)
            else:
                argument, axis = self._operator.axes[name]
                size = self._arguments[argument].shape[axis]
        self[name] = size
        return size


class _Operator:
    def __init__(self, spec: OpSpec) -> None:
        self.spec, self.launcher = spec, getattr(gpu, spec.name)
        self.signature = inspect.signature(self.launcher)
        self.result_type = typing.get_origin(self.signature.return_annotation)
        self.parameters = [
            each for name, each in self.signature.parameters.items() if name not in LIBRARY_ONLY
        ]
        self.names = [each.name for each in self.parameters]
        self.fields = {field.name: field for field in (*ENGINE_ARRAYS, *spec.inputs)}
        self.outputs = [field.name for field in dataclasses.fields(self.result_type)]
        self.changed = [name for name in self.outputs if name in self.fields]
        outputs = {field.name: field for field in spec.outputs}
        self.new = [
            (field.name, tuple(field.axes.split()), field)
            for field in (outputs[name] for name in self.outputs if name not in self.changed)
        ]
        self.shapes = {axes for _, axes, _ in self.new}
        self.axes = {  # where to read each size: the first argument that has the axis
            axis: (field.name, index)
            for field in reversed(spec.inputs)
            for index, axis in enumerate(field.axes.split())
        }

    def schema(self, layers: bool) -> str:
        """With `layers`, each argument that may come as a sequence of layers is a list."""
        declared = []
        for parameter in self.parameters:
            field = self.fields[parameter.name]
            kind = {"b": "bool", "i": "SymInt", "f": "float"}.get(np.dtype(field.dtype).kind)
            if field.axes:
                kind = "Tensor" + "(a!)" * (field.name in self.changed)
                kind += "[]" * (layers and field.layered)
            default = f"={parameter.default}" * (parameter.default is not parameter.empty)
            declared.append(f"{kind}{'?' * (parameter.default is None)} {field.name}{default}")
        return f"({', '.join(declared)}) -> ({', '.join(['Tensor'] * len(self.new))})"

    def allocate(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        if not self.new:
            return {}
        sizes, device = _Sizes(self, arguments), arguments[self.names[0]].device
        try:
            shapes = {axes: [sizes[axis] for axis in axes] for axes in self.shapes}
            return {
                name: torch.empty(shapes[axes], dtype=_dtype(field, arguments), device=device)
                for name, axes, field in self.new
            }
        except (IndexError, RuntimeError):
            Call(engine_spec(self.spec, arguments), arguments)  # names the wrong shape or scalar
            raise

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=False))

    def fake(self, *values: Any) -> Any:
        return _returned(self.allocate(self.named(values)).values())

    def cuda(self, *values: Any) -> Any:
        """A repeated call works out no sizes, and knows its new tensors by their addresses.

        Those are the outputs, and then the scratch memory if the op needs any.
        """
        call = self, describe(values)
        if (layouts := recall(call)) is None:
            dense = [_dense(self.fields[name], value) for name, value in self.named(values).items()]
            if any(map(is_not, dense, values)):
                return self.cuda(*dense)
            tensors = list(self.allocate(self.named(values)).values())
        else:
            tensors = _empty(layouts, values[0].get_device()) if layouts else []
        if layouts is None or not launch_again(_key(call, tensors)):
            self._launch(values, call, tensors)
        self._count_changes(values)
        return _returned(tensors[: len(self.new)])

    def _launch(self, values: Sequence[Any], call: object, tensors: list[torch.Tensor]) -> None:
        def scratch(size: int) -> torch.Tensor:
            if len(tensors) == len(self.new) or len(tensors[-1]) < size:
                tensors[len(self.new) :] = [tensors[0].new_empty(size, dtype=torch.uint8)]
            return tensors[-1]

        out = KeyedOutputs(zip((name for name, *_ in self.new), tensors, strict=False))
        out.key, out.allocate_scratch = partial(_key, call, tensors), scratch
        self.launcher(**self.named(values), out=out)
        remember(call, [(tuple(t.shape), t.stride(), t.dtype) for t in tensors])

    def cpu(self, *values: Any) -> Any:
        arguments = self.named(values)
        on_host = dict(arguments)
        for name in self.changed:  # numpy views, through which the reference changes the tensors
            value = arguments[name]
            is_list = isinstance(value, list)
            on_host[name] = [to_numpy(name, v) for v in value] if is_list else to_numpy(name, value)
        result = getattr(reference, self.spec.name)(**plain_arguments(self.spec, on_host))
        out = self.allocate(arguments)
        for name, tensor in out.items():
            array = to_numpy(name, tensor)
            array[...] = getattr(result, name).view(array.dtype)
        self._count_changes(values)
        return _returned(out.values())

    def _count_changes(self, values: Sequence[Any]) -> None:
        """Autograd finds out from a tensor's version that what it saved was overwritten."""
        for name in self.changed:
            torch.autograd.graph.increment_version(values[self.names.index(name)])


def _key(call: object, tensors: Iterable[torch.Tensor]) -> object:
    return call, *map(torch.Tensor.data_ptr, tensors)


def _dense(field: Field, value: Any) -> Any:
    """A copy of a small argument that is not contiguous, as where Inductor drops a `.contiguous()`.

    Pools, logits and page tables are never copied.
    """
    takes_views = field.strided or field.indexes or field.layered
    return value.contiguous() if torch.is_tensor(value) and not takes_views else value


def _empty(layouts: Sequence[tuple[Any, Any, torch.dtype]], device: int) -> list[torch.Tensor]:
    with torch.cuda.device(device):
        try:  # torch's compiler allocates with this, in half the time that the public way takes
            return list(starmap(torch._C._dynamo.guards._empty_strided_cuda, layouts))
        except (AttributeError, TypeError):
            return [torch.empty_strided(*each, dtype=t, device=device) for *each, t in layouts]


def _dtype(field: Field, arguments: Arguments) -> Any:
    """An output's type. torch has few operations on uint32, so a mask is int32."""
    if field.typed_by:
        chooser = str(arguments[field.typed_by].dtype).removeprefix("torch.")
        return getattr(torch, field.type_with(chooser))
    return getattr(torch, "int32" if field.role is Role.MASK else field.type_names[0])


def _returned(outputs: Iterable[torch.Tensor]) -> Any:
    tensors = tuple(outputs)
    return tensors if len(tensors) > 1 else tensors[0] if tensors else None


def define(spec: OpSpec) -> Callable[..., Any]:
    """Register `torch.ops.kdtr.<name>`, and return a function that names its results."""
    operator = _Operator(spec)
    layered = [field.name for field in spec.inputs if field.layered]
    for overload in ("", ".layers")[: 1 + bool(layered)]:
        name = spec.name + overload
        LIBRARY.define(name + operator.schema(bool(overload)), tags=TAGS)
        LIBRARY.impl(name, operator.cuda, "CUDA")
        LIBRARY.impl(name, operator.cpu, "CPU")
        torch.library.register_fake(f"kdtr::{name}", operator.fake, lib=LIBRARY)
    overloads = getattr(torch.ops.kdtr, spec.name)
    names, changed, count = operator.names, operator.changed, len(operator.new)
    default, result_type = overloads.default, operator.result_type

    def returns_results(*args: Any, **kwargs: Any) -> Any:
        tensors = default(*args, **kwargs)
        return result_type(*tensors) if count > 1 else result_type(tensors)

    def changes_in_place(*args: Any, **kwargs: Any) -> Any:
        # Dynamo takes `zip(strict=False)` as strict before torch 2.10, and has no `|` in 2.6.
        given = dict({names[i]: value for i, value in enumerate(args)}, **kwargs)
        result = result_type(*[given[name] for name in changed])
        if not any(isinstance(given.get(name), (list, tuple)) for name in layered):
            default(*args, **kwargs)
            return result
        for name in layered:
            if isinstance(given.get(name), torch.Tensor):
                given[name] = given[name].unbind()
        overloads.layers(**given)
        return result

    function: Any = changes_in_place if changed else returns_results
    function.__name__ = function.__qualname__ = spec.name
    function.__doc__ = operator.launcher.__doc__
    return function  # type: ignore[no-any-return]
