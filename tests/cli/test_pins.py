"""`--pin`: cases are made around a port's own sizes and types, and no call leaves them."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from plugins import declare, installed
from small_suite import ROOT

from kdtr.check.mutation import try_mutant
from kdtr.check.runner import DECLINED, Result, size_of
from kdtr.check.suggestion import suggested_pins
from kdtr.fixtures.bundles import find_bundles
from kdtr.fixtures.pinned_cases import suite_around
from kdtr.fixtures.pins import off_pins
from kdtr.fixtures.registry import OPS, known_ops
from kdtr.fixtures.verdict import Grade
from kdtr.porting import pytest_cases

GQA = "q=bfloat16 C=32 page_size=4,16 scale=0.25"
# Anything outside the pins leaves a file, since the checker may pass over a probe that fails.
KERNEL = """
from pathlib import Path
from kdtr import reference
from kdtr.porting import Unsupported

def verify_attn_gqa(q, k_cache, v_cache, page_table, prefix_len, visibility, num_nodes, scale):
    if not ({takes}):
        Path("outside").touch()
        raise Unsupported("not built")
    caches, requests = (k_cache, v_cache), (page_table, prefix_len, visibility, num_nodes)
    return reference.verify_attn_gqa(q, *caches, *requests, scale * {factor})
"""
TAKES = "(q.dtype.name, q.shape[3], scale) == ('bfloat16', 32, 0.25) and len(k_cache[0]) in (4, 16)"
TOP_8 = """
from kdtr import reference

def draft_tree(logits, root_token, budget):
    return reference.draft_tree(logits, root_token, budget, k=8)
"""


def flags(pins):
    return [word for pin in pins.split() for word in ("--pin", pin)]


def kernel(takes=TAKES, factor=1):
    Path("port.py").write_text(KERNEL.format(takes=takes, factor=factor))
    return "--impl", "port.py", "--op", "verify_attn_gqa"


FEW = [f"--case={name}" for name in ("fp8-e4m3fn", "fp8-e5m2", "page-?", "window-4", "v-dim*")]


@pytest.mark.parametrize(
    "spec",
    [
        "tree_build N=32 K=8 D=7",
        "tree_accept N=16 B=1",
        "greedy_step budget=15 pad_token=0 min_score=-2.7",
        "tree_build_lattice K=16",
        "draft_tree k=8 logits=float16",
        "verify_attn_mla q=float8_e4m3fn C=40 v_dim=32 page_size=64 N=4",
        "verify_attn_gqa H=8 H_kv=4 N=16 B=3 k_cache=float8_e5m2 window=none,9 k_scale=2",
        "draft_topk k=8 V=300",
        "target_pick V=500 N=5 logits=float32",
        "tree_sample V=100 N=8",
        "kv_compact page_size=16 N=8 B=5 cache=uint8",
        "verify_conv T=3 C=64 N=2",
        "commit_conv history=3 layers=1 N=4",
        "verify_delta_rule HV=6 CK=32 k=float16",
        "commit_delta_rule HV=8 H=2 state=bfloat16 B=1",
    ],
)
def test_the_rows_of_every_op_are_remade(spec):
    op, *pins = spec.split()
    for source in [each for each in suite_around([OPS[op]], (*pins,)) if "/x-" in each.id][3::20]:
        assert not off_pins(source.op, source.golden().inputs)
        assert len(source.op.pins) == len(pins)


# Page ids past 2^16 need gigabytes at these sizes. With a bfloat16 q, such an lse is `valid`.
ATTENTION_HIDDEN = """row-tail page-size- page-row page-per-tile page-ids merge-in-bfloat16
    fp8-q fp8-weights fp8-offset fp8-sums fp8-dots float16-subnormals"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "hidden"),
    [
        # What needs other sizes or types.
        (
            "verify_attn_gqa q=bfloat16 C=128 page_size=16",
            ATTENTION_HIDDEN,
        ),
        (
            "verify_attn_mla q=bfloat16 C=576 v_dim=512 page_size=64",
            ATTENTION_HIDDEN,
        ),
        ("draft_topk k=8", "thread-quota block-quota long-row last-lost-at-k-32"),
        ("draft_tree k=8", "width-cap tokens-rank-8-bits topk-thread topk-block topk-long-row"),
        ("kv_compact page_size=16 cache=bfloat16", "page-per-tile page-size whole-halves"),
        ("verify_delta_rule CK=128 CV=128", "k-tail v-tail"),
    ],
)
def test_every_mutant_that_the_pins_can_show_fails(spec, hidden):
    op, *pins = spec.split()
    made = (source.made() for source in suite_around([OPS[op]], (*pins,)))
    goldens = sorted(filter(None, made), key=size_of)
    assert len(goldens) >= 100
    assert size_of(goldens[-1]) < 300e6
    bugs = (m for m in OPS[op].mutants() if m.grade.rank > 1)
    trials = (
        try_mutant(m, goldens, quick=True)
        for m in bugs
        if not m.name.startswith((*hidden.split(),))
    )
    assert [each.mutant.name for each in trials if each.problem.startswith("survived")] == []


