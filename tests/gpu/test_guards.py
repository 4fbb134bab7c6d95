"""The guards that `kdtr check` puts around kernels must be able to fail."""

import textwrap

import numpy as np
import pytest
from checking import run_case
from device import golden
from numpy.lib.stride_tricks import as_strided
from small_suite import build_golden

from kdtr import gpu
from kdtr.check.ports import builtin_port
from kdtr.check.targets.base import Fault
from kdtr.check.targets.guarded import call_guarded
from kdtr.check.targets.process import python_target
from kdtr.fixtures.verdict import Grade

pytestmark = pytest.mark.gpu


def guarded(case, then):
    def kernel(out, **arguments):
        gpu.tree_build(**arguments, out=out)
        then(arguments | out)

    return call_guarded(case.op, kernel, case.inputs, builtin_port()[1])


@pytest.mark.parametrize(
    ("step", "message"),
    [(1, "0 bytes past the end of num_nodes"), (-1, "4 bytes before num_nodes")],
)
def test_a_write_beside_an_output_is_a_fault(cupy, step, message):
    def overrun(arrays):
        edge = arrays["num_nodes"][-1:] if step > 0 else arrays["num_nodes"][:1]
        strided = as_strided if isinstance(edge, np.ndarray) else cupy.lib.stride_tricks.as_strided
        strided(edge, (2,), (4 * step,))[1] = -1

    with pytest.raises(Fault, match=message):
        guarded(golden("tree_build/default"), overrun)


def test_a_changed_input_is_a_fault():
    def change(arrays):
        arrays["top_token_ids"][0, 1, 2] += 1

    with pytest.raises(Fault, match=r"changed its input top_token_ids\[0, 1, 2\]"):
        guarded(golden("tree_build/default"), change)


def test_unwritten_padding_is_wrong():
    case = golden("tree_build/underfull")

    def lazy(out, **arguments):
        gpu.tree_build(**arguments, out={k: v for k, v in out.items() if k != "parents"})
        count = int(case.outputs["num_nodes"].max())
        out["parents"][:, :count] = gpu.tree_build(**arguments).parents[:, :count]

    outputs = call_guarded(case.op, lazy, case.inputs, builtin_port()[1])
    verdict = case.op.judge(case, outputs, True)
    assert verdict.grade is Grade.WRONG
    assert "should be -1" in verdict.detail


def assert_outside_port_is_guarded(tmp_path, module):
    source = f"""
        import {module}
        from kdtr import gpu
        KDTR_ARRAYS = "{module}"
        def tree_build(top_log_probs, top_token_ids, root_token, budget, out):
            gpu.tree_build(top_log_probs, top_token_ids, root_token, budget, out=out)
            assert type(root_token).__module__ == "{module}"
            if budget == 2: root_token[1] += 1
            if budget == 3: out["depths"][0, 1] = 0
    """
    (tmp_path / "port.py").write_text(textwrap.dedent(source))
    with python_target(str(tmp_path / "port.py"), 300) as target:
        results = [run_case(target, build_golden(budget=budget)) for budget in (1, 3, 2)]
    assert [result.grade for result in results] == ["exact", "wrong", "wrong"], results
    assert "depths" in results[1].detail
    assert results[2].detail == "changed its input root_token[1]"


def test_a_port_may_ask_for_cupy_arrays(tmp_path):
    assert_outside_port_is_guarded(tmp_path, "cupy")


@pytest.mark.hardware
def test_a_port_may_ask_for_torch_tensors(tmp_path, torch):
    assert_outside_port_is_guarded(tmp_path, "torch")
