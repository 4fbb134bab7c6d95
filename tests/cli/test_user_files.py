"""`gen --from` and `--outputs` on files as users save them."""

import json
import sys
import tracemalloc
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from small_suite import build_golden, draft, realistic_draft

import kdtr
from kdtr import FormatError, formats
from kdtr.cli import main
from kdtr.container import encode
from kdtr.fixtures.bundles import read_golden


@pytest.fixture
def gen(cli):
    """The golden that `gen --from` writes and its notes, or else its one line of error."""

    def run(op, *arguments, status=0):
        result = cli("gen", "out", "--op", op, "--from", *arguments, status=status)
        if status:
            (line,) = result.stderr.splitlines()
            return line
        return read_golden(Path(result.stdout.removeprefix("wrote ").strip())), result.stderr

    return run


def attention(q=ml_dtypes.bfloat16, cache=ml_dtypes.bfloat16):
    return {
        "q": np.full((1, 1, 1, 2), -1.125, q),
        "kv_cache": np.full((1, 2, 2), -1.125, cache),
        "page_table": [[0]],
        "prefix_len": [1],
        "visibility": [[[1]]],
        "num_nodes": [1],
        "scale": 0.1,
        "v_dim": 2,
    }


def save_folder(folder, entries):
    Path(folder).mkdir(parents=True)
    for name, value in entries.items():
        np.save(f"{folder}/{name}.npy", value)


@pytest.mark.parametrize(
    ("name", "true_type", "bits"),
    [
        ("q", ml_dtypes.bfloat16, "uint16"),
        ("q", ml_dtypes.bfloat16, "int16"),
        ("kv_cache", np.float16, "int16"),
        ("kv_cache", ml_dtypes.float8_e4m3fn, "uint8"),
    ],
)
def test_bits_are_not_read_as_numbers(gen, name, true_type, bits):
    entries = attention(np.float32, np.float32)
    np.savez("x.npz", **entries | {name: entries[name].astype(true_type).view(bits)})
    line = gen("verify_attn_mla", "x.npz", status=2)
    assert f"{name} holds {bits}, which looks like the bits of" in line
    assert "array.view(ml_dtypes.bfloat16)" in line


def test_inputs_that_no_engine_sends_get_a_note(gen):
    np.savez("right.npz", **realistic_draft())
    np.savez("probs.npz", **draft() | {"top_log_probs": np.exp(draft()["top_log_probs"])})
    assert not gen("tree_build", "right.npz")[1]
    notes = gen("tree_build", "probs.npz")[1]
    assert "unusual, so check them: rows whose probabilities sum to more than 1" in notes


@pytest.mark.parametrize(
    ("hidden", "expected"),
    [
        *((each, [[[1], [3]]]) for each in (-np.inf, np.finfo("f4").min, np.finfo("f2").min, -1e4)),
        (-1.0, "visibility[0, 0, 1] is -1.0: a dense mask holds"),
        (0.0, "save it as booleans"),
    ],
)
def test_an_additive_mask(gen, hidden, expected):
    entries = attention() | {"q": np.ones((1, 2, 1, 2), ml_dtypes.bfloat16), "prefix_len": [0]}
    np.savez("x.npz", **entries | {"visibility": np.array([[[0, hidden], [0, 0]]], type(hidden))})
    if isinstance(expected, str):
        assert expected in gen("verify_attn_mla", "x.npz", status=2)
    else:
        assert gen("verify_attn_mla", "x.npz")[0].inputs["visibility"].tolist() == expected


@pytest.mark.parametrize(
    ("op", "path"), [("kv_compact", [[0, 2]]), ("commit_conv", [[0, 2]]), ("kv_compact", [[0], []])]
)
def test_a_path_that_is_not_padded(gen, op, path):
    entries = {"cache": [[[0, 1, 2]]], "page_table": [[0]], "prefix_len": [0], "commit_len": [2]}
    entries |= {"conv_state": [[[[0]]]], "state_slots": [0], "x": [[[[1], [2], [3]]]]}
    Path("x.json").write_text(json.dumps(entries | {"accepted_path": path}))
    assert "with -1" in gen(op, "x.json", status=2).partition("; pad ")[2]


