"""Helpers for tests that run kernels, on a GPU or on the host shim."""

from kdtr import gpu
from kdtr.bench.workload import download, upload
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.verdict import Grade


def golden(case_id):
    op_name, name = case_id.split("/")
    op = OPS[op_name]
    return op.generate(next(case for case in op.cases() if case.name == name), 0)


def fetch(result):
    return download(vars(result))


def run(op_name, inputs):
    """CuPy has no 8-bit reals, so a cache of those goes as its bytes."""
    types = {name: value.dtype for name, value in inputs.items() if "float8" in value.dtype.name}
    as_bytes = {name: inputs[name].view("uint8") for name in types}
    outputs = fetch(getattr(gpu, op_name)(**upload(inputs | as_bytes)))
    return outputs | {name: outputs[name].view(dtype) for name, dtype in types.items()}


def assert_exact(expected, outputs):
    assert outputs.keys() == expected.outputs.keys()
    verdict = expected.op.judge(expected, outputs, True)
    assert verdict.grade is Grade.EXACT, verdict.detail