@pytest.mark.parametrize("profile", ["realistic", "kernel"])
def test_a_specialised_port_runs_every_case_and_is_told_the_scope(check, profile):
    run = check(*kernel(), *flags(GQA), *FEW, "--profile", profile)
    assert run.grades == ["exact"] * 6
    assert not Path("outside").exists()
    assert run.report["pins"] == sorted(GQA.split())
    assert "only for the pins C=32" in run.last_line
    assert "does not take window" in run.output


@pytest.mark.parametrize("factor", [2, 1.01])
def test_a_failure_is_shrunk_and_replayed_within_the_pins(check, factor):
    run = check(*kernel(factor=factor), *flags(GQA), *FEW, "--require", "exact", status=1)
    assert "--pin C=32" in run.printed("replay")[0]
    assert "FAILED: 1 case" in run.run("replay", 1)
    assert not Path("outside").exists()


def test_stress_draws_around_the_pins(check):
    run = check(*kernel(), *flags(GQA), "--examples", "8", command="stress")
    assert run.report["counts"]["exact"] == 8
    assert not Path("outside").exists()
    assert "only for the pins" in run.last_line


def test_goldens_and_saved_outputs_remember_their_pins(cli, check):
    op, port = ("--op", "verify_attn_gqa"), kernel()
    Path("tree.json").write_text("[-1, 0, 0, 1]")
    cli("gen", "own", "--from", "tree.json", *op, *flags(GQA))
    assert "only for the pins" in check("own", *port).last_line
    assert not Path("outside").exists()
    assert "4 nodes" in cli("gen", "own", "--from", "tree.json", "--pin", "N=5", status=2).output

    live = check(*port, *flags(GQA), *FEW, "--save-outputs", "saved")
    assert check("--outputs", "saved", *op, *flags(GQA), *FEW).verdicts == live.verdicts
    assert "saved with --pin C=32" in check("--outputs", "saved", *op, *FEW, status=2).output

    few = "gen", "golden", "--op", "commit_conv", "--suite", "2"
    cli(*few, *flags("C=8 N=4 B=2"))
    assert {each.golden().inputs["x"].shape[1:] for each in find_bundles(Path("golden"))} == {
        (2, 4, 8)
    }
    assert "made with the pins B=2 C=8 N=4" in cli(*few, status=2).output


def test_an_option_that_the_port_does_not_name_is_built_in(check):
    Path("port.py").write_text(TOP_8 + "\ndraft_topk = reference.draft_topk\n")
    port = "--impl", "port.py", "--case", "draft_t*/x-B*float16"
    run = check(*port, "--pin", "k=8", "-j", "2")
    assert {case["op"] for case in run.cases.values()} == {"draft_tree", "draft_topk"}
    assert set(run.grades) == {"exact"}
    assert "built in" in check(*port, "--pin", "k=8,16", status=2).output


def test_a_command_is_not_sent_what_is_built_in(check):
    Path("server.py").write_text(SERVER)
    command = shlex.join([sys.executable, "server.py"])
    assert check("--exec", command, "--pin", "k=8", "--case", "draft_tree/x-B*float16").grades


SERVER = f"""{TOP_8}
import sys
import numpy as np
from kdtr.container import HEADER_SIZE, decode, encode, framed_size

def send(bundle):
    sys.stdout.buffer.write(encode(bundle))
    sys.stdout.flush()

send({{"protocol": np.int32(1), "ops/draft_tree": ""}})
while head := sys.stdin.buffer.read(HEADER_SIZE):
    request = decode(head + sys.stdin.buffer.read(framed_size(head) - HEADER_SIZE))
    tree = draft_tree(**{{n[3:]: x for n, x in request.items() if n.startswith("in/")}})
    send({{f"out/{{n}}": x for n, x in vars(tree).items()}})
"""


