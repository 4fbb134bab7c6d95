"""Which search the builder takes. Both give the same bits, so no golden can tell."""

import sys

import numpy as np
import pytest
from device import assert_agrees, run

from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs import tables
from kdtr.fixtures.tree.inputs.recorded import real_draft
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.tree.build import SERIAL_BUDGET, VARIANTS

pytestmark = pytest.mark.gpu


class WithoutSerialSearch(Kernel):
    """A builder that returns the root alone where it would search serially."""

    def source(self):
        call = "best_first(table, budget, min_score, shared.nodes)"
        assert super().source().count(call) == 1
        return super().source().replace(call, "1")


@pytest.fixture(autouse=True)
def parallel_only(monkeypatch):
    # Compiled kernels are cached by their fields, which the added definition keeps apart.
    kernels = [
        WithoutSerialSearch(path, (*defines, ("PARALLEL_ONLY", 1)), *rest)
        for path, defines, *rest in (variant.kernel for variant in VARIANTS)
    ]
    variants = [each._replace(kernel=k) for each, k in zip(VARIANTS, kernels, strict=True)]
    monkeypatch.setattr(sys.modules["kdtr.gpu.tree.build"], "VARIANTS", variants)


@pytest.mark.parametrize("budget", [SERIAL_BUDGET + 1, 64, 80, 81, 256, 257, 1024])
def test_every_real_table_is_built_in_parallel(budget):
    inputs = real_draft(slice(None), budget, budget)
    assert_agrees("tree_build", inputs)


@pytest.mark.parametrize("budget", [64, 256])
@pytest.mark.parametrize(
    ("row", "parallel"),
    [
        pytest.param([-0.5, -1, -2, -3], True, id="plain"),
        pytest.param([0, -1, -1, -np.inf], True, id="zero-tie-and-masked"),
        pytest.param([-(2.0**-23), -1, -2, -3], True, id="fine"),
        pytest.param([-(2.0**-27), -1, -2, -3], False, id="too-fine"),
        pytest.param([-(2.0**-140), -1, -2, -3], False, id="subnormal"),
        pytest.param([-0.5, -1, -3, -2], False, id="unsorted"),
        pytest.param([0.25, -1, -2, -3], False, id="positive"),
        pytest.param([-0.5, -1, -2, np.nan], False, id="nan"),
    ],
)
def test_one_row_decides_whether_the_proof_holds(row, parallel, budget):
    inputs = tables.draft(Rng(0), [[[-0.5, -1.25, -1.75, -3]] * 7 + [row]], budget)
    assert run("tree_build", inputs)["num_nodes"].tolist() == [1 + budget * parallel]
