"""Targets that answer in this process, for the tests of the checker."""

from types import SimpleNamespace

from kdtr.check.runner import attempt


def run_case(target, golden):
    return attempt(target, golden).result


def target_of(op, call, takes=(), builtin=False):
    return SimpleNamespace(ops={op.name: takes}, call=call, builtin=builtin, log="")


def answered(golden, outputs, **options):
    return run_case(target_of(golden.op, lambda _: outputs, **options), golden)
