"""The checker goes by roles and by the spec's batch axis, never by an axis's name or place."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from judging import diagnose
from plugins import declare, installed, routes
from small_suite import ROOT

import kdtr
from kdtr.fixtures.coerce import user_inputs, user_outputs
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade

PORT = ROOT / "tests" / "unusual_ops.py"
# Each op, with an element of its first output that counts, one in padding, and the former's place.
OPS = {
    "float_bnw": ((1, 1, 3), (1, 2, 0), "request 1, N = 1: weights at [3] is"),
    "batch_second": ((4, 1, 1, 2), (0, 1, 2, 0), "request 1, N = 1: y at [4, 2] is"),
    "batch_last": ((1, 4, 1), (2, 0, 1), "request 1, N = 1: y at [4] is"),
    "in_place": ((2, 4, 1), None, "layers = 2: state at [4, 1] is"),
    "no_batch": ((2, 1), (3, 0), "N = 2: y at [1] is"),
    "other_batch": ((1, 1), (1, 2), "request 1, n = 1: parents is"),
}
each_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(autouse=True)
def plugin(tmp_path):
    declare(tmp_path / "site", **{op: f"unusual:{op.upper()}" for op in OPS})
    shutil.copy(PORT, tmp_path / "site" / "unusual.py")
    with installed(tmp_path / "site"):
        yield


@pytest.fixture
def buggy(tmp_path):
    (tmp_path / "buggy.py").write_text(PORT.read_text().replace("STEP = 1", "STEP = 2"))
    return tmp_path / "buggy.py"


def golden_of(name):
    op = known_ops()[name]
    return op.generate(op.cases()[0], 0)


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.slow] * (op != "other_batch")) for op in OPS]
)
def test_every_route_judges_and_diagnoses(cli, op, buggy, tmp_path):
    cli("gen", "golden", "--op", op)
    for route in routes(PORT, op, tmp_path / "golden", tmp_path / "right"):
        assert f"{op}: 1 exact" in cli("check", "golden", *route).output
    for route in routes(buggy, op, tmp_path / "golden", tmp_path / "wrong"):
        assert "diagnosis: steps by two" in cli("check", "golden", *route, status=1).output
    cli("mutants", "--op", op)
    shown = cli("show", f"golden/{op}/default.kdtr").output
    assert ("request 0 of 2" if op == "other_batch" else "no tree to draw") in shown


def test_stress_draws_the_cases_again(cli, buggy):
    flags = ["stress", "--examples", "5", *(f"--op={op}" for op in OPS)]
    assert cli(*flags, "--impl", str(PORT)).output.count(": 5 exact") == len(OPS)
    output = cli(*flags, "--impl", str(buggy), status=1).output
    assert output.count("diagnosis: steps by two") == len(OPS)


@each_op
def test_gen_from_json_gives_the_same_golden(cli, op, tmp_path):
    golden = golden_of(op)
    cli("gen", "golden", "--op", op)
    if op == "in_place":  # bare numbers have no type for the state's bytes to keep
        kdtr.save(file := tmp_path / "mine.kdtr", golden.inputs)
    else:
        entries = {name: array.tolist() for name, array in golden.inputs.items()}
        (file := tmp_path / "mine.json").write_text(json.dumps(entries))
    cli("gen", "golden", "--op", op, "--from", str(file))
    mine, standard = (kdtr.load(f"golden/{op}/{name}.kdtr") for name in ("mine", "default"))
    assert mine.keys() == standard.keys()
    for name in (name for name in standard if not name.startswith("meta/")):
        np.testing.assert_array_equal(mine[name], standard[name], strict=True)


@each_op
def test_the_default_judge_finds_one_element_and_ignores_padding(op):
    golden, (real, padding, place) = golden_of(op), OPS[op]

    def changed(index):
        name, array = next(iter(golden.outputs.items()))
        array = array.copy()
        array[index] += 7
        return golden.outputs | {name: array}

    verdict = golden.op.judge(golden, changed(real), False)
    assert verdict.grade is Grade.WRONG
    assert verdict.detail.startswith(place)
    assert diagnose(golden, changed(real)) == []
    if padding:
        assert golden.op.judge(golden, changed(padding), False).grade is Grade.EXACT
        assert golden.op.judge(golden, changed(padding), True).grade is Grade.WRONG


def test_a_tolerance_and_a_named_slot_axis_are_honoured():
    golden = golden_of("batch_second")
    for error, grade in (0.005, Grade.EXACT), (0.02, Grade.WRONG):
        assert golden.op.judge(golden, {"y": golden.outputs["y"] + error}, False).grade is grade
    golden = golden_of("batch_last")
    for index, grade in ((1, 0, 2), Grade.EXACT), ((1, 4, 1), Grade.WRONG):
        odd = golden.outputs["odd"].copy()
        odd[index] ^= True
        assert golden.op.judge(golden, golden.outputs | {"odd": odd}, False).grade is grade


def test_one_request_gains_its_batch_axis_in_the_right_place():
    op = known_ops()["batch_second"]
    inputs = user_inputs(op, {"x": np.ones((5, 4, 3))}, ["num_nodes=2", "negate=true"])
    assert inputs["x"].shape == (5, 1, 4, 3)
    golden = op.golden("one", "", inputs)
    assert (golden.outputs["y"] == -2).all()
    assert user_outputs(golden, {"y": np.ones((5, 4, 3))})["y"].shape == (5, 1, 4, 3)


def test_a_mask_with_other_axis_names_may_be_dense():
    entries = {"x": np.ones((3, 2)), "seen": np.eye(3, dtype=bool), "num_nodes": np.array(3)}
    inputs = user_inputs(known_ops()["other_batch"], entries)
    assert inputs["seen"].tolist() == [[[1], [2], [4]]]


def test_show_compares_an_output_that_the_batch_shares(cli, buggy, tmp_path):
    cli("gen", "golden", "--op", "other_batch")
    routes(buggy, "other_batch", tmp_path / "golden", tmp_path / "wrong")
    files = (f"{folder}/other_batch/default.kdtr" for folder in ("golden", "wrong"))
    output = cli("show", next(files), "--actual", next(files)).output
    assert "parents is -1, expected 0" in output
    assert "total[0] is" in output


@pytest.mark.parametrize(
    ("changes", "inputs", "message"),
    [
        ({}, {"negat": True}, "batch_second has no argument negat"),
        ({}, {"negate": 1}, "negate must be true or false"),
        ({"reference": lambda x, **_: {"y": x[0]}}, {}, "y from the reference .* has shape"),
        ({"reference": lambda x, **_: {"y": x.astype(float)}}, {}, "has type float64"),
        ({"tolerances": lambda *_: {}}, {}, "no tolerance for its output y"),
    ],
)
def test_an_authors_mistakes_are_named(changes, inputs, message):
    golden = golden_of("batch_second")
    with pytest.raises(kdtr.InputError, match=message):
        replace(golden.op, **changes).golden("case", "", golden.inputs | inputs)
