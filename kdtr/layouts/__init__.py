"""Trees and accept results as inference engines lay them out, in numpy.

Every request keeps its N slots. A slot from `num_nodes` on sits at the root's position, sees the
prefix and itself, and is seen by no other. `kdtr.gpu.layouts` has the same functions as kernels.
"""

from kdtr.layouts.masks import (
    flashinfer_mask,
    sglang_full_mask,
    sglang_tree_mask,
    transformers_inputs,
    vllm_bias,
)
from kdtr.layouts.nodes import sglang_accept, sglang_tree, trtllm_tree

__all__ = [
    "flashinfer_mask",
    "sglang_accept",
    "sglang_full_mask",
    "sglang_tree",
    "sglang_tree_mask",
    "transformers_inputs",
    "trtllm_tree",
    "vllm_bias",
]
