"""From a drafter's logits to a tree, as the DDTree authors' builder goes."""

from numpy.typing import ArrayLike

from kdtr.reference.logits import draft_topk
from kdtr.reference.tree.build import tree_build
from kdtr.results import Tree
from kdtr.spec import HostCall
from kdtr.spec.docs import documented
from kdtr.spec.draft import DRAFT_TREE
from kdtr.spec.tree import TREE_BUILD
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
    """`draft_topk`, then `tree_build` on its table."""
    call = HostCall(DRAFT_TREE, locals())
    values = call.values | vars(draft_topk(call["logits"], call.sizes["k"]))
    return tree_build(**{field.name: values[field.name] for field in TREE_BUILD.inputs})
