"""Top-k and the pick, against plain Python and decimal arithmetic."""

import math
from decimal import Decimal
from itertools import accumulate

import numpy as np
import pytest
from sampling import assert_samples_softmax
from standard_goldens import goldens

from kdtr.errors import InputError
from kdtr.fixtures.logits.inputs.rows import TYPES
from kdtr.reference import draft_topk, target_pick
from kdtr.spec.logits import FILTERS


def short(op):
    return [
        g
        for g in goldens(op).values()
        if g.inputs["logits"].size < 12_000 and not g.inputs.keys() & {f.name for f in FILTERS}
    ]


def shifted(row):
    values = [Decimal(float(each)) for each in row]
    top = max(values)
    return [each - top for each in values]


@pytest.mark.parametrize("golden", short("draft_topk"), ids=lambda g: g.name)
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


@pytest.mark.parametrize("golden", short("target_pick"), ids=lambda g: g.name)
def test_pick_against_decimals(golden):
    inputs = golden.inputs
    for (b, node), got in np.ndenumerate(golden.outputs["target_predict"]):
        if "num_nodes" in inputs and node >= inputs["num_nodes"][b]:
            assert got == -1
        elif "temperature" in inputs and inputs["temperature"][b] > 0:
            heat = Decimal(float(inputs["temperature"][b]))
            sums = list(accumulate((x / heat).exp() for x in shifted(inputs["logits"][b, node])))
            mass = Decimal(float(inputs["uniform"][b, node])) * sums[-1]
            assert got == sum(each <= mass for each in sums)
        else:
            row = inputs["logits"][b, node].astype(float).tolist()
            assert got == row.index(max(row))


def test_by_hand():
    table = draft_topk([[[-math.inf, math.log(3), -math.inf, 0]]], 4)
    assert table.top_token_ids.tolist() == [[[1, 3, 0, 2]]]
    np.testing.assert_allclose(np.exp(table.top_log_probs), [[[0.75, 0.25, 0, 0]]], 1e-6)
    picks = goldens("target_pick")["crafted-sampled"].outputs["target_predict"]
    assert picks.tolist() == [[1, 1, 3, 3, 3]]


def pick(**inputs):
    return target_pick(**inputs).target_predict


@pytest.mark.parametrize("dtype", TYPES)
def test_draws_follow_the_distribution(dtype):
    assert_samples_softmax(pick, dtype)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda given: {"temperature": given["temperature"] * 1.2}, "sigmas"),
        (lambda given: {"uniform": given["uniform"] * 0.9}, "sigmas"),
        (lambda given: {"temperature": given["temperature"] * 0}, "sigmas"),
        (lambda given: {"logits": np.maximum(given["logits"], 0)}, "probability 0"),
    ],
)
def test_the_distribution_test_fails_a_wrong_sampler(change, words):
    with pytest.raises(AssertionError, match=words):
        assert_samples_softmax(lambda **given: pick(**given | change(given)))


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
