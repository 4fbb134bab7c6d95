"""What a Python port may take and return, without the cost of a child process."""

from dataclasses import replace

import numpy as np
import pytest
from checking import run_case, target_of
from numpy.lib.stride_tricks import as_strided
from small_suite import build_golden
from standard_goldens import goldens

from kdtr import reference
from kdtr.check.ports import PortFunction
from kdtr.check.targets.base import Fault, TargetError
from kdtr.check.targets.guarded import call_guarded
from kdtr.check.targets.memory import memory_for
from kdtr.porting import wrap_build, wrap_step, wrap_walk
from kdtr.reference import build_ddtree_tree_from_topk, follow_verified_tree
from kdtr.spec import Field, OpSpec
from kdtr.spec.masks import unpack_mask

# Its two trees differ in size, and its masks have two words a row.
UNEVEN = build_golden(budget=40, min_score=np.float32(-1.6))


def graded(function, golden=UNEVEN, kind="numpy"):
    port = PortFunction(golden.op, function, memory_for(kind))
    target = target_of(golden.op, lambda case: port(case.inputs), port.optional_arguments)
    return run_case(target, golden)


def ragged(padding=()):
    counts = UNEVEN.outputs["num_nodes"].tolist()
    assert counts[0] != counts[1]
    lists = {
        name: [
            [*rows[:count].tolist(), *padding] for rows, count in zip(array, counts, strict=True)
        ]
        for name, array in UNEVEN.outputs.items()
        if array.ndim == 2
    }
    masks = zip(UNEVEN.outputs["visibility"], counts, strict=True)
    return lists | {"num_nodes": counts, "visibility": [unpack_mask(m[:n], n) for m, n in masks]}


@pytest.mark.parametrize("padding", [(), (None,), (2**62, -7), (float("nan"),)])
def test_lists_need_no_padding_and_may_have_any(padding):
    result = graded(lambda **_: ragged(padding))
    assert (result.grade, result.unchecked) == ("exact", ())


@pytest.mark.parametrize("name", ["tokens", "scores", "next_token", "next_sibling", "visibility"])
def test_a_list_that_stops_short_fails_even_where_padding_would_be_right(name):
    outputs = ragged()
    outputs[name][1] = outputs[name][1][:-1]
    result = graded(lambda **_: outputs)
    assert result.grade in ("wrong", "error")
    assert name in result.detail


def test_a_list_that_is_too_long_is_an_error():
    assert "should be [at most 41]" in graded(lambda **_: ragged([0] * 41)).detail


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist])
def test_a_dense_mask_is_judged(form):
    dense = unpack_mask(UNEVEN.outputs["visibility"], 41)
    assert graded(lambda **_: UNEVEN.outputs | {"visibility": form(dense)}).grade == "exact"
    dense[0, 1, 40] = True
    assert graded(lambda **_: UNEVEN.outputs | {"visibility": form(dense)}).grade == "wrong"


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "int64", "uint64"])
def test_any_integer_width(dtype):
    tokens = UNEVEN.outputs["tokens"].astype(dtype)
    assert graded(lambda **_: UNEVEN.outputs | {"tokens": tokens}).grade == "exact"


def filler(then):
    def tree_build(out, **arguments):
        for name, value in vars(reference.tree_build(**arguments)).items():
            if name != "scores":
                out[name][...] = value
        return then(out)

    return tree_build


def test_an_unwritten_buffer_is_wrong_unless_the_port_leaves_it_out():
    assert graded(filler(lambda out: None)).grade == "wrong"
    result = graded(filler(lambda out: out | {"scores": None}))
    assert (result.grade, result.unchecked) == ("exact", ("scores",))


def test_host_buffers_have_guards():
    def overrun(out):
        as_strided(out["num_nodes"], (3,), (4,))[2] = 0

    assert "0 bytes past the end of num_nodes" in graded(filler(overrun)).detail


