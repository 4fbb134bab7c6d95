"""Every kernel, so that all can be compiled where there is no GPU to call them on."""

from kdtr.gpu import layouts
from kdtr.gpu.attention import choice
from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import merge_kernel
from kdtr.gpu.cache.compact import KERNELS as KV_COMPACT
from kdtr.gpu.logits import pick, topk
from kdtr.gpu.recurrent import conv, delta
from kdtr.gpu.runtime.arrays import REAL_TYPES
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.sample import sample
from kdtr.gpu.tree.accept import KERNEL as TREE_ACCEPT
from kdtr.gpu.tree.build import VARIANTS as TREE_BUILD
from kdtr.gpu.tree.build_lattice import KERNELS as TREE_BUILD_LATTICE

# Every type, size and option occurs, though not every combination of them.
HEADS = [
    Heads("bfloat16", "bfloat16", 576, 512, True),
    Heads("float16", "float8_e4m3fn", 576, 512, True, softcap=True),
    Heads("bfloat16", "bfloat16", 288, 256, True),
    Heads("bfloat16", "bfloat16", 128, 128, False),
    Heads("bfloat16", "float8_e4m3fn", 128, 128, False),
    Heads("bfloat16", "float8_e4m3fn", 576, 512, True, fp8_query=True),
    Heads("bfloat16", "float8_e4m3fn", 112, 112, False, fp8_query=True),
    Heads("float16", "float16", 64, 64, False),
    Heads("float16", "float8_e5m2", 96, 96, False),
    Heads("bfloat16", "bfloat16", 100, 100, False),
    Heads("bfloat16", "bfloat16", 192, 128, False),
    Heads("bfloat16", "bfloat16", 256, 256, False, softcap=True),
    Heads("bfloat16", "bfloat16", 512, 512, False),
    Heads("bfloat16", "float8_e4m3fn", 320, 256, True),
    Heads("bfloat16", "float8_e4m3fn", 128, 128, False, fp8_query=True),
    Heads("float32", "float32", 8, 8, False),
]


def _kind(tiling):
    """Of transposed.cu's heights with the same batches, the last has the fewest spare registers."""
    defines = dict(tiling.kernel.defines)
    return (defines["SCORE_BATCH"], defines["VALUE_BATCH"]) if "VALUE_BATCH" in defines else tiling


def attention_kernels(target):
    found = [choice.general_kernel(heads) for heads in HEADS]
    for heads in HEADS:
        for portable in False, True:
            tilings = choice.tilings(heads, target, portable)
            for tiling in {_kind(each): each for each in tilings}.values():
                found += [tiling.kernel, merge_kernel(heads, tiling)]
    return list(dict.fromkeys(found))


# These have too many variants to compile them all: each type, and each extreme of size.
RECURRENT = [
    conv.verify_kernel("bfloat16", 4, 8),
    conv.verify_kernel("float32", 2, 1),
    conv.commit_kernel(2, 4, 8),
    delta.MmaVariant(3, 8).kernel("float16"),
    delta.MmaVariant(9, 6, 96).kernel("bfloat16"),
    delta.MmaVariant(17, 4).kernel("bfloat16"),
    delta.MmaVariant(17, 8, shares=2).kernel("float16", "bfloat16"),
    delta.MmaVariant(9, 8, channel_g=True).kernel("bfloat16", "bfloat16"),
    delta.MmaVariant(7, 8, channel_g=True, shares=2).kernel("float16"),
    delta.Recurrence("float32", 512).verify_kernel(),
    delta.Recurrence("bfloat16", 128, "bfloat16").commit_kernel(),
]


def kernels(card: DeviceProperties) -> list[Kernel]:
    return [
        *(variant.kernel for variant in TREE_BUILD),
        *TREE_BUILD_LATTICE.values(),
        TREE_ACCEPT,
        *KV_COMPACT.values(),
        *(kernel for op in (topk, pick) for dtype in REAL_TYPES for kernel in op.kernels(dtype)),
        *pick.kernels("bfloat16", masked=True, top_k=False),
        sample.RESET,
        sample.kernel("bfloat16", masked=False, top_k=False),
        sample.kernel("float32", masked=True, top_k=True),
        *attention_kernels(card),
        *RECURRENT,
        *layouts.RAGGED.values(),
        *layouts.DENSE.values(),
        *layouts.PER_NODE.values(),
    ]
