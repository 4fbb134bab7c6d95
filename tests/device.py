"""Helpers for tests that run kernels, on a GPU or on the host shim."""

from kdtr import gpu
from kdtr.bench.workload import download, upload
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