def test_an_output_named_as_an_input_is_changed_in_place():
    cache = Field("cache", np.int32, "B")
    op = replace(UNEVEN.op, spec=OpSpec("move", (cache, replace(cache, name="path")), (cache,)))
    inputs = dict.fromkeys(("cache", "path"), np.arange(3, dtype=np.int32))

    def call(function):
        return call_guarded(op, function, inputs, memory_for("numpy"), out=False)

    assert call(lambda cache, path: cache[1:].fill(7))["cache"].tolist() == [0, 7, 7]
    with pytest.raises(Fault, match=r"changed its input path\[1\]"):
        call(lambda cache, path: path[1:].fill(7))


@pytest.mark.slow
def test_torch_tensors_in_and_out():
    torch = pytest.importorskip("torch")
    golden = goldens("verify_attn_mla")["tiny-bfloat16"]

    def attend(q, visibility, out):
        assert (q.dtype, visibility.dtype) == (torch.bfloat16, torch.int32)
        for name, buffer in out.items():
            buffer.copy_(torch.from_numpy(golden.outputs[name].astype(np.float32)))

    assert graded(attend, golden, "torch-cpu").grade == "exact"
    changed = graded(lambda q: q.zero_(), golden, "torch-cpu")
    assert changed.detail.startswith("changed its input q[")
    step = wrap_step(build_ddtree_tree_from_topk, follow_verified_tree)
    assert graded(step, goldens("greedy_step")["default"], "torch-cpu").grade == "exact"


def test_an_unknown_kind_of_array():
    with pytest.raises(TargetError, match="'jax', but should be one of numpy, cupy"):
        memory_for("jax")


def authors(change=lambda parts: None):
    """Their tuple, from a function that takes the tables in the other order."""

    def build(top_token_ids, top_log_probs, budget):
        parts = dict(vars(build_ddtree_tree_from_topk(top_log_probs, top_token_ids, budget)))
        change(parts)
        return (*list(parts.values())[:5], {"seconds": 0.1})

    return build


def test_the_authors_tuple_is_judged_on_what_it_has():
    result = graded(wrap_build(authors()), build_golden(budget=8))
    assert (result.grade, result.unchecked) == ("exact", ("scores", "next_token", "next_sibling"))
    assert graded(wrap_build(authors()), UNEVEN).detail == "the port does not take min_score"
    assert graded(wrap_build(build_ddtree_tree_from_topk), UNEVEN).grade == "exact"


@pytest.mark.parametrize(
    ("change", "grade", "detail"),
    [
        (lambda p: p["child_maps"][0].popitem(), "wrong", "child_maps[0] disagrees"),
        (lambda p: p["child_maps"].pop(), "wrong", "child_maps has 3 entries"),
        (lambda p: p["node_depths"].fill(1), "wrong", "depths"),
        (lambda p: p["visibility"].fill(True), "wrong", "visibility"),
        (lambda p: p.update(node_token_ids=[5, 1, 2, 3]), "error", "leave the root out"),
        (lambda p: p.update(visibility=p["visibility"] - 1.0), "error", "should hold booleans"),
        (lambda p: p.update(parents=None), "error", "without node_token_ids or parents"),
    ],
)
def test_a_wrapped_builders_faults_show(change, grade, detail):
    result = graded(wrap_build(authors(change)), build_golden())
    assert result.grade == grade
    assert detail in result.detail


@pytest.mark.parametrize(
    ("spoil", "grade"),
    [
        (lambda path, bonus: (path, bonus), "exact"),
        (lambda path, bonus: (path, bonus + 1), "wrong"),
        (lambda path, bonus: (path[1:], bonus), "wrong"),
        (lambda path, bonus: ([*path, -1], bonus), "wrong"),
        (lambda path, bonus: None, "error"),
    ],
)
def test_a_wrapped_walks_faults_show(spoil, grade):
    def walk(child_maps, posterior):
        return spoil(*follow_verified_tree(child_maps, posterior))

    assert graded(wrap_walk(walk), goldens("tree_accept")["default"]).grade == grade
    assert graded(wrap_step(authors(), walk), goldens("greedy_step")["default"]).grade == grade
