"""Repeats a call without planning it again, which would take longer than its kernels.

A plan depends only on the scalars and on each array's device, address, type, shape and strides. So
a call that agrees with an earlier one in all of those passes the same checks and needs the same
launches, even if the arrays are new ones at reused addresses. Each thread has its own cache, which
keeps none of the caller's arrays alive.
"""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kdtr.gpu.runtime.device import is_capturing, is_torch_type, load_cupy
from kdtr.gpu.runtime.launch import BoundLaunch, Launch, bind, launch_all
from kdtr.gpu.runtime.plan import Plan, Result
from kdtr.gpu.runtime.streams import resolve_stream
from kdtr.spec import OpSpec

AnyPlan = TypeVar("AnyPlan", bound=Plan)

MOST_CALLS = 2048  # for each thread; a step makes a few for each layer


class _Repeatable(NamedTuple):
    launches: list[BoundLaunch]
    device: int
    uses_torch: bool
    outputs: tuple[str, ...]
    scratch: Any  # kdtr's own workspace, if any, which serves only `stream`
    stream: int


class _Cache(threading.local):
    def __init__(self) -> None:
        self.calls: dict[object, Any] = {}


_cache = _Cache()


def _no_key(value: Any) -> object:
    raise TypeError(f"a {type(value).__name__} has no cheap description")


def describe(values: Iterable[Any]) -> object:
    """All that a plan depends on, of these arguments."""
    return tuple([None if each is None else _key_of(each.__class__)(each) for each in values])


@functools.lru_cache(maxsize=256)
def _key_of(kind: Any) -> Callable[[Any], object]:
    if issubclass(kind, int | float | np.generic):
        return lambda scalar: (kind, scalar)
    if is_torch_type(kind, "Tensor"):
        return lambda t: (t.data_ptr(), t.shape, t.stride(), t.dtype, t.get_device())
    if issubclass(kind, load_cupy().ndarray):
        return lambda a: (a.data.ptr, a.shape, a.strides, a.dtype, a.data.device_id)
    if issubclass(kind, list | tuple):
        return _key_of_layers
    return _no_key


def _key_of_layers(layers: Sequence[Any]) -> object:
    """Describing dozens of tensors would take most of a call's time, so it is done once.

    The guards of torch's compiler then confirm their types, shapes, strides and devices, in C++.
    They are private to torch, so where they are not as we know them, every call is described.
    """
    if not (layers and is_torch_type(type(layers[0]), "Tensor")):
        return describe(layers)
    torch = sys.modules["torch"]
    addresses = tuple(map(torch.Tensor.data_ptr, layers))
    check, key = recall(addresses) or (None, None)
    if check is None or not check(*layers):
        static = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
        key = repr(describe(layers))  # a string keeps its hash
        with suppress(AttributeError, TypeError):
            guards = torch._C._dynamo.guards.TensorGuards(*layers, **static)
            remember(addresses, (guards.check, key))
    return key


def recall(key: object) -> Any:
    return _cache.calls.get(key)


def remember(key: object, value: object) -> None:
    calls = _cache.calls
    calls[key] = value
    if len(calls) > MOST_CALLS:
        del calls[next(iter(calls))]


class KeyedOutputs(dict[str, Any]):
    """An `out` that brings its call's key for `launch_again`, and a source of scratch memory."""

    key: Callable[[], object]  # called after planning, which may allocate scratch memory
    allocate_scratch: Callable[[int], Any]


def launch_again(key: object, given_stream: object = None) -> _Repeatable | None:
    """Repeat the call that is cached under `key`, if there is one that serves this stream."""
    known: _Repeatable | None = _cache.calls.get(key)
    if known is None:
        return None
    stream = resolve_stream(given_stream, known.device, known.uses_torch)
    if known.scratch is not None and (
        stream.ptr != known.stream or is_capturing(stream, known.device)
    ):
        return None
    launch_all(known.launches, known.device, stream)
    return known


def run_op(
    spec: OpSpec,
    arguments: Mapping[str, Any],
    launches: Callable[[AnyPlan], Iterable[Launch]],
    result_type: type[Result],
    plan_type: type[AnyPlan] = Plan,  # type: ignore[assignment]
) -> Result:
    """Check a launcher's `arguments`, and launch. The call is cached if `out` has every output."""
    values = dict(arguments)
    out, given_stream = values.pop("out"), values.pop("stream")
    key: object = None
    buffers = out if type(out) is dict else vars(out) if dataclasses.is_dataclass(out) else None
    if buffers is not None:
        # A pool that is changed in place is an argument too, and is described as that.
        own = [name for name, buffer in buffers.items() if buffer is not values.get(name)]
        try:
            described = describe(values.values()), describe(map(buffers.get, own))
            key = spec, type(out), *buffers, *own, described
        except (TypeError, RuntimeError, AttributeError):  # planning says if anything is wrong
            key = None
        if known := launch_again(key, given_stream):
            return result_type(*[values.get(name, buffers.get(name)) for name in known.outputs])

    plan = plan_type(spec, arguments)
    bound = bind(launches(plan), plan.device)
    launch_all(bound, plan.device, plan.stream)
    if type(out) is KeyedOutputs:
        key = out.key()
    # A graph's scratch memory is the graph's alone.
    if (
        key
        and not plan.allocated
        and (plan.scratch is None or not is_capturing(plan.stream, plan.device))
    ):
        outputs = tuple(field.name for field in dataclasses.fields(result_type))  # type: ignore[arg-type]
        facts = plan.device, plan.uses_torch, outputs, plan.scratch, plan.stream.ptr
        remember(key, _Repeatable(bound, *facts))
    return plan.result(result_type)
