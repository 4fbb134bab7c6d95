"""The references reproduce the trees that the authors' code made."""

import numpy as np
import pytest

from kdtr.fixtures.tree.inputs.recorded import crafted_drafts, real_drafts
from kdtr.reference import build_ddtree_tree_from_topk, tree_build


@pytest.mark.parametrize("budget", [16, 64, 256, 1024])
def test_real_trees(budget):
    real = real_drafts()
    tree = tree_build(real["top_log_probs"], real["top_token_ids"], real["root_token"], budget)
    assert tree.num_nodes.tolist() == [budget + 1] * 24
    np.testing.assert_array_equal(tree.tokens, real[f"tokens_{budget}"])
    np.testing.assert_array_equal(tree.parents, real[f"parents_{budget}"])


@pytest.mark.parametrize("crafted", crafted_drafts(), ids=lambda each: each.separates)
def test_crafted_trees(crafted):
    tree = build_ddtree_tree_from_topk(crafted.top_log_probs, crafted.top_token_ids, crafted.budget)
    assert tree.node_token_ids.tolist() == crafted.node_token_ids
    assert tree.parents == crafted.parents
