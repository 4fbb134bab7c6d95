"""Top-k and the pick, against plain Python and decimal arithmetic."""

from decimal import Decimal
from itertools import accumulate

import numpy as np
import pytest
from standard_goldens import goldens

from kdtr.errors import InputError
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
