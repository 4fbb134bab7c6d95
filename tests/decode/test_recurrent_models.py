"""The recurrent references against transformers' own gated delta net layer."""

import numpy as np
import pytest
from decoding import random_model, torch

from kdtr.decode import backends
from kdtr.decode.recurrent import RecurrentStates
from kdtr.decode.support import recurrent_layers


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
@pytest.mark.parametrize("taps", [2, 4])
def test_the_references_give_each_node_what_transformers_layer_gives_its_path(family, taps):
    module = recurrent_layers(random_model(family, linear_conv_kernel_dim=taps))[0]
    states = RecurrentStates([module], 1)
    states.allocate(9)
    parents, accepted = [-1, 0, 0, 1, 2, 4, 1, 5, 7], [0, 2, 4, 5, 7, 8]
    trees = {"parents": torch.tensor([parents]), "num_nodes": torch.tensor([9])}
    prefix = torch.zeros(0, 128)
    for seed, kept in enumerate((2, 6, 0, 1, 1)):
        hidden = torch.from_numpy(np.random.default_rng(seed).normal(size=(1, 9, 128))).float()
        with torch.no_grad():
            ours = states.forward(
                module, hidden, lambda op, own: backends.run(op, own | trees).output
            )
            paths = {-1: []}
            for node, parent in enumerate(parents):
                paths[node] = [*paths[parent], node]
                theirs = module(torch.cat([prefix, hidden[0, paths[node]]])[None])[0, -1]
                torch.testing.assert_close(ours[0, node], theirs, atol=1e-4, rtol=0)
        path, length = torch.tensor([[*accepted, -1, -1, -1]]), torch.tensor([kept])
        for op, arguments in states.commits().items():
            backends.run(op, arguments | {"accepted_path": path, "commit_len": length})
        prefix = torch.cat([prefix, hidden[0, accepted[:kept]]])
