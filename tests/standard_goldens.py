"""The standard goldens, made once for each test process. Tests must not change them."""

from functools import cache

from kdtr.fixtures.registry import OPS

TREE_OPS = ["tree_build", "tree_accept", "greedy_step"]
ATTENTION_OPS = ["verify_attn_mla", "verify_attn_gqa"]
LOGITS_OPS = ["draft_topk", "target_pick"]


@cache
def goldens(op, seed=0):
    """One op's goldens by case name."""
    return {case.name: OPS[op].generate(case, seed) for case in OPS[op].cases()}


def mutant(op, name):
    return next(each for each in OPS[op].mutants() if each.name == name)


def quick_strategies(op):
    """One op's strategies, less the one whose examples take seconds."""
    return {name: each for name, each in OPS[op].strategies().items() if name != "large"}