def test_pins_are_suggested(check):
    port = kernel("q.dtype.name == 'bfloat16' and q.shape[3] == 128")
    cases = "--case", "size-*", "--case", "root-only", "--case", "page-?", "--case", "underfull"
    assert "pass --pin C=128 --pin q=bfloat16\n" in check(*port, *cases).output


def test_pins_are_suggested_for_errors(check):
    Path("port.py").write_text(
        "from kdtr import reference\n"
        "def draft_topk(logits): return reference.draft_topk(logits, min(8, logits.shape[2]))"
    )
    run = check("--impl", "port.py", "--case", "draft_topk/x-*", status=1)
    assert "pass --pin k=8\n" in run.output


def test_stress_suggests_pins(cli):
    assert (
        "pass --pin q=float16\n"
        in cli(
            "stress", *kernel("q.dtype.name == 'float16'"), "--examples=12", "--limit=N=40"
        ).output
    )


def test_the_last_of_several_pins_is_suggested_too():
    ran = Result("verify_attn_gqa", "", Grade.EXACT, traits=("C=128", "q=bfloat16"))
    declined = replace(ran, grade=Grade.SKIPPED, cause=DECLINED)
    results = [ran] * 30 + [replace(declined, traits=("C=128", "q=float16"))] * 30
    results += [replace(declined, traits=("C=64", "q=bfloat16"))] * 3000
    assert suggested_pins(results) == ["C=128", "q=bfloat16"]


def test_a_size_that_cannot_be_pinned_is_not_suggested(cli, check):
    Path("tree.json").write_text("[-1, 0, 0]")
    cli("gen", "golden", "--from=tree.json", "--op=verify_attn_gqa")
    port = kernel("q.dtype.name == 'bfloat16' and len(k_cache[0]) == 16")
    assert "pass --pin page_size=16 --pin q=bfloat16\n" in check("golden", *port).output


def test_options_left_out_of_pinned_cases_are_a_gap(check):
    run = check(*kernel(), *flags(GQA), "--case=window-4", "--strict", status=1)
    assert "--strict allows no skip: verify_attn_gqa: the port does not take window" in run.output


def test_a_pinned_case_says_what_it_now_holds():
    sources = suite_around([OPS["verify_attn_gqa"]], tuple(GQA.split()))
    about = next(each for each in sources if "C256" in each.name).golden().about
    assert "C=32" in about
    assert "256" not in about


def test_a_plug_in_is_pinned_by_its_declaration(tmp_path):
    declare(tmp_path, beam="kdtr_beam:BEAM_TREE")
    (tmp_path / "kdtr_beam.py").write_text((ROOT / "examples/plugin/kdtr_beam.py").read_text())
    with installed(tmp_path):
        (op,) = (each for name, each in known_ops().items() if name not in OPS)
        made = [each.golden().inputs for each in suite_around([op], ("B=5", "K=3", "width=2"))]
    assert {(*x["top_log_probs"].shape[::2], int(x["width"])) for x in made} == {(5, 3, 2)}


def test_pytest_cases_takes_pins(cli):
    pins = {"q": "bfloat16", "C": 32, "page_size": [4, 16], "scale": 0.25}
    cases = pytest_cases(impl=kernel()[1], cases=["verify_attn_gqa/window-4"], pin=pins)
    (source,) = cases.test_case.pytestmark[0].args[1]
    cases.setup_class()
    try:
        cases().test_case(source)
    finally:
        cases.teardown_class()


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ("C", "takes NAME=VALUE"),
        ("pagesize=16", "verify_attn_gqa can pin B, C, H, H_kv, N, W, page_size, v_dim, q,"),
        ("C=bfloat16", "C is an axis"),
        ("q=bf16", "q is an array, whose type is float32 or"),
        ("q=bfloat16,int8", "q cannot be int8"),
        ("window=1.5", "a scalar of type int32"),
        ("C=64 C=128", "gives C twice"),
        ("window=0", "window"),
        ("H=6 H_kv=4", "can be made with --pin H=6 --pin H_kv=4"),
        ("q=float16 k_cache=bfloat16", "can be made with"),
        ("pages=1000", "cannot have pages=1000"),
        ("C=2000000000", "too much memory"),
    ],
)
def test_a_bad_pin_is_refused(cli, pins, message):
    assert message in cli("gen", "out", "--op", "verify_attn_gqa", *flags(pins), status=2).output
    assert not Path("out").exists()
