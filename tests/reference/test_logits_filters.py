"""The filters, against transformers' own processors and by hand."""

import numpy as np
import pytest
from model_extra import require_packages

from kdtr.reference.filters import filtered, target_probs
from kdtr.spec.masks import pack_mask

FALLING = np.log([0.4, 0.3, 0.2, 0.1])


@pytest.mark.parametrize(
    ("row", "filters", "kept"),
    [
        (FALLING, {"top_k": 3, "top_p": 0.75}, [0, 1]),
        (FALLING, {"top_k": 3, "top_p": 0.75, "joint_filters": True}, [0, 1, 2]),
        (FALLING, {"top_k": 2, "top_p": 0.75, "joint_filters": True}, [0, 1]),
        (FALLING, {"top_k": 9}, [0, 1, 2, 3]),
        (FALLING, {"top_p": 0.0}, [0]),
        (FALLING, {"min_p": 0.4}, [0, 1, 2]),
        ([1, 5, 1, 0, 5], {"min_p": 1.0}, [1, 4]),
        ([1, 5, 1, 0, 5], {"top_k": 3}, [0, 1, 2, 4]),
        ([1, 5, 1, 0, 5], {"top_p": 0.1}, [1, 4]),
        ([0, -100, -np.inf], {"top_k": 3, "top_p": 1.0}, [0, 1]),
    ],
)
def test_by_hand(row, filters, kept):
    assert np.flatnonzero(filtered(np.array(row, float), 1.0, **filters) > -np.inf).tolist() == kept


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
