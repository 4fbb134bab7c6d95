import pytest
from device import assert_exact, run
from hypothesis import HealthCheck, given, settings
from standard_goldens import goldens

from kdtr.fixtures.registry import OPS

pytestmark = pytest.mark.gpu

CASES = [pytest.param(op, c, id=f"{op.name}/{c.name}") for op in OPS.values() for c in op.cases()]
ONLY_ON_A_GPU = {"large": pytest.mark.hardware}
STRATEGIES = [
    pytest.param(op, strategy, id=f"{op.name}/{name}", marks=ONLY_ON_A_GPU.get(name, ()))
    for op in OPS.values()
    for name, strategy in op.strategies().items()
]


@pytest.mark.parametrize(("op", "case"), CASES)
def test_golden(op, case):
    golden = goldens(op.name)[case.name]
    assert_exact(golden, run(op.name, golden.inputs))


@pytest.mark.parametrize(("op", "strategy"), STRATEGIES)
def test_sweep(op, strategy):
    @settings(
        max_examples=15,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def agrees(inputs):
        assert_exact(op.golden("drawn", "", inputs), run(op.name, inputs))

    agrees()


@pytest.mark.hardware
@pytest.mark.parametrize(("op", "case"), [each for each in CASES if "attn" in each.id])
def test_golden_on_the_portable_path(op, case, monkeypatch):
    monkeypatch.setenv("KDTR_PORTABLE", "1")
    test_golden(op, case)
