"""CUDA kernels with the signatures of `kdtr.reference`, held to its goldens.

Arguments are CuPy arrays, torch tensors or any CUDA array by DLPack, and are never copied. Every
function also takes `out=` (an earlier result, or a mapping of output name to buffer) and `stream=`
(a CuPy or torch stream, or a raw handle). None synchronises, and all can be captured in a graph.
CuPy is imported by the first call.
"""

from kdtr.gpu.attention import attention_workspace_size, verify_attn_gqa, verify_attn_mla
from kdtr.gpu.greedy_step import greedy_step
from kdtr.gpu.tree_accept import tree_accept
from kdtr.gpu.tree_build import tree_build

__all__ = [
    "attention_workspace_size",
    "greedy_step",
    "tree_accept",
    "tree_build",
    "verify_attn_gqa",
    "verify_attn_mla",
]
