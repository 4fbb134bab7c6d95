"""Launchers of the gated delta rule's three kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.device import device_properties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, Struct, c_struct
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import DeltaState, LayerOutput
from kdtr.spec.docs import documented
from kdtr.spec.limits import MAX_GPU_BUDGET
from kdtr.spec.recurrent import COMMIT_DELTA_RULE, VERIFY_DELTA_RULE

DELTA_LAYER = c_struct("DeltaLayer", {"state k v g beta channel_g": np.uint64})
DELTA_SHAPE = c_struct(
    "DeltaShape",
    {
        "state q k v": (np.int64, 3),
        "nodes slots group heads key_dim value_dim state_is_aligned": np.int32,
    },
)

MMA_KEY_SIZES, MMA_THREADS, MMA_TILES = (64, 96, 128), 256, (3, 5, 7, 9, 17)
MMA_SHARED_BYTES, TABLE_BYTES = 99 << 10, 5 << 10  # sm_120's limit, and a shared tree's part of it
# By whether the tree is shared. A node's decays double its bytes, and all blocks must fit at once.
MAX_CHANNEL_G_TILES = {False: 9, True: 7}
SPINE_SLOTS = 16  # a piece has at least so many for its spine: a usual draft's depth
RECURRENCE_THREADS = 128
GENERAL_CTAS_PER_SM = 16  # beyond that many, a CTA takes several leaves


class MmaVariant(NamedTuple):
    """`verify_delta_mma.cu` for pieces of up to `tiles` times 8 nodes."""

    tiles: int
    channel_warps: int  # each takes 16 value channels
    key_size: int = 128
    channel_g: bool = False
    shares: int = 1  # the CTAs that share a tree

    def kernel(self, dtype: str, state_type: str = "float32") -> Kernel:
        node_bytes = (8 if self.channel_g else 4) * self.key_size + 36 + 4 * -(-self.tiles // 4)
        room = MMA_SHARED_BYTES - 8 * self.tiles * node_bytes - TABLE_BYTES * (self.shares > 1)
        blocks = min(self.tiles * (self.tiles + 1) // 2, room // 512)
        shared_bytes = 8 * self.tiles * node_bytes + 512 * blocks
        is_lean = self.tiles < MMA_TILES[-1] and not self.channel_g and self.shares == 1
        defines: dict[str, int | str] = {
            "TYPE": dtype,
            "STATE_TYPE": state_type,
            "KEY_SIZE": self.key_size,
            "TILES": self.tiles,
            "PANEL_BLOCKS": blocks,
            "CHANNEL_WARPS": self.channel_warps,
            "CTAS_PER_SM": 2 if self.channel_warps > 4 and is_lean else 1,
            "CHANNEL_G": int(self.channel_g),
            "TABLE_BYTES": TABLE_BYTES,
            "SHARED_TREE": int(self.shares > 1),
            "MAX_NODES": MAX_GPU_BUDGET + 1,
            "SHARED_BYTES": shared_bytes,
        }
        return Kernel("recurrent/verify_delta_mma", tuple(defines.items()), shared_bytes, pdl=True)


class Recurrence(NamedTuple):
    """The kernels that include `recurrence.cuh`, for one type and key size."""

    dtype: str
    key_dim: int
    state_type: str = "float32"

    @property
    def key_groups(self) -> int:
        return -(-self.key_dim // 32)

    @property
    def rows(self) -> int:
        """Of one thread, which holds up to 64 elements of the state."""
        return min(4, 16 // self.key_groups)

    def blocks(self, plan: Plan) -> int:
        return plan.sizes["B"] * plan.sizes["HV"] * -(-plan.sizes["CV"] // (16 * self.rows))

    def verify_kernel(self) -> Kernel:
        return self._kernel("verify_delta_general", MAX_NODES=MAX_GPU_BUDGET + 1)

    def commit_kernel(self) -> Kernel:
        return self._kernel("commit_delta", MAX_LAYERS=MAX_LAYERS)

    def _kernel(self, name: str, **own: int) -> Kernel:
        shared_bytes = 8 * 4 * (3 * 32 * self.key_groups + 16 * self.rows + 4)
        defines: dict[str, int | str] = {
            "TYPE": self.dtype,
            "STATE_TYPE": self.state_type,
            "KEY_GROUPS": self.key_groups,
            "ROWS": self.rows,
            "SHARED_BYTES": shared_bytes,
            **own,
        }
        return Kernel(f"recurrent/{name}", tuple(defines.items()), shared_bytes, pdl=True)


def _shape(plan: Plan, layer: Layer) -> Struct:
    return plan.struct(
        DELTA_SHAPE,
        **{n: element_strides(layer.get(n, layer["k"]))[:3] for n in ("state", "q", "k", "v")},
        nodes=plan.size("N"),
        group=plan.sizes["HV"] // plan.sizes["H"],
        heads=plan.size("HV"),
        key_dim=plan.size("CK"),
        value_dim=plan.size("CV"),
        state_is_aligned=has_vector_rows(layer["state"]),
    )


def _tiles_and_shares(nodes: int, channel_g: bool) -> tuple[int, int]:
    """They do not depend on the batch, so neither do the results."""
    whole, shared = (MAX_CHANNEL_G_TILES[x] if channel_g else MMA_TILES[-1] for x in (False, True))
    shares = 1 if nodes <= 8 * whole else -(-nodes // (8 * shared - SPINE_SLOTS))
    slots = -(-nodes // shares) + SPINE_SLOTS * (shares > 1)
    return min(n for n in MMA_TILES if slots <= 8 * n), shares


def _mma_variant(plan: Plan, layer: Layer) -> MmaVariant | None:
    sizes, channel_g = plan.sizes, "channel_g" in layer
    if layer["v"].itemsize != 2 or sizes["CK"] not in MMA_KEY_SIZES or sizes["CV"] % 64:
        return None
    vectors = layer.keys() & {"q", "k", "v", "state", "channel_g", "output"}
    if not sizes["N"] or not all(has_vector_rows(layer[name]) for name in vectors):
        return None
    tiles, shares = _tiles_and_shares(sizes["N"], channel_g)
    warps = next(n for n in (8, 6, 4) if sizes["CV"] % (16 * n) == 0)
    # Twice as many CTAs share the channels if each can then have an SM to itself.
    ctas = sizes["B"] * sizes["HV"] * shares * sizes["CV"] // (16 * warps)
    is_split = 2 * ctas <= device_properties(plan.device).sm_count
    return MmaVariant(tiles, warps // 2 if is_split else warps, sizes["CK"], channel_g, shares)


def verify_delta_launches(plan: Plan) -> list[Launch]:
    layer, sizes = only_layer(plan), plan.sizes
    given = {"layer": addresses(DELTA_LAYER, [layer]), "shape": _shape(plan, layer)}
    if variant := _mma_variant(plan, layer):
        grid = sizes["B"] * sizes["HV"], sizes["CV"] // (16 * variant.channel_warps), variant.shares
        kernel = variant.kernel(layer["v"].dtype, layer["state"].dtype)
        return [plan.launch(kernel, grid, MMA_THREADS, **given)]
    recurrence = Recurrence(layer["v"].dtype, sizes["CK"], layer["state"].dtype)
    blocks = recurrence.blocks(plan)
    room = GENERAL_CTAS_PER_SM * device_properties(plan.device).sm_count // max(blocks, 1)
    grid = blocks, max(1, min(sizes["N"], room)), 1
    return [plan.launch(recurrence.verify_kernel(), grid, RECURRENCE_THREADS, **given)]


def commit_delta_launches(plan: Plan) -> list[Launch]:
    def launch(layers: list[Layer]) -> Launch:
        recurrence = Recurrence(layers[0]["v"].dtype, plan.sizes["CK"], layers[0]["state"].dtype)
        packed, shape = addresses(DELTA_LAYER, layers, MAX_LAYERS), _shape(plan, layers[0])
        kernel, grid = recurrence.commit_kernel(), (recurrence.blocks(plan), len(layers))
        return plan.launch(kernel, grid, RECURRENCE_THREADS, layers=packed, shape=shape)

    return [launch(layers) for layers in layer_batches(plan)]


@documented(VERIFY_DELTA_RULE)
def verify_delta_rule(
    q: CudaArray,
    k: CudaArray,
    v: CudaArray,
    g: CudaArray,
    beta: CudaArray,
    state: CudaArray,
    state_slots: CudaArray,
    parents: CudaArray,
    num_nodes: CudaArray,
    scale: float,
    *,
    channel_g: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> LayerOutput[CupyArray]:
    """`kdtr.reference.verify_delta_rule` in one launch, with no memory besides the output.

    A request whose slot is out of range is padding, and a node whose parent is not an earlier node
    is a root.
    """
    return run_op(VERIFY_DELTA_RULE, locals(), verify_delta_launches, LayerOutput)


@documented(COMMIT_DELTA_RULE)
def commit_delta_rule(
    state: CudaArray | Sequence[CudaArray],
    state_slots: CudaArray,
    k: CudaArray | Sequence[CudaArray],
    v: CudaArray | Sequence[CudaArray],
    g: CudaArray | Sequence[CudaArray],
    beta: CudaArray | Sequence[CudaArray],
    accepted_path: CudaArray,
    commit_len: CudaArray,
    *,
    channel_g: CudaArray | Sequence[CudaArray] | None = None,
    out: object = None,
    stream: object = None,
) -> DeltaState[Any]:
    """`kdtr.reference.commit_delta_rule`, in place and in one launch.

    A request whose slot is out of range is padding. `out` can only name `state` itself. Each
    argument with a layer axis may also be a sequence of its layers.
    """
    return run_op(COMMIT_DELTA_RULE, locals(), commit_delta_launches, DeltaState)
