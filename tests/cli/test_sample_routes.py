"""A random op, and what the checker must not conclude from luck."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from standard_goldens import goldens, mutant

from kdtr import formats
from kdtr.fixtures.bundles import write_goldens

GOLDENS = goldens("tree_sample")
PORT = """
import numpy as np
from kdtr import reference

calls = []

def tree_sample(tokens, next_token, next_sibling, num_nodes, logits, temperature, seed):
    calls.append(1)
    if len(calls) == {call}:
        temperature = temperature * {factor}
    seed = seed + 10_000 * len(calls)
    return reference.tree_sample(
        tokens, next_token, next_sibling, num_nodes, logits, temperature, seed
    )
"""


def stored(*names):
    write_goldens(Path("goldens"), [GOLDENS[name] for name in names])
    return "goldens"


def test_gen_from_a_file_and_show(cli):
    golden = GOLDENS["drawn-bad"]
    formats.write("mine.safetensors", golden.inputs)
    cli("gen", "own", "--op", "tree_sample", "--from", "mine.safetensors")
    np.savez("port.npz", **mutant("tree_sample", "no-residual").run(golden))
    shown = cli("show", "own/tree_sample/mine.kdtr", "--actual", "port.npz").output
    assert "graded wrong: after the root (as in request " in shown
    assert "\nproposed: [" in shown
    assert "differ" not in shown


def test_a_port_that_requires_draft_probs_skips_fixed_trees(check):
    Path("port.py").write_text(
        "from kdtr import reference\n"
        "def tree_sample(draft_probs, **rest):\n"
        "    return reference.tree_sample(draft_probs=draft_probs[:], **rest)\n"
    )
    found = check(stored("disjoint", "drawn-disjoint"), "--impl", "port.py").cases
    assert found["tree_sample/drawn-disjoint"]["grade"] == "exact"
    assert found["tree_sample/disjoint"]["detail"] == "unsupported: the port requires draft_probs"


@pytest.mark.parametrize(("call", "profile"), [(2, "full"), (3, "full"), (3, "kernel")])
def test_a_borderline_failure_is_blamed_on_nothing_else(check, call, profile):
    """The port is slightly off in one call, as a slightly biased one is when it is unlucky."""
    Path("port.py").write_text(PORT.format(call=call, factor=2))
    golden = GOLDENS["default"]
    write_goldens(Path("goldens"), [golden, replace(golden, name="later")])
    found = check("goldens", "--impl", "port.py", "--profile", profile, status=1)
    (failed,) = (case for case in found.cases.values() if case["grade"] == "wrong")
    assert failed["borderline"]
    assert (failed["needs"], failed["after"]) == ("", [])


def test_a_decisive_failure_is_still_looked_into(check):
    Path("port.py").write_text(PORT.format(call=2, factor=0))
    found = check(stored("default"), "--impl", "port.py", status=1)
    assert found.case["needs"].startswith("an earlier call")


RAGGED = """
from kdtr import reference

def tree_sample(tokens, next_token, next_sibling, num_nodes, logits, temperature, seed):
    out = reference.tree_sample(
        tokens, next_token, next_sibling, num_nodes, logits, temperature, seed + 10_000
    )
    lists = [row[: count - {short}].tolist() for row, count in zip(out.proposed, out.accept_len)]
    return dict(accept_len=out.accept_len.tolist(), proposed=lists)
"""


@pytest.mark.parametrize("short", [0, 1])
def test_show_blames_only_the_slots_that_a_saved_list_should_have_had(cli, check, short):
    Path("port.py").write_text(RAGGED.format(short=short))
    folder = stored("temperatures")
    ran = check(folder, "--impl", "port.py", "--save-outputs", "saved", status=short)
    saved = check(folder, "--outputs", "saved", status=short)
    assert ran.verdicts == saved.verdicts
    case = "tree_sample/temperatures.kdtr"
    shown = cli("show", f"{folder}/{case}", "--actual", f"saved/{case}").output
    assert "float64" not in shown
    assert ("is missing or NaN, but is not" in shown) == ("is shown as" in shown) == bool(short)


def test_the_options_that_a_port_lacks_share_one_line(check):
    Path("port.py").write_text(RAGGED.format(short=0))
    folder = stored("temperatures", "drawn-bad", "drawn-top-p", "allowed")
    result = check(folder, "--impl", "port.py")
    (line,) = (each for each in result.output.splitlines() if "does not take" in each)
    assert line.startswith("  skipped 3 cases: ")
    assert [line.count(each) for each in ("draft_probs", "top_p", "allowed")] == [1, 1, 1]
    assert len(result.report["gaps"]["skip"]) == 3
