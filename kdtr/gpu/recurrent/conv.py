"""Launchers of `verify_conv.cu` and `commit_conv.cu`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kdtr.gpu.recurrent.layers import (
    MAX_LAYERS,
    Layer,
    addresses,
    element_strides,
    has_vector_rows,
    layer_batches,
    only_layer,
)
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray, require_alignment
from kdtr.gpu.runtime.device import device_properties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, Struct, c_struct
from kdtr.gpu.runtime.plan import VECTOR_BYTES, Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import ConvState, LayerOutput
from kdtr.spec import Field
from kdtr.spec.docs import documented
from kdtr.spec.recurrent import COMMIT_CONV, VERIFY_CONV

WARPS = 4
THREADS = 32 * WARPS
CTAS_PER_SM = 5  # as many as fit; beyond that, a warp takes several nodes

CONV_LAYER = c_struct("ConvLayer", {"conv_state x": np.uint64})
CONV_SHAPE = c_struct(
    "ConvShape", {"conv_state": (np.int64, 3), "x": (np.int64, 2), "nodes channels slots": np.int32}
)


def verify_kernel(dtype: str, taps: int, width: int) -> Kernel:
    defines = ("TYPE", dtype), ("TAPS", taps), ("WIDTH", width), ("WARPS", WARPS)
    return Kernel("recurrent/verify_conv", defines, pdl=True)


def commit_kernel(itemsize: int, taps: int, width: int) -> Kernel:
    dtype = "float32" if itemsize == 4 else "bfloat16"  # it only moves bytes
    defines = ("TYPE", dtype), ("TAPS", taps), ("WIDTH", width), ("THREADS", THREADS)
    return Kernel("recurrent/commit_conv", (*defines, ("MAX_LAYERS", MAX_LAYERS)), pdl=True)


class ConvPlan(Plan):
    """Engines store the history either way round, so `conv_state` may have any strides."""

    def check_input(self, field: Field) -> None:
        if field.name != "conv_state":
            return super().check_input(field)
        for label, array in self.arrays[field.name].items():
            self.check_type(field, label, array)
            elements = array._replace(shape=(*array.shape, 1), strides=(*array.strides, 0))
            require_alignment(label, elements, array.itemsize)
        return None


def _width(layers: list[Layer]) -> int:
    """The channels that one thread takes: a 16-byte vector's if every row allows that."""
    for layer in layers:
        pool = layer["conv_state"]
        (slots, channels, history), (slot, channel, step) = pool.shape, pool.strides
        if channel == pool.itemsize:
            rows = pool._replace(shape=(slots, history, channels), strides=(slot, step, channel))
        elif pool.contiguous_from(1):
            rows = pool._replace(shape=(slots, channels * history), strides=(slot, step))
        else:
            return 1
        others = (layer[name] for name in ("weight", "bias", "output") if name in layer)
        aligned = not any(array.pointer % VECTOR_BYTES for array in others)
        if not (aligned and has_vector_rows(rows) and has_vector_rows(layer["x"])):
            return 1
    return VECTOR_BYTES // layers[0]["x"].itemsize


def _shape(plan: Plan, layer: Layer) -> Struct:
    return plan.struct(
        CONV_SHAPE,
        conv_state=element_strides(layer["conv_state"]),
        x=element_strides(layer["x"])[:2],
        nodes=plan.size("N"),
        channels=plan.size("C"),
    )


def verify_conv_launches(plan: Plan) -> list[Launch]:
    layer, sizes = only_layer(plan), plan.sizes
    width = _width([layer])
    ranges, most_shares = -(-sizes["C"] // (32 * width)), -(-sizes["N"] // WARPS)
    room = CTAS_PER_SM * device_properties(plan.device).sm_count // max(sizes["B"] * ranges, 1)
    given = {"layer": addresses(CONV_LAYER, [layer]), "shape": _shape(plan, layer)}
    grid = sizes["B"], ranges, max(1, min(most_shares, room))
    return [plan.launch(verify_kernel(layer["x"].dtype, sizes["T"], width), grid, THREADS, **given)]


def commit_conv_launches(plan: Plan) -> list[Launch]:
    def launch(layers: list[Layer]) -> Launch:
        width = _width(layers)
        kernel = commit_kernel(layers[0]["x"].itemsize, plan.sizes["history"] + 1, width)
        grid = plan.sizes["B"], -(-plan.sizes["C"] // (THREADS * width)), len(layers)
        packed, shape = addresses(CONV_LAYER, layers, MAX_LAYERS), _shape(plan, layers[0])
        return plan.launch(kernel, grid, THREADS, layers=packed, shape=shape)

    return [launch(layers) for layers in layer_batches(plan)]


@documented(VERIFY_CONV)
def verify_conv(
    x: CudaArray,
    weight: CudaArray,
    conv_state: CudaArray,
    state_slots: CudaArray,
    parents: CudaArray,
    num_nodes: CudaArray,
    *,
    bias: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> LayerOutput[CupyArray]:
    """`kdtr.reference.verify_conv` in one launch.

    A request whose slot is out of range is padding, and a node whose parent is not an earlier node
    is a root. `conv_state` may have any strides.
    """
    return run_op(VERIFY_CONV, locals(), verify_conv_launches, LayerOutput, ConvPlan)


@documented(COMMIT_CONV)
def commit_conv(
    conv_state: CudaArray | Sequence[CudaArray],
    state_slots: CudaArray,
    x: CudaArray | Sequence[CudaArray],
    accepted_path: CudaArray,
    commit_len: CudaArray,
    *,
    out: object = None,
    stream: object = None,
) -> ConvState[Any]:
    """`kdtr.reference.commit_conv`, in place and in one launch.

    A request whose slot is out of range is padding. `out` can only name `conv_state` itself.
    """
    return run_op(COMMIT_CONV, locals(), commit_conv_launches, ConvState, ConvPlan)
