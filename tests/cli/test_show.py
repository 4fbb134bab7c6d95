import re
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
from kdtr.fixtures.tree.judge.layout import Nodes, lay_out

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


@pytest.fixture
def show(cli):
    """What `show` prints of the saved golden, beside a port's `outputs` if there are any."""

    def run(outputs=None, *options):
        if outputs:
            formats.write("port.npz", outputs)
        return cli("show", "case.kdtr", *["--actual=port.npz"] * bool(outputs), *options).output

    return run


def pixels_of(colour, path):
    return (np.round(imread(path)[..., :3] * 255) == list(bytes.fromhex(colour))).all(-1).sum()


@pytest.mark.parametrize("extension", formats.EXTENSIONS)
def test_entries_and_tree_in_any_format(cli, extension):
    save(step_golden(), f"case{extension}")
    output = cli("show", f"case{extension}").output
    assert output.endswith(STEP)
    assert "in/root_token      int32 [2]          5 6\n" in output
    assert "proposed: [10]\n" in cli("show", f"case{extension}", "--request", "1").output


def test_links_and_masks_give_the_same_tree(show):
    step = step_golden()
    given = step.inputs | step.outputs
    accept = OPS["tree_accept"]
    inputs = {field.name: given[field.name] for field in accept.inputs if not field.optional}
    save(accept.golden("case", "", inputs))
    assert " * +-1       10      10\n   | `-2     12      10\n" in show()
    save(golden := standard("verify_attn_gqa", "by-hand"))
    assert show().endswith("   0\n   +-1\n   `-2\n")
    golden.inputs["visibility"][0, :, 0] = 0b101, 0b011, 0b101  # no tree, so it is spelled out
    save(golden)
    assert "sees [0, 2]" in show()


def test_a_large_tree_keeps_its_accepted_path_and_says_what_it_left_out(cli, show):
    outputs = save(standard("greedy_step", "real-1024"))
    lines = show().splitlines()
    assert len(lines) < 100
    assert sum(line.startswith(" * ") for line in lines) == outputs["accept_len"][0]
    assert any("more nodes" in line for line in lines)
    assert len(cli("show", "case.kdtr", "--nodes", "0").output.splitlines()) > 1025


def test_the_first_request_that_differs_is_marked(show):
    outputs = save(step_golden())
    outputs["tokens"][1, 2] = 99
    outputs["visibility"][1, 3] ^= 0b110
    outputs["proposed"][1, 0] = 7
    output = show(outputs)
    assert "request 1 of 2\nrequests that differ: [1]" in output
    assert output.count("!") == 4
    assert output.endswith(
        "proposed[0:] is [7], expected [10]\n"
        "missing: expected node 2, path [6, 14, 16], score -0.75\n"
        "not expected: node 2, path [6, 14, 99], score -0.75\n"
        "node 3: visibility adds [2] and lacks [1]\n"
    )


def reordered(outputs, request, order):
    """The request's tree with the nodes `order`, in that order."""
    parents = outputs["parents"][request, order].tolist()
    return Nodes(
        outputs["tokens"][request, order].tolist(),
        [-1, *map(order.index, parents[1:])],
        outputs["scores"][request, order].tolist(),
    )


def test_the_failing_request_opens_and_only_its_differing_paths_are_marked(show):
    golden = build_golden(budget=4)
    larger = build_golden(budget=5).outputs
    save(golden)
    # Request 0 swaps two tied nodes. Request 1 drops a node, which shifts the next one.
    trees = reordered(larger, 0, [0, 1, 3, 2, 4]), reordered(larger, 1, [0, 1, 3, 4, 5])
    output = show(answer := lay_out(golden.inputs, trees))
    assert "request 1 of 2\nrequests that differ: [0, 1]\ngraded valid" in output
    assert output.count("!") == 2
    assert output.endswith(
        "node 2 is the expected node 3\n"
        "missing: expected node 2, path [6, 14, 16], score -0.75\n"
        "not expected: node 4, path [6, 15, 16], score -2.5\n"
    )
    assert "!" not in show(answer, "--request", "0")


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.chance])
def test_every_op_shows_a_right_answer_and_a_wrong_one(show, name):
    op = OPS[name]
    made = (op.generate(case, 0) for case in op.cases())
    golden = next(each for each in made if all(array.size for array in each.outputs.values()))
    outputs = save(golden)
    output = show(outputs)
    assert "graded exact\n" in output
    assert output.endswith("no differences in the outputs that were compared\n")
    name = next(field.name for field in op.outputs if not field.optional)
    outputs[name].flat[0] = -77
    drawing = show(outputs).partition("\ngraded ")[2]
    assert re.search(rf"\n(node 0: )?{name}(\[.*\])? is \[?-77", drawing)


