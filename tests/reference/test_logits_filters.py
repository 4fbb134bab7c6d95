"""The filters, against transformers' own processors."""

import numpy as np
import pytest
from model_extra import require_packages

from kdtr.reference.filters import target_probs
from kdtr.spec.masks import pack_mask


@pytest.mark.slow
@pytest.mark.parametrize("joint", [False, True])
def test_against_transformers(joint):
    require_packages()
    import torch
    from transformers.generation import logits_process as process

    rng = np.random.default_rng(0)
    logits, allowed = rng.normal(0, 2, (120, 3, 70)), rng.random((120, 3, 70)) < 0.7
    temperature = rng.choice([0.3, 1, 1.7], 120)
    top_k, top_p = rng.choice([0, 1, 5, 20, 99], 120), rng.choice([0, 0.5, 0.9, 0.99, 1], 120)
    min_p = rng.choice([0, 0, 0.02, 0.3], 120)
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given = {"logits": logits, "allowed": pack_mask(allowed), "joint_filters": joint}
    for b, got in enumerate(target_probs(given | settings)):
        cuts = [process.TopKLogitsWarper(int(top_k[b]) or 70), process.TopPLogitsWarper(top_p[b])]
        scores = torch.from_numpy(np.where(allowed[b], logits[b], -np.inf))
        for processor in (
            process.TemperatureLogitsWarper(float(temperature[b])),
            *(cuts[::-1] if joint else cuts),
            process.MinPLogitsWarper(min_p[b]),
        ):
            scores = processor(None, scores)
        np.testing.assert_allclose(got, scores.softmax(-1).numpy(), rtol=1e-12)


def test_a_greedy_request_takes_the_first_best_token_that_is_allowed():
    given = {"logits": np.array([[[9.0, 1, 4, 4]]]), "temperature": np.zeros(1)}
    assert target_probs(given | {"allowed": np.array([[[0b1110]]])}).tolist() == [[[0, 0, 1, 0]]]
