"""The docs' examples that need a GPU."""

import numpy as np
import pytest
from doc_examples import run_example

from kdtr import gpu, layouts, reference

pytestmark = pytest.mark.gpu

TABLE = {
    "top_log_probs": np.float32([[[-1, -2], [-1, -3]]]),
    "top_token_ids": np.int32([[[10, 11], [20, 21]]]),
    "root_token": np.int32([7]),
}


@pytest.mark.hardware
def test_a_captured_build(torch):
    given = {name: torch.from_numpy(array).cuda() for name, array in TABLE.items()}
    tokens = run_example("docs/gpu.md", "graph.replay()", **given)["tokens"]
    assert tokens.tolist() == reference.tree_build(**TABLE, budget=64).tokens.tolist()


def test_sglangs_layouts(cupy):
    tree = gpu.tree_build(**{name: cupy.asarray(each) for name, each in TABLE.items()}, budget=3)
    prefix_len = cupy.asarray(np.int32([5]))
    full = run_example("docs/engines.md", "sglang_tree", tree=tree, prefix_len=prefix_len)["full"]
    wanted = layouts.sglang_full_mask(reference.tree_build(**TABLE, budget=3), [5], 8192)
    np.testing.assert_array_equal(full.mask.get(), wanted.mask)


@pytest.mark.hardware
def test_the_step_in_a_loop(torch):
    prefix_len = run_example("docs/gpu.md", "step.commit")["prefix_len"]
    assert (prefix_len.cpu() >= torch.tensor([110, 17])).all()
