import numpy as np
import pytest
from checking import answered, run_case, target_of
from small_suite import build_golden

from kdtr.check.report import Report
from kdtr.check.runner import Result
from kdtr.check.settings import Settings
from kdtr.check.targets.base import TargetError
from kdtr.fixtures.verdict import Grade

PADDED = build_golden(budget=8)  # nodes 7 and 8 are padding


def with_token(node, token, padding=-1):
    tokens = PADDED.outputs["tokens"].astype(np.int64)
    tokens[:, 7:] = padding
    tokens[1, node] = token
    return PADDED.outputs | {"tokens": tokens}


def without(*names):
    return {name: value for name, value in PADDED.outputs.items() if name not in names}


@pytest.mark.parametrize("junk", [999, 2**62])
def test_padding_counts_only_for_the_builtin_kernels(junk):
    assert answered(PADDED, with_token(7, junk)).grade == "exact"
    assert answered(PADDED, with_token(7, junk), builtin=True).grade in ("wrong", "error")


def test_optional_outputs_go_unchecked_unless_the_target_is_builtin():
    result = answered(PADDED, without("scores", "visibility"))
    assert (result.grade, result.unchecked) == ("exact", ("scores", "visibility"))
    assert answered(PADDED, without("scores"), builtin=True).grade == "error"


@pytest.mark.parametrize(
    ("outputs", "detail"),
    [
        (with_token(0, 2**32 + 6), "tokens[1, 0] is 4294967302"),  # which wraps to the right one
        (with_token(3, 2**40, padding=2**40), "tokens[1, 3] is"),
        (without("tokens"), "did not return tokens"),
        ({}, "did not return num_nodes, tokens, parents"),
        (PADDED.outputs | {"num_nodes": np.array([7])}, "has shape [1], but should be [B=2]"),
        (PADDED.outputs | {"depths": "none"}, "depths must hold numbers"),
    ],
)
def test_unusable_outputs_are_errors(outputs, detail):
    result = answered(PADDED, outputs)
    assert result.grade == "error"
    assert detail in result.detail


@pytest.mark.parametrize("require", ["exact", "optimal", "valid"])
@pytest.mark.parametrize(
    ("grades", "named", "status"),
    [
        ("a:exact", "", 0),
        ("a:exact a:skipped b:skipped", "a", 0),
        ("a:exact a:wrong", "", 1),
        ("a:exact b:error", "", 1),
        ("a:exact b:skipped", "a b", 1),
        ("a:exact", "a b", 1),
        ("b:skipped", "b", 1),
        ("b:skipped", "", 2),
        ("", "", 2),
    ],
)
def test_exit_status(require, grades, named, status):
    ops = {"a": "tree_build", "b": "tree_accept"}
    results = [Result(ops[each[0]], "case", Grade(each[2:])) for each in grades.split()]
    report = Report(Settings(require=require), [ops[each] for each in named.split()], results)
    assert report.status == status


def test_one_wrong_element_is_named_whatever_the_padding():
    result = answered(PADDED, with_token(6, 999))
    assert result.grade == "wrong"
    for part in ("request 1", "node 6", "999", str(PADDED.outputs["tokens"][1, 6])):
        assert part in result.detail
    assert answered(PADDED, with_token(6, 999, padding=2**40)) == result


def test_errors_that_differ_only_in_numbers_share_a_cause():
    def cause(message):
        def call(golden):
            raise TargetError(message)

        return run_case(target_of(PADDED.op, call), PADDED).cause

    first = cause("index 32 of [2, 4] (at port.py:12)")
    assert first == cause("index -7 of [3] (at port.py:12)")
    assert first != cause("index 32 of [2, 4] (at port.py:13)")
