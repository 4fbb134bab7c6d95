"""Every kernel, so that all can be compiled where there is no GPU to call them on."""

from kdtr.gpu import attention, layouts
from kdtr.gpu.attention.stream_k import merge_kernel
from kdtr.gpu.cache.compact import KERNELS as KV_COMPACT
from kdtr.gpu.logits import pick, topk
from kdtr.gpu.recurrent import conv, delta
from kdtr.gpu.runtime.arrays import REAL_TYPES
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.step.decode_step import ADVANCE, POSITIONS
from kdtr.gpu.tree.accept import KERNEL as TREE_ACCEPT
from kdtr.gpu.tree.build import VARIANTS as TREE_BUILD


def attention_kernels(target):
    found = [attention.general_kernel(dtype, dtype) for dtype in REAL_TYPES]
    found += [attention.general_kernel("bfloat16", f"float8_{kind}") for kind in ("e4m3fn", "e5m2")]
    for heads in attention.TENSOR_CORE_HEADS:
        for tiling in attention.tilings(heads, target):
            found += [tiling.kernel, merge_kernel(heads, tiling)]
    return list(dict.fromkeys(found))


# These have too many variants to compile them all: each type, and each extreme of size.
RECURRENT = [
    conv.verify_kernel("bfloat16", 4, 8),
    conv.verify_kernel("float32", 2, 1),
    conv.commit_kernel(2, 4, 8),
    delta.MMA_VARIANTS[0].kernel("float16"),
    delta.MMA_VARIANTS[-1].kernel("bfloat16"),
    delta.Recurrence("float32", 512).verify_kernel(),
    delta.Recurrence("bfloat16", 128).commit_kernel(),
]


def kernels(card: DeviceProperties) -> list[Kernel]:
    return [
        *(variant.kernel for variant in TREE_BUILD),
        TREE_ACCEPT,
        POSITIONS,
        ADVANCE,
        *KV_COMPACT.values(),
        *(kernel for op in (topk, pick) for dtype in REAL_TYPES for kernel in op.kernels(dtype)),
        *attention_kernels(card),
        *RECURRENT,
        *layouts.RAGGED.values(),
        *layouts.DENSE.values(),
        *layouts.PER_NODE.values(),
    ]
