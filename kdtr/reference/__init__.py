"""The specification, in plain numpy. Every golden and kernel is held to these functions."""

from kdtr.reference.attention.verify import verify_attn_gqa, verify_attn_mla
from kdtr.reference.cache import kv_compact
from kdtr.reference.logits import draft_topk, target_pick
from kdtr.reference.recurrent import commit_conv, commit_delta_rule, verify_conv, verify_delta_rule
from kdtr.reference.sample import tree_sample
from kdtr.reference.tree.accept import follow_verified_tree, tree_accept
from kdtr.reference.tree.build import DraftTree, build_ddtree_tree_from_topk, tree_build
from kdtr.reference.tree.chained import draft_tree, greedy_step
from kdtr.reference.tree.lattice import tree_build_lattice

__all__ = [
    "DraftTree",
    "build_ddtree_tree_from_topk",
    "commit_conv",
    "commit_delta_rule",
    "draft_topk",
    "draft_tree",
    "follow_verified_tree",
    "greedy_step",
    "kv_compact",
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
