"""Helpers for tests that run kernels, on a GPU or on the host shim."""

import numpy as np
from hypothesis import HealthCheck, given, settings

from kdtr import gpu
from kdtr.bench.workload import download, upload
from kdtr.fixtures.op import keywords
from kdtr.fixtures.registry import OPS


def golden(case_id):
    op_name, name = case_id.split("/")
    op = OPS[op_name]
    return op.generate(next(case for case in op.cases() if case.name == name), 0)


def fetch(result):
    return download(vars(result))


def run(op_name, inputs):
    return fetch(getattr(gpu, op_name)(**upload(inputs)))


def assert_exact(expected, outputs):
    assert outputs.keys() == expected.outputs.keys()
    verdict = expected.op.judge(expected, outputs, True)
    assert verdict.grade.rank <= expected.op.pass_line.rank, verdict.detail


def assert_agrees(op_name, inputs):
    assert_exact(OPS[op_name].golden("", "", inputs), run(op_name, inputs))


def sweep(op_name, strategy, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def agrees(inputs):
        assert_agrees(op_name, inputs)

    agrees()


def tensor(array, device="cuda"):
    """By way of bytes, since torch takes no bfloat16 from numpy and has little for uint32."""
    import torch

    dtype = getattr(torch, array.dtype.name.replace("uint32", "int32"))
    return torch.from_numpy(array.flatten().view(np.uint8)).view(dtype).view(array.shape).to(device)


def tensors(inputs, device="cuda"):
    values = keywords(inputs).items()
    return {name: tensor(v, device) if isinstance(v, np.ndarray) else v for name, v in values}


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array, device=0):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = lambda: (2, device)
