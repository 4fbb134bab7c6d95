import pytest
from device import assert_exact, run, sweep
from standard_goldens import goldens

from kdtr.fixtures.registry import OPS
from kdtr.fixtures.strategies import all_strategies

pytestmark = pytest.mark.gpu

# Strategies and cases that are too large for the host shim.
ONLY_ON_A_GPU = dict.fromkeys(
    ("large", "large-trees", "large-filters", "crossed", "repeated", "fine", "drawn-fine"),
    pytest.mark.hardware,
)
ONLY_ON_A_GPU |= dict.fromkeys(
    ("every-key", "every-key-narrow", "fp8-q-every-key", "fp8-q-long-sum", "fp8-q-tiny-long-sum"),
    pytest.mark.hardware,
)
CASES = [
    pytest.param(op, case, id=f"{op.name}/{case.name}", marks=ONLY_ON_A_GPU.get(case.name, ()))
    for op in OPS.values()
    for case in op.cases()
]
CASES += [
    pytest.param(op, case, id=f"{op.name}/{case.name}", marks=pytest.mark.hardware)
    for op in OPS.values()
    for case in op.pairwise_cases()
]
STRATEGIES = [
    pytest.param(op, strategy, id=f"{op.name}/{name}", marks=ONLY_ON_A_GPU.get(name, ()))
    for op in OPS.values()
    for name, strategy in all_strategies(op).items()
]


@pytest.mark.parametrize(("op", "case"), CASES)
def test_golden(op, case):
    golden = goldens(op.name).get(case.name) or op.generate(case, 0)
    assert_exact(golden, run(op.name, golden.inputs))


@pytest.mark.parametrize(("op", "strategy"), STRATEGIES)
def test_sweep(op, strategy):
    sweep(op.name, strategy, 15)


@pytest.mark.hardware
@pytest.mark.parametrize(("op", "case"), [each for each in CASES if "attn" in each.id])
def test_golden_on_the_portable_path(op, case, monkeypatch):
    monkeypatch.setenv("KDTR_PORTABLE", "1")
    test_golden(op, case)