@pytest.mark.parametrize(
    ("op", "shapes", "settings", "message"),
    [
        (
            "tree_build",
            {"top_log_probs": (200_000, 16, 16), "top_token_ids": (200_000, 16, 16)},
            ["--set=budget=4096", "--set=root_token=0"],
            "visibility would have shape [200000, 4097, 129], but a case's outputs are limited",
        ),
        ("draft_topk", {"logits": (1, 1, 2**28)}, ["--set=k=1"], "the vocabulary V must be"),
        ("draft_topk", {"logits": (1, 64, 2**20)}, ["--set=k=1025"], "k must be from 0 to 1024"),
        ("target_pick", {"logits": (2**40, 0, 1)}, [], "outputs are limited"),
        ("target_pick", {"logits": (2, 2**7, 2**20), "num_nodes": (3,)}, [], "should be [B=2]"),
    ],
)
def test_a_limit_is_applied_before_the_memory_is_spent(gen, op, shapes, settings, message):
    with h5py.File("x.h5", "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "f4")  # never written, so it takes no room
    tracemalloc.start()
    try:
        assert message in gen(op, "x.h5", *settings, status=2)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_small_integers_are_still_numbers(gen):
    np.savez("x.npz", logits=np.int16([[[1, 3, -2]]]))
    golden, notes = gen("target_pick", "x.npz")
    assert golden.outputs["target_predict"].tolist() == [[1]]
    assert "logits holds int16, which was read as numbers" in notes


def test_widening_is_noted(gen):
    kdtr.save("x.kdtr", {"logits": np.ones((1, 1, 2), ml_dtypes.float8_e4m3fn)})
    assert "holds float8_e4m3fn, which was widened to float32" in gen("target_pick", "x.kdtr")[1]
    kdtr.save("x.kdtr", attention(q=np.float32))
    golden, notes = gen("verify_attn_mla", "x.kdtr")
    assert golden.inputs["kv_cache"].dtype == np.float32
    assert "kv_cache holds bfloat16, which was widened to float32, the type of q" in notes


def test_an_fp8_cache_without_scales_is_noted_or_refused(cli):
    kdtr.save("x.kdtr", attention(cache=ml_dtypes.float8_e4m3fn))
    result = CliRunner().invoke(main, ["gen", "out", "--op", "verify_attn_mla", "--from", "x.kdtr"])
    assert "float8_e4m3fn" in result.stderr
    assert "scale" in result.stderr


def test_a_python_float_is_rounded_but_not_to_infinity(gen):
    np.savez("x.npz", **attention())
    assert gen("verify_attn_mla", "x.npz")[0].inputs["scale"] == np.float32(0.1)
    np.savez("x.npz", **draft(min_score=-1e300))
    assert "cannot hold exactly" in gen("tree_build", "x.npz", status=2)


def test_null_and_none_stand_for_no_argument(gen):
    lists = {name: array.tolist() for name, array in realistic_draft().items()}
    Path("a.json").write_text(json.dumps(lists | {"min_score": None}))
    np.savez("b.npz", **realistic_draft(min_score=None))
    np.savez("c.npz", **realistic_draft(min_score=-0.5))
    for arguments in ["a.json"], ["b.npz"], ["c.npz", "--set", "min_score=null"]:
        golden, notes = gen("tree_build", *arguments)
        assert (encode(golden.inputs), notes) == (encode(realistic_draft()), "")
    assert formats.read("a.json").keys() == realistic_draft().keys()
    Path("a.json").write_text(json.dumps(lists | {"budget": None}))
    assert "needs budget: add an entry that is not null" in gen("tree_build", "a.json", status=2)


def test_a_folder_of_npy_files(gen, cli):
    save_folder("step.7", draft())
    golden, _ = gen("tree_build", "step.7")
    assert (golden.name, encode(golden.inputs)) == ("step.7", encode(draft()))
    save_folder("port/tree_build/step.7", golden.outputs)
    assert "1 exact" in cli("check", "out", "--outputs", "port").output
    np.savez("port/tree_build/step.7.npz", **build_golden(min_score=-0.3).outputs)
    cli("check", "out", "--outputs", "port", status=1)
    assert "this one has none" in gen("tree_build", "out", status=2)
    assert "name their folder" in gen("tree_build", "step.7/budget.npy", status=2)


@pytest.mark.parametrize("prefix", ["run/step0/", "step0/in/", "layer0.", "draft_"])
def test_the_only_prefix_with_the_arguments_is_found(gen, prefix):
    entries = {prefix + name: array for name, array in realistic_draft().items()}
    np.savez("x.npz", **entries, **{"old/budget": 1})
    golden, notes = gen("tree_build", "x.npz")
    assert encode(golden.inputs) == encode(realistic_draft())
    found = prefix.removesuffix("in/")
    assert (
        notes
        == f"note: read the entries under {found}\nnote: ignored old/budget, outside {found}\n"
    )


@pytest.mark.parametrize("prefix", ["s/", "s."])
def test_a_later_file_wins_over_a_group(gen, prefix):
    np.savez("x.npz", **{prefix + name: array for name, array in draft(budget=1).items()})
    Path("w.json").write_text('{"budget": 2, "min_score": -9}')
    inputs = gen("tree_build", "x.npz", "--prefix", "s", "--with", "w.json")[0].inputs
    assert (inputs["budget"], inputs["min_score"]) == (2, -9)


def test_a_longer_name_is_not_a_prefix(gen):
    np.savez("x.npz", logits=np.zeros((1, 1, 2)), top_k=1)
    assert "draft_topk needs k" in gen("draft_topk", "x.npz", status=2)


def test_one_of_several_groups_is_chosen(gen):
    with h5py.File("x.h5", "w") as file:
        file.attrs.update(budget=2, min_score=-0.3)
        for step in 1, 10:
            file.create_group(f"step{step}").update(draft(root_token=[step, 0]))
        del file["step10/budget"]
    assert "lie under step1/, step10/: choose with --prefix" in gen("tree_build", "x.h5", status=2)
    for prefix, expected in ("step1", (1, 3)), ("/step10/", (10, 2)):
        golden, notes = gen("tree_build", "x.h5", "--prefix", prefix)
        assert (golden.inputs["root_token"][0], golden.inputs["budget"]) == expected
        assert golden.inputs["min_score"] == np.float32(-0.3)
        assert "min_score from outside step1" in notes


def test_the_top_level_comes_before_any_group(gen):
    np.savez("x.npz", **draft(), **{f"old/{name}": a for name, a in draft(budget=1).items()})
    assert gen("tree_build", "x.npz")[0].inputs["budget"] == 3


@pytest.mark.slow
def test_torch_save(gen, monkeypatch):
    torch = pytest.importorskip("torch", "2.6")
    table = torch.tensor(draft()["top_log_probs"], requires_grad=True).bfloat16()
    entries = {
        "top_log_probs": table.transpose(1, 2).contiguous().transpose(1, 2),
        "top_token_ids": list(torch.tensor(draft()["top_token_ids"]).long()),
        "root_token": [5, 6],
        "budget": 3,
        "min_score": -0.6,
        "pad_token": None,
        "fp8": torch.ones(2).to(torch.float8_e4m3fn),
    }
    torch.save({"steps": [entries]}, "x.pt")
    golden, _ = gen("tree_build", "x.pt")
    assert encode(golden.inputs) == encode(draft(min_score=np.float32(-0.6)))
    assert formats.read("x.pt")["steps/0/fp8"].dtype == ml_dtypes.float8_e4m3fn

    torch.save(entries | {"root_token": [torch.ones(2), torch.ones(1)]}, "x.pt")
    assert "shapes [2] and [1]: pad the rows" in gen("tree_build", "x.pt", status=2)
    assert len(formats.read_only("x.pt", ["root_token"], "", ragged=True)["root_token"]) == 2
    for content, cause in ({"a": Path()}, "never loaded"), (table, "save a dict"):
        torch.save(content, "x.pt")
        assert cause in gen("tree_build", "x.pt", status=2)
    torch.save({"a": torch.zeros(1).expand(2**40)}, "x.pt")
    with pytest.raises(FormatError, match="over the limit"):
        formats.read("x.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    assert "needs torch 2.6 or later, since 2.5.1" in gen("tree_build", "x.pt", status=2)


@pytest.mark.slow
def test_torch_save_without_torch(gen, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    Path("x.pt").touch()
    assert "needs torch 2.6 or later: install it" in gen("tree_build", "x.pt", status=2)


def test_goldens_chain(gen):
    np.savez("x.npz", logits=np.float32([[[0, 2, 1], [3, 0, 1]]]), k=2)
    topk, _ = gen("draft_topk", "x.npz")
    tree, notes = gen("tree_build", "out/draft_topk/x.kdtr", "--set=budget=3", "--set=root_token=0")
    assert notes == "note: took out/top_log_probs, out/top_token_ids from out/draft_topk/x.kdtr\n"
    assert encode({name: tree.inputs[name] for name in topk.outputs}) == encode(topk.outputs)

    np.savez("x.npz", logits=np.float32([[[0, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]]]))
    gen("target_pick", "out/tree_build/x.kdtr", "--with", "x.npz")
    walk, _ = gen("tree_accept", "out/tree_build/x.kdtr", "--with", "out/target_pick/x.kdtr")
    assert walk.outputs["proposed"].tolist() == [[1, 0, 2, -1]]


def test_draft_tree_and_the_lattice_chain(gen):
    np.savez("x.npz", logits=np.float32([[[0, 2, 1], [3, 0, 1]]]), k=2)
    gen("draft_topk", "x.npz")
    tree, _ = gen("draft_tree", "out/draft_topk/x.kdtr", "--set=budget=3", "--set=root_token=0")
    assert (tree.inputs["k"], tree.outputs["tokens"].tolist()) == (2, [[0, 1, 0, 2]])
    walk, _ = gen("tree_accept", "out/draft_tree/x.kdtr", "--set=target_predict=[[1,0,5,5]]")
    assert walk.outputs["proposed"].tolist() == [[1, 0, 5, -1]]

    np.savez("x.npz", edge_log_probs=-np.float32([[[[2, 1], [0, 0]], [[9, 9], [9, 0.5]]]]))
    settings = "--set=budget=3", "--set=root_token=0", "--set=max_nodes=[3]"
    gen("tree_build_lattice", "out/draft_topk/x.kdtr", "--with", "x.npz", *settings)
    walk, _ = gen(
        "tree_accept", "out/tree_build_lattice/x.kdtr", "--set=target_predict=[[2,2,5,5]]"
    )
    assert walk.outputs["proposed"].tolist() == [[2, 2, 5, -1]]


def test_a_golden_feeds_its_own_op_with_its_inputs(gen):
    path = {"accepted_path": [[0, 2, -1]], "commit_len": [2]}
    np.savez(
        "x.npz", cache=np.arange(4.0).reshape(1, 1, 4), page_table=[[0]], prefix_len=[0], **path
    )
    gen("kv_compact", "x.npz")
    again, _ = gen("kv_compact", "out/kv_compact/x.kdtr", "--name", "again")
    assert again.inputs["cache"].tolist() == [[[0, 1, 2, 3]]]
