"""The guards that `kdtr check` puts around kernels must be able to fail."""

import numpy as np
import pytest
from device import assert_exact, golden
from numpy.lib.stride_tricks import as_strided

from kdtr import gpu
from kdtr.check.targets.base import Fault
from kdtr.check.targets.guarded import call_guarded
from kdtr.fixtures.op import keywords
from kdtr.fixtures.verdict import Grade

pytestmark = pytest.mark.gpu


def guarded(case, then):
    def kernel(out, **arguments):
        gpu.tree_build(**arguments, out=out)
        then(arguments | out)

    return call_guarded(case.op, kernel, keywords(case.inputs))


def test_a_clean_kernel_passes():
    case = golden("tree_build/default")
    assert_exact(case, guarded(case, lambda arrays: None))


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

    verdict = case.op.judge(case, call_guarded(case.op, lazy, keywords(case.inputs)), True)
    assert verdict.grade is Grade.WRONG
    assert "should be -1" in verdict.detail
