"""The ops that run two others in turn."""

from numpy.typing import ArrayLike

from kdtr.reference.logits import draft_topk
from kdtr.reference.tree.accept import tree_accept
from kdtr.reference.tree.build import tree_build
from kdtr.results import Step, Tree
from kdtr.spec import HostCall
from kdtr.spec.docs import documented
from kdtr.spec.logits import DRAFT_TREE
from kdtr.spec.tree import GREEDY_STEP, TREE_ACCEPT, TREE_BUILD
from kdtr.spec.values import HostArray


@documented(DRAFT_TREE)
def draft_tree(
    logits: ArrayLike,
    root_token: ArrayLike,
    budget: int,
    *,
    k: int | None = None,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: ArrayLike | None = None,
) -> Tree[HostArray]:
    """`draft_topk`, then `tree_build` on its table, as the DDTree authors' builder goes."""
    call = HostCall(DRAFT_TREE, locals())
    values = call.values | vars(draft_topk(call["logits"], call.sizes["k"]))
    return tree_build(**{field.name: values[field.name] for field in TREE_BUILD.inputs})


@documented(GREEDY_STEP)
def greedy_step(
    top_log_probs: ArrayLike,
    top_token_ids: ArrayLike,
    root_token: ArrayLike,
    budget: int,
    target_predict: ArrayLike,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    stop_tokens: ArrayLike | None = None,
    max_commit: ArrayLike | None = None,
    max_nodes: ArrayLike | None = None,
) -> Step[HostArray]:
    """`tree_build`, then `tree_accept` on its trees, for predictions that are known beforehand."""
    values = dict(locals())
    for spec, function in ((TREE_BUILD, tree_build), (TREE_ACCEPT, tree_accept)):
        values |= vars(function(**{field.name: values[field.name] for field in spec.inputs}))
    return Step(**{field.name: values[field.name] for field in GREEDY_STEP.outputs})
