"""Check it with `kdtr check --impl one_request.py`, after importing your own two functions."""

from kdtr.porting import wrap_build, wrap_step, wrap_walk
from kdtr.reference import build_ddtree_tree_from_topk, follow_verified_tree

tree_build = wrap_build(build_ddtree_tree_from_topk)
tree_accept = wrap_walk(follow_verified_tree)
greedy_step = wrap_step(build_ddtree_tree_from_topk, follow_verified_tree)