def test_a_fault_within_every_values_tolerance_is_not_called_no_difference(show):
    outputs = save(OPS["draft_topk"].golden("case", "", {"logits": np.zeros((1, 1, 2)), "k": 2}))
    outputs["top_log_probs"][0, 0, 1] -= 1e-7  # splits a tie
    output = show(outputs)
    assert "graded wrong" in output
    assert output.endswith("the grade above says what is wrong\n")


def test_where_an_attention_error_lies(show):
    golden = standard("verify_attn_mla", "tiny-float32")
    output = save(golden)["output"]
    output[1, 1:3, 1] += 1
    text = show({"output": output}, "--plot", "x.svg")
    assert "request 1 of 2" in text
    assert text.count("!") == 2
    assert "  along N: 1-2 of 5\n  along H: 1 of 2\n  along v_dim: all 4\n" in text
    assert "worst over v_dim" in Path("x.svg").read_text()


def test_one_wrong_element_of_a_cache_shows_in_its_picture(show):
    inputs = {"page_table": [[0]], "prefix_len": [0], "accepted_path": [[0]], "commit_len": [1]}
    cache = np.zeros((1, 500, 64), np.float16)
    save(OPS["kv_compact"].golden("case", "", inputs | {"cache": cache}))
    red = []
    for value in 0.0, -0.0:
        cache[0, 333, 7] = value
        text = show({"cache": cache.view(np.int16)}, "--plot", "x.png")
        red.append(pixels_of("d5400b", "x.png"))
    assert "cache[0, 333, 7] is -0.0 (0x8000), expected 0.0 (0x0)" in text
    assert red[1] > red[0] + 20


def test_rounded_scores_padding_and_absent_outputs_mark_no_node(show):
    outputs = save(build_golden(budget=9))
    output = show(outputs | {"scores": outputs["scores"] * (1 + 2**-24)})
    assert "!" not in output
    assert "scores differ in their last digits at 6 of the nodes" in output
    outputs["tokens"][:, 7:] = 123
    output = show({name: outputs[name] for name in ("num_nodes", "tokens", "parents")})
    assert "no differences" in output
    assert "not compared: depths, scores" in output


@pytest.mark.parametrize(
    ("error", "said"), [(0.5, "no differences"), (2, "output[0, 1, 0, 1] is"), (np.nan, "is nan")]
)
def test_attention_differs_only_beyond_its_tolerance(show, error, said):
    golden = standard("verify_attn_gqa", "by-hand")
    output = save(golden)["output"].astype(np.float64)
    output[0, 1, 0, 1] += error * golden.tolerances["output"][0, 1, 0, 1]
    assert said in show({"output": output})


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("parents", [[-1, 2, 1, 0]] * 2, "parent 2 makes a cycle"),
        ("parents", [[3, -7, 99, 3]] * 2, "parent 99 is out of range"),
        ("parents", [[-1, 2**32, 1, 0]] * 2, "4294967296 (int64), which int32 cannot hold"),
        ("parents", [0], "parents has shape [1], but should be [2, 4]"),
        ("num_nodes", [-5, 0], "missing: expected node 0, path [5], score 0, and 3 below it"),
        ("num_nodes", [10**9, 4], "num_nodes is 1000000000, expected 4"),
        ("accepted_path", [[0, 77, -3, 0]] * 2, "node 1: not accepted"),
        ("scores", [[np.nan, np.inf, 1e300, 0]] * 2, "scores is nan"),
    ],
)
def test_a_malformed_answer_is_still_drawn(show, name, value, said):
    assert said in show(save(step_golden()) | {name: value}, "--plot", "x.svg")
    assert "actual mask" in Path("x.svg").read_text()


def test_one_wrong_bit_shows_in_a_large_picture(show):
    outputs = save(standard("tree_build", "nodes-257"))
    amber = []
    for flip in 0, 1:
        outputs["visibility"][0, 1, 0] ^= flip
        show(outputs, "--plot", "x.PNG")
        amber.append(pixels_of("f2b632", "x.PNG"))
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
        ("case.kdtr --plot case.kdtr/x.svg", "case.kdtr: File exists"),
        ("case.kdtr --actual other.npz", "other.npz: it holds no output of greedy_step"),
        ("other.npz --plot x.png", "other.npz has no tree to draw"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    save(step_golden())
    np.savez("other.npz", a=1)
    (line,) = cli("show", *arguments.split(), status=2).output.splitlines()
    assert message in line


def test_without_matplotlib(cli, show, monkeypatch):
    save(step_golden())
    monkeypatch.delitem(sys.modules, "kdtr.show.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    assert show().endswith(STEP)
    assert "--plot needs matplotlib" in cli("show", "case.kdtr", "--plot", "x.png", status=2).output
