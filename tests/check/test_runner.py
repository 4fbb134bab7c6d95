from dataclasses import dataclass

import numpy as np
import pytest
from small_suite import build_golden, step_golden

from kdtr.check.report import Report
from kdtr.check.runner import Result, run_case
from kdtr.check.targets.base import TargetError
from kdtr.fixtures.verdict import Grade

PADDED = build_golden(budget=8)  # nodes 7 and 8 are padding


@dataclass
class Canned:
    outputs: dict
    builtin: bool = False
    ops = {"tree_build": ["pad_token"]}  # noqa: RUF012

    def call(self, op, inputs):
        return self.outputs

    def log(self):
        return ""


def with_token(node, token):
    tokens = PADDED.outputs["tokens"].astype(np.int64)
    tokens[1, node] = token
    return PADDED.outputs | {"tokens": tokens}


def without(*names):
    return {name: value for name, value in PADDED.outputs.items() if name not in names}


def test_one_wrong_element_is_named():
    result = run_case(Canned(with_token(6, 999)), PADDED)
    assert result.grade == "wrong"
    for part in ("request 1", "node 6", "999", str(PADDED.outputs["tokens"][1, 6])):
        assert part in result.detail


@pytest.mark.parametrize("junk", [999, 2**62])
def test_padding_counts_only_for_the_builtin_kernels(junk):
    assert run_case(Canned(with_token(7, junk)), PADDED).grade == "exact"
    assert run_case(Canned(with_token(7, junk), builtin=True), PADDED).grade in ("wrong", "error")


def test_a_value_that_would_wrap_to_the_right_one_fails():
    result = run_case(Canned(with_token(0, 2**32 + 6)), PADDED)
    assert result.grade == "error"
    assert "tokens[1, 0] is 4294967302" in result.detail


def test_optional_outputs_go_unchecked_unless_the_target_is_builtin():
    result = run_case(Canned(without("scores", "visibility")), PADDED)
    assert (result.grade, result.unchecked) == ("exact", ("scores", "visibility"))
    assert run_case(Canned(without("scores"), builtin=True), PADDED).grade == "error"


@pytest.mark.parametrize(
    ("outputs", "detail"),
    [
        (without("tokens"), "did not return tokens"),
        ({}, "did not return num_nodes, tokens, parents"),
        (PADDED.outputs | {"num_nodes": np.array([7])}, "has shape [1], but should be [B=2]"),
        (PADDED.outputs | {"depths": "none"}, "depths must hold numbers"),
    ],
)
def test_unusable_outputs_are_errors(outputs, detail):
    result = run_case(Canned(outputs), PADDED)
    assert result.grade == "error"
    assert detail in result.detail


def test_a_missing_op_or_optional_argument_skips():
    for golden, detail in [
        (step_golden(), "the target has no greedy_step"),
        (build_golden(min_score=np.float32(-1)), "the target does not take min_score"),
    ]:
        result = run_case(Canned(golden.outputs), golden)
        assert (result.grade, result.detail) == ("skipped", detail)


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
    results = [Result(each[0], "case", Grade(each[2:])) for each in grades.split()]
    assert Report("port.py", require, named.split(), results).status == status


def test_the_misfit_that_is_named_is_one_that_matters():
    tokens = PADDED.outputs["tokens"].astype(np.int64)
    tokens[:, 7:] = tokens[1, 3] = 2**40
    assert "tokens[1, 3] is" in run_case(Canned(PADDED.outputs | {"tokens": tokens}), PADDED).detail


def test_wild_padding_changes_no_verdict():
    outputs = with_token(6, 999)
    plain = run_case(Canned(outputs), PADDED)
    outputs["tokens"][:, 7:] = 2**40
    assert run_case(Canned(outputs), PADDED) == plain


def test_errors_that_differ_only_in_numbers_share_a_cause():
    def cause(message):
        def call(op, inputs):
            raise TargetError(message)

        target = Canned({})
        target.call = call
        return run_case(target, PADDED).cause

    first = cause("index 32 of [2, 4] (at port.py:12)")
    assert first == cause("index -7 of [3] (at port.py:12)")
    assert first != cause("index 32 of [2, 4] (at port.py:13)")
