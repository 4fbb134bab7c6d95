import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread
from small_suite import build_golden, step_golden

from kdtr import formats
from kdtr.fixtures.bundles import to_bundle
from kdtr.fixtures.registry import OPS

STEP = """\
greedy_step/case, request 0 of 2

   node   token    score  target
 * 0          5   0.0000      10
 * +-1       10  -0.2500      10
   | `-2     12  -0.5000      10
   `-3       11  -0.5000      10
accepted_path: [0, 1]
proposed: [10, 10]
"""


def standard(op, name):
    return OPS[op].generate(next(case for case in OPS[op].cases() if case.name == name), 0)


def save(golden, name="case.kdtr"):
    formats.write(name, to_bundle(golden))
    return {name: array.copy() for name, array in golden.outputs.items()}


@pytest.mark.parametrize("extension", formats.EXTENSIONS)
def test_entries_and_tree_in_any_format(cli, extension):
    save(step_golden(), f"case{extension}")
    output = cli("show", f"case{extension}").output
    assert output.endswith(STEP)
    assert "in/root_token      int32 [2]          5 6\n" in output


def test_another_request(cli):
    save(step_golden())
    assert "proposed: [10]\n" in cli("show", "case.kdtr", "--request", "1").output


def test_links_and_masks_give_the_same_tree(cli):
    step = step_golden()
    given = step.inputs | step.outputs
    accept = OPS["tree_accept"]
    inputs = {field.name: given[field.name] for field in accept.inputs if not field.optional}
    save(accept.golden("case", "", inputs))
    assert " * +-1       10      10\n   | `-2     12      10\n" in cli("show", "case.kdtr").output
    save(standard("verify_attn_gqa", "by-hand"))
    assert cli("show", "case.kdtr").output.endswith("   0\n   +-1\n   `-2\n")


def test_a_mask_that_is_no_tree_is_spelled_out(cli):
    golden = standard("verify_attn_gqa", "by-hand")
    golden.inputs["visibility"][0, :, 0] = 0b101, 0b011, 0b101
    save(golden)
    assert "sees [0, 2]" in cli("show", "case.kdtr").output


def test_a_large_tree_keeps_its_accepted_path_and_says_what_it_left_out(cli):
    outputs = save(standard("greedy_step", "real-1024"))
    lines = cli("show", "case.kdtr").output.splitlines()
    assert len(lines) < 100
    assert sum(line.startswith(" * ") for line in lines) == outputs["accept_len"][0]
    assert any("more nodes" in line for line in lines)
    assert len(cli("show", "case.kdtr", "--nodes", "0").output.splitlines()) > 1025


def test_the_first_request_that_differs_is_marked(cli):
    outputs = save(step_golden())
    outputs["tokens"][1, 2] = 99
    outputs["visibility"][1, 3] ^= 0b110
    outputs["proposed"][1, 0] = 7
    np.savez("port.npz", **outputs)
    output = cli("show", "case.kdtr", "--actual", "port.npz").output
    assert "request 1 of 2\nrequests that differ: [1]" in output
    assert output.count("!") == 4
    assert output.endswith(
        "proposed[0:] is [7], expected [10]\n"
        "node 2: tokens is 99, expected 16\n"
        "node 3: visibility adds [2] and lacks [1]\n"
    )


def test_padding_and_absent_outputs_are_no_difference(cli):
    outputs = save(build_golden(budget=9))
    outputs["tokens"][:, 7:] = 123
    np.savez("port.npz", **{name: outputs[name] for name in ("num_nodes", "tokens", "parents")})
    output = cli("show", "case.kdtr", "--actual", "port.npz").output
    assert "no differences" in output
    assert "not compared: depths, scores" in output


@pytest.mark.parametrize(
    ("error", "said"), [(0.5, "no differences"), (2, "node 1: output[0, 1] is"), (np.nan, "is nan")]
)
def test_attention_differs_only_beyond_its_tolerance(cli, error, said):
    golden = standard("verify_attn_gqa", "by-hand")
    output = save(golden)["output"].astype(np.float64)
    output[0, 1, 0, 1] += error * golden.tolerances["output"][0, 1, 0, 1]
    np.savez("port.npz", output=output)
    assert said in cli("show", "case.kdtr", "--actual", "port.npz").output


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("parents", [[-1, 2, 1, 0]] * 2, "parent 2 makes a cycle"),
        ("parents", [[3, -7, 99, 3]] * 2, "parent 99 is out of range"),
        ("parents", [[-1, 2**32, 1, 0]] * 2, "4294967296 (int64), which int32 cannot hold"),
        ("parents", [0], "parents has shape [1], but should be [2, 4]"),
        ("num_nodes", [-5, 0], "node 3: missing"),
        ("num_nodes", [10**9, 4], "num_nodes is 1000000000, expected 4"),
        ("accepted_path", [[0, 77, -3, 0]] * 2, "node 1: not accepted"),
        ("scores", [[np.nan, np.inf, 1e300, 0]] * 2, "scores is nan"),
    ],
)
def test_a_malformed_answer_is_still_drawn(cli, name, value, said):
    np.savez("port.npz", **save(step_golden()) | {name: value})
    assert said in cli("show", "case.kdtr", "--actual", "port.npz", "--plot", "x.svg").output
    assert "actual mask" in Path("x.svg").read_text()


def test_one_wrong_bit_shows_in_a_large_picture(cli):
    outputs = save(standard("tree_build", "nodes-257"))
    amber = []
    for flip in 0, 1:
        outputs["visibility"][0, 1, 0] ^= flip
        np.savez("port.npz", **outputs)
        cli("show", "case.kdtr", "--actual", "port.npz", "--plot", "x.PNG")
        pixels = np.round(imread("x.PNG")[..., :3] * 255)
        amber.append((pixels == [0xF2, 0xB6, 0x32]).all(axis=-1).sum())
    assert amber[1] > amber[0] + 20


def test_text_stays_text(cli):
    name = "$\\bad{$ <b>&\x1b[31m.json"
    formats.write(name, to_bundle(step_golden()) | {"meta/about": "[red]\x1b[2J\nPASSED"})
    output = cli("show", name, "--plot", "x.svg").output
    assert "[red]\\x1b[2J\n  PASSED" in output
    assert "\x1b" not in output
    texts = set(ElementTree.parse("x.svg").getroot().itertext())
    assert {"greedy_step/$\\bad{$ <b>&\\x1b[31m, request 0 of 2", "2: 12"} <= texts


def test_other_bundles_are_only_listed(cli):
    formats.write("x.npz", {"a": np.arange(9), "meta/op": "other"})
    first, _, last = cli("show", "x.npz").output.splitlines()
    assert first == "a        int64 [9]  0 1 2 3 4 5 ..."
    assert last.startswith("no tree to draw: ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("case.kdtr --request 2", "case.kdtr has 2 requests"),
        ("case.kdtr --plot x.gif", "must end in .png or .svg"),
        ("case.kdtr --plot nowhere/x.svg", "nowhere/x.svg: No such file"),
        ("case.kdtr --actual other.npz", "other.npz: it holds no output of greedy_step"),
        ("other.npz --plot x.png", "other.npz has no tree to draw"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    save(step_golden())
    np.savez("other.npz", a=1)
    (line,) = cli("show", *arguments.split(), status=2).output.splitlines()
    assert message in line


def test_without_matplotlib(cli, monkeypatch):
    save(step_golden())
    monkeypatch.delitem(sys.modules, "kdtr.show.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    assert cli("show", "case.kdtr").output.endswith(STEP)
    assert "--plot needs matplotlib" in cli("show", "case.kdtr", "--plot", "x.png", status=2).output
