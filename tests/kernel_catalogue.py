"""Every kernel, so that all can be compiled where there is no GPU to call them on."""

from kdtr.gpu import attention
from kdtr.gpu.cache.compact import KERNELS as KV_COMPACT
from kdtr.gpu.layouts import masks, nodes
from kdtr.gpu.logits import pick, topk
from kdtr.gpu.runtime.arrays import REAL_TYPES
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.step.decode_step import ADVANCE, POSITIONS
from kdtr.gpu.tree.accept import KERNEL as TREE_ACCEPT
from kdtr.gpu.tree.build import VARIANTS as TREE_BUILD


def kernels(card: DeviceProperties) -> list[Kernel]:
    return [
        *(variant.kernel for variant in TREE_BUILD),
        TREE_ACCEPT,
        POSITIONS,
        ADVANCE,
        *KV_COMPACT.values(),
        *(kernel for op in (topk, pick) for dtype in REAL_TYPES for kernel in op.kernels(dtype)),
        *attention.kernels(card),
        *masks.KERNELS,
        *nodes.KERNELS.values(),
    ]
