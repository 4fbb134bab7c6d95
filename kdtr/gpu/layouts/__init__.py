"""The functions of `kdtr.layouts`, bit for bit, in one launch each.

They follow the rules of `kdtr.gpu`. Where the host refuses, a count or a prefix length is clamped
to its range, and a node index that is out of range counts as -1.
"""

from kdtr.gpu.layouts.masks import (
    flashinfer_mask,
    sglang_full_mask,
    sglang_tree_mask,
    transformers_inputs,
    vllm_bias,
)
from kdtr.gpu.layouts.nodes import sglang_accept, sglang_tree, trtllm_tree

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
