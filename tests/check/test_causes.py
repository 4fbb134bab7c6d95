from dataclasses import replace

from kdtr.check.causes import group_by_cause
from kdtr.check.runner import Need, Result
from kdtr.fixtures.verdict import Grade


def failure(name, cause, diagnoses="", size=0):
    return Result("op", name, Grade.WRONG, cause=cause, diagnoses=tuple(diagnoses), size=size)


def test_a_group_holds_one_diagnosis_or_else_one_symptom():
    run = [
        failure("large", "mask", "x", size=9),
        failure("small", "links", "x", size=1),
        failure("medium", "mask", "x", size=5),
        failure("unknown", "mask"),
        replace(failure("odd", "token"), need=Need.UNUSUAL_INPUT),
    ]
    assert [([r.case for r in g.results], g.diagnoses) for g in group_by_cause(run)] == [
        (["small", "medium", "large"], {"x": 3}),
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
