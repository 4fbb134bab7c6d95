"""What every launcher of a layout does with its tree."""

from typing import Any

import numpy as np

from kdtr.arguments import MAX_GPU_BUDGET, integer, mask_words
from kdtr.gpu.runtime.plan import Plan, pointer

THREADS = 256


def tree_arguments(plan: Plan, *names: str) -> tuple[Any, ...]:
    """The kernel arguments `num_nodes`, N and then the tree's fields `names`."""
    arrays = [
        plan.input(name, *(("uint32", "B N W") if name == "visibility" else ("int32", "B N")))
        for name in names
    ]
    slots = integer("the node count N on the GPU", plan.sizes["N"], 1, MAX_GPU_BUDGET + 1)
    plan.sizes["W"] = mask_words(slots)
    if "visibility" in names:  # again, now that N has fixed W
        plan.input("visibility", "uint32", "B N W")
    return pointer(plan.input("num_nodes", "int32", "B")), np.int32(slots), *map(pointer, arrays)
