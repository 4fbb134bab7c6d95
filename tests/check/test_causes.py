from dataclasses import replace

from kdtr.check.causes import explanations, group_by_cause
from kdtr.check.runner import Need, Result
from kdtr.fixtures.verdict import Grade


def failure(name, cause, diagnoses="", size=0):
    return Result("op", name, Grade.WRONG, cause=cause, diagnoses=tuple(diagnoses), size=size)


def test_a_diagnosis_that_fits_by_chance_gives_way():
    run = [failure("a", "mask", "xy"), failure("b", "mask", "y"), failure("c", "mask")]
    assert explanations(run) == {"y": 2}
    assert explanations(run[:1]) == {"x": 1, "y": 1}
    assert explanations(run[:1], run) == {"y": 1}


def test_a_group_holds_one_diagnosis_or_else_one_symptom():
    run = [
        failure("large", "mask", "x", size=9),
        failure("small", "links", "zx", size=1),
        failure("medium", "mask", "x", size=5),
        failure("other", "token", "x"),
        failure("unknown", "token"),
        failure("second", "mask", "y"),
        replace(failure("odd", "token"), need=Need.UNUSUAL_INPUT),
    ]
    assert [([r.case for r in g.results], g.diagnoses) for g in group_by_cause(run)] == [
        (["other", "small", "medium", "large"], {"x": 4}),
        (["second"], {"y": 1}),
        (["unknown"], {}),
        (["odd"], {}),
    ]


def test_a_group_leads_with_its_worst_grade():
    mild = replace(failure("mild", "inexact", "x", size=1), grade=Grade.VALID)
    (group,) = group_by_cause([mild, failure("plain", "off", "x", size=2)])
    assert [each.case for each in group.results] == ["plain", "mild"]


def test_a_group_leads_with_the_smallest_case_that_loses_much():
    losses = {"nit": 1e-9, "small": 0.2, "worst": 0.9}
    (group,) = group_by_cause(
        [
            replace(failure(name, "loss", size=size), grade=Grade.VALID, mass_lost=loss)
            for size, (name, loss) in enumerate(losses.items())
        ]
    )
    assert [each.case for each in group.results] == ["small", "worst", "nit"]
