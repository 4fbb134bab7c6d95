"""Every op as a torch custom operator, which `torch.compile` can trace.

The functions have the arguments and results of `kdtr.gpu`, without `out`, `stream`, `workspace` and
`portable`. CUDA tensors get the kernels, on torch's current stream, and CPU tensors the references.
The operators themselves are in `torch.ops.kdtr`, and return plain tuples.
"""

from kdtr.spec import attention, cache, logits, recurrent, sample, tree
from kdtr.torch.operators import define
from kdtr.torch.sharded import sharded_draft_topk

draft_topk = define(logits.DRAFT_TOPK)
tree_build = define(tree.TREE_BUILD)
tree_build_lattice = define(tree.TREE_BUILD_LATTICE)
draft_tree = define(logits.DRAFT_TREE)
verify_attn_mla = define(attention.VERIFY_ATTN_MLA)
verify_attn_gqa = define(attention.VERIFY_ATTN_GQA)
verify_conv = define(recurrent.VERIFY_CONV)
verify_delta_rule = define(recurrent.VERIFY_DELTA_RULE)
target_pick = define(logits.TARGET_PICK)
tree_accept = define(tree.TREE_ACCEPT)
tree_sample = define(sample.TREE_SAMPLE)
greedy_step = define(tree.GREEDY_STEP)
kv_compact = define(cache.KV_COMPACT)
commit_conv = define(recurrent.COMMIT_CONV)
commit_delta_rule = define(recurrent.COMMIT_DELTA_RULE)

__all__ = [
    "commit_conv",
    "commit_delta_rule",
    "draft_topk",
    "draft_tree",
    "greedy_step",
    "kv_compact",
    "sharded_draft_topk",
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
