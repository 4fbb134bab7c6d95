"""CUDA kernels with the signatures of `kdtr.reference`, held to its goldens.

Arguments are CuPy arrays, torch tensors or any CUDA array by DLPack, and are never copied. Every
function also takes `out=` (an earlier result, or a mapping of output name to buffer) and `stream=`
(a CuPy or torch stream, or a raw handle). None synchronises, and all can be captured in a graph.
CuPy is imported by the first call.
"""

from kdtr.gpu import layouts
from kdtr.gpu.attention import attention_workspace_size, verify_attn_gqa, verify_attn_mla
from kdtr.gpu.cache.compact import kv_compact
from kdtr.gpu.logits.pick import target_pick
from kdtr.gpu.logits.rows import logits_workspace_size
from kdtr.gpu.logits.topk import draft_topk
from kdtr.gpu.recurrent.conv import commit_conv, verify_conv
from kdtr.gpu.recurrent.delta import commit_delta_rule, verify_delta_rule
from kdtr.gpu.sample.sample import tree_sample
from kdtr.gpu.step.decode_step import DecodeStep
from kdtr.gpu.tree.accept import tree_accept
from kdtr.gpu.tree.build import tree_build
from kdtr.gpu.tree.build_lattice import tree_build_lattice
from kdtr.gpu.tree.draft import draft_tree
from kdtr.gpu.tree.greedy_step import greedy_step

__all__ = [
    "DecodeStep",
    "attention_workspace_size",
    "commit_conv",
    "commit_delta_rule",
    "draft_topk",
    "draft_tree",
    "greedy_step",
    "kv_compact",
    "layouts",
    "logits_workspace_size",
    "target_pick",
    "tree_accept",
    "tree_build",
    "tree_build_lattice",
    "tree_sample",
    "verify_attn_gqa",
    "verify_attn_mla",
    "verify_conv",
    "verify_delta_rule",
]
