"""Every kernel, so that all can be compiled where there is no GPU to call them on."""

from kdtr.gpu import attention
from kdtr.gpu.arrays import REAL_TYPES
from kdtr.gpu.decode_step import ADVANCE, POSITIONS
from kdtr.gpu.kernel import Kernel
from kdtr.gpu.kv_compact import KERNELS as KV_COMPACT
from kdtr.gpu.layouts import masks, nodes
from kdtr.gpu.logits import pick, topk
from kdtr.gpu.runtime import Card
from kdtr.gpu.tree_accept import KERNEL as TREE_ACCEPT
from kdtr.gpu.tree_build import VARIANTS as TREE_BUILD


def kernels(card: Card) -> list[Kernel]:
    return [
        *(variant.kernel for variant in TREE_BUILD),
        TREE_ACCEPT,
        POSITIONS,
        ADVANCE,
        *KV_COMPACT.values(),
        *(kernel for op in (topk, pick) for dtype in REAL_TYPES for kernel in op.kernels(dtype)),
        *attention.kernels(card),
        *masks.KERNELS,
        *nodes.KERNELS,
    ]
