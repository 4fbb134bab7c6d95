"""Build and accept in one call, for predictions that are known beforehand."""

from numpy.typing import ArrayLike

from kdtr.reference.tree.accept import tree_accept
from kdtr.reference.tree.build import tree_build
from kdtr.results import Step
from kdtr.spec.docs import documented
from kdtr.spec.tree import GREEDY_STEP, TREE_ACCEPT, TREE_BUILD
from kdtr.spec.values import HostArray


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
    """`tree_build`, then `tree_accept` on its trees."""
    values = dict(locals())
    for spec, function in ((TREE_BUILD, tree_build), (TREE_ACCEPT, tree_accept)):
        values |= vars(function(**{field.name: values[field.name] for field in spec.inputs}))
    return Step(**{field.name: values[field.name] for field in GREEDY_STEP.outputs})
