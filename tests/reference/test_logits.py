"""Top-k against decimal arithmetic, and the refusals of top-k and the pick."""

from decimal import Decimal

import numpy as np
import pytest
from standard_goldens import goldens

from kdtr.errors import InputError
from kdtr.reference import draft_topk, target_pick

SHORT = [each for each in goldens("draft_topk").values() if each.inputs["logits"].size < 12_000]


def shifted(row):
    values = [Decimal(float(each)) for each in row]
    top = max(values)
    return [each - top for each in values]


@pytest.mark.parametrize("golden", SHORT, ids=lambda g: g.name)
def test_topk_against_decimals(golden):
    logits, k = golden.inputs["logits"], int(golden.inputs["k"])
    for index in np.ndindex(logits.shape[:2]):
        row, values = logits[index].astype(float).tolist(), shifted(logits[index])
        ids = sorted(range(len(row)), key=lambda i: (-row[i], i))[:k]
        log_sum = sum(each.exp() for each in values).ln()
        with np.errstate(over="ignore"):
            want = np.array([float(values[i] - log_sum) for i in ids]).astype(np.float32)
        assert golden.outputs["top_token_ids"][index].tolist() == ids
        np.testing.assert_allclose(golden.outputs["top_log_probs"][index], want, 2**-23, 1e-14)


@pytest.mark.parametrize("op", [lambda logits: draft_topk(logits, 1), target_pick])
@pytest.mark.parametrize(
    ("logits", "words"),
    [
        ([[[0, 1], [0, np.nan]]], r"logits\[0, 1, 1\] is nan"),
        ([[[np.inf, 1]]], r"logits\[0, 0, 0\] is inf"),
        ([[[-np.inf, -np.inf]]], r"logits\[0, 0\] has no finite value"),
        ([[0.0, 1.0]], "logits has shape"),
        (np.zeros((1, 1, 0)), "vocabulary V must be from 1"),
        (np.zeros((0, 1, 2**20 + 1)), "vocabulary V must be from 1 to 1048576"),
    ],
)
def test_illegal_logits(op, logits, words):
    with pytest.raises(InputError, match=words):
        op(logits)


@pytest.mark.parametrize(("size", "k"), [(3, -1), (3, 4), (2000, 1025), (3, 1.0)])
def test_illegal_k(size, k):
    with pytest.raises(InputError, match="k must be"):
        draft_topk(np.zeros((1, 1, size)), k)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": [1]}, "needs uniform"),
        ({"temperature": [-1], "uniform": [[0]]}, r"temperature\[0\] is -1"),
        ({"temperature": [np.nan], "uniform": [[0]]}, r"temperature\[0\] is nan"),
        ({"temperature": [1], "uniform": [[1]]}, r"uniform\[0, 0\] is 1"),
        ({"num_nodes": [2]}, r"num_nodes\[0\] is 2"),
    ],
)
def test_illegal_options(options, words):
    with pytest.raises(InputError, match=words):
        target_pick(np.zeros((1, 1, 3)), **options)
