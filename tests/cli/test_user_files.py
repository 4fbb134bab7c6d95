"""`gen --from` and `--outputs` on files as users save them."""

import json
import re
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from small_suite import build_golden, draft, realistic_draft

import kdtr
from kdtr import FormatError, formats
from kdtr.container import encode
from kdtr.fixtures.bundles import read_golden

MLA, FP8 = "verify_attn_mla", np.ones((1, 1, 2), float8_e4m3fn)
SHORT_PATH = {"accepted_path": [[0, 2]], "commit_len": [2], "cache": [[[0, 1, 2]]]}
SHORT_PATH |= {"page_table": [[0]], "prefix_len": [0], "conv_state": [[[[0]]]], "state_slots": [0]}


@pytest.fixture
def gen(cli):
    """The golden that `gen --from` writes and its notes, or else its one line of error."""

    def run(op, source, *arguments, status=0):
        if isinstance(source, dict):
            np.savez("x.npz", **source)
        file = source if isinstance(source, str) else "x.npz"
        result = cli("gen", "out", "--op", op, "--from", file, *arguments, status=status)
        if status:
            (line,) = result.stderr.splitlines()
            return line
        return read_golden(Path(result.stdout.removeprefix("wrote ").strip())), result.stderr

    return run


def attention(q=bfloat16, cache=bfloat16, nodes=1):
    q, cache = np.full((1, nodes, 1, 2), -1.125, q), np.full((2, 2, 2), -1.125, cache)
    lengths = {"page_table": [[0, 1]], "prefix_len": [1], "num_nodes": [1]}
    return lengths | {"q": q, "kv_cache": cache, "visibility": [[[1]]], "scale": 0.1, "v_dim": 2}


def as_bits(name, true_type, bits):
    entries = attention(np.float32, np.float32)
    entries[name] = entries[name].astype(true_type).view(bits)
    return MLA, entries, f"{name} holds {bits}, which looks like the bits of .*view.ml_dtypes"


def additive(hidden):
    return attention(nodes=2) | {"visibility": np.array([[[0, hidden], [0, 0]]], type(hidden))}


def save_folder(folder, entries):
    Path(folder).mkdir(parents=True)
    for name, value in entries.items():
        np.save(f"{folder}/{name}.npy", value)


def save_json(path, entries):
    Path(path).write_text(json.dumps(entries, default=np.ndarray.tolist))


@pytest.mark.parametrize(
    ("op", "entries", "message"),
    [
        *(as_bits("q", bfloat16, bits) for bits in ("uint16", "int16")),
        as_bits("kv_cache", np.float16, "int16"),
        as_bits("kv_cache", float8_e4m3fn, "uint8"),
        (MLA, additive(-1.0), r"visibility\[0, 0, 1\] is -1.0: a dense mask holds"),
        (MLA, additive(0.0), "save it as booleans"),
        ("kv_compact", SHORT_PATH, "; pad .*with -1"),
        ("commit_conv", SHORT_PATH | {"x": [[[[1], [2], [3]]]]}, "; pad .*with -1"),
        ("tree_build", draft(min_score=-1e300), "cannot hold exactly"),
        ("tree_build", draft() | {"budget": None}, "needs budget: add an entry that is not null"),
        ("tree_build", draft() | {"in/budget": 1}, "'budget': in/budget is there too"),
        ("draft_topk", {"logits": np.zeros((1, 1, 2)), "top_k": 1}, "draft_topk needs k"),
    ],
)
def test_a_refusal_names_the_cause(gen, op, entries, message):
    assert re.search(message, gen(op, entries, status=2))


@pytest.mark.parametrize(
    ("op", "entries", "name", "note"),
    [
        ("tree_build", draft(), "top_log_probs", "check them: rows whose probabilities sum"),
        ("target_pick", {"logits": np.int16([[[1, 3, -2]]])}, "logits", "read as numbers"),
        ("target_pick", {"logits": FP8}, "logits", "e4m3fn, which was widened to float32"),
        (MLA, attention(q=np.float32), "kv_cache", "widened to float32, the type of q"),
    ],
)
def test_a_doubtful_input_keeps_its_values_and_gets_a_note(gen, op, entries, name, note):
    kdtr.save("x.kdtr", entries)
    golden, notes = gen(op, "x.kdtr")
    np.testing.assert_array_equal(golden.inputs[name], entries[name].astype("f4"), strict=True)
    assert note in notes


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("f4").min, np.finfo("f2").min, -1e4])
def test_an_additive_mask_is_packed_and_a_python_float_rounded(gen, hidden):
    inputs = gen(MLA, additive(hidden))[0].inputs
    assert (inputs["visibility"].tolist(), inputs["scale"]) == ([[[1], [3]]], np.float32(0.1))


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


def test_an_fp8_cache_without_scales_is_noted_or_refused(cli):
    kdtr.save("x.kdtr", attention(cache=float8_e4m3fn))
    said = cli("gen", "out", "--op", MLA, "--from", "x.kdtr", status=None).stderr
    assert re.search("float8_e4m3fn.*scale", said)


def test_null_and_none_stand_for_no_argument(gen):
    right, absent = realistic_draft(), realistic_draft(min_score=None)
    save_json("a.json", absent)
    for arguments in ["a.json"], [absent], [right | {"min_score": -0.5}, "--set=min_score=null"]:
        golden, notes = gen("tree_build", *arguments)
        assert (encode(golden.inputs), notes) == (encode(right), "")
    assert formats.read("a.json").keys() == right.keys()


def save_h5(path, entries):
    with h5py.File(path, "w") as file:
        file.update(entries)


WRITERS = {
    ".npz": lambda path, entries: np.savez(path, **entries),
    ".h5": save_h5,
    ".json": lambda path, entries: save_json(path, entries | {"step": [None, ["of no use"]]}),
}


@pytest.mark.parametrize("extension", formats.EXTENSIONS)
def test_any_format_becomes_a_golden(gen, extension):
    entries = draft(9) | {"top_log_probs": np.asfortranarray(draft()["top_log_probs"], ">f8")}
    entries |= {"in/top_token_ids": entries.pop("top_token_ids").astype(np.int64), "step": [1, 2]}
    WRITERS.get(extension, formats.write)(f"mine{extension}", entries)
    golden, notes = gen("tree_build", f"mine{extension}", "--set", "budget=3")
    assert "ignored step" in notes
    assert kdtr.load("out/tree_build/mine.kdtr")["meta/case"] == "mine"
    assert encode(golden.inputs | golden.outputs) == encode(draft() | build_golden().outputs)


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
    golden, notes = gen("tree_build", entries | {"old/budget": 1})
    assert encode(golden.inputs) == encode(realistic_draft())
    at = prefix.removesuffix("in/")
    assert notes == f"note: read the entries under {at}\nnote: ignored old/budget, outside {at}\n"


@pytest.mark.parametrize("prefix", ["s/", "s."])
def test_the_top_level_and_a_later_file_win_over_a_group(gen, prefix):
    group = {prefix + name: array for name, array in draft(budget=1).items()}
    assert gen("tree_build", draft() | group)[0].inputs["budget"] == 3
    save_json("w.json", {"budget": 2, "min_score": -9})
    inputs = gen("tree_build", group, "--prefix", "s", "--with", "w.json")[0].inputs
    assert (inputs["budget"], inputs["min_score"]) == (2, -9)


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
    assert formats.read("x.pt")["steps/0/fp8"].dtype == float8_e4m3fn

    torch.save(entries | {"root_token": [torch.ones(2), torch.ones(1)]}, "x.pt")
    assert "1 to 2 items: pad the rows" in gen("tree_build", "x.pt", status=2)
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
    def proposed(op, *arguments):
        walk, _ = gen("tree_accept", f"out/{op}/x.kdtr", *arguments)
        return walk.outputs["proposed"].tolist()

    topk, _ = gen("draft_topk", {"logits": np.float32([[[0, 2, 1], [3, 0, 1]]]), "k": 2})
    table = "out/draft_topk/x.kdtr", "--set=budget=3", "--set=root_token=0"
    tree, notes = gen("tree_build", *table)
    assert notes == "note: took out/top_log_probs, out/top_token_ids from out/draft_topk/x.kdtr\n"
    assert encode({name: tree.inputs[name] for name in topk.outputs}) == encode(topk.outputs)
    np.savez("x.npz", logits=np.float32([[[0, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]]]))
    gen("target_pick", "out/tree_build/x.kdtr", "--with", "x.npz")
    assert proposed("tree_build", "--with", "out/target_pick/x.kdtr") == [[1, 0, 2, -1]]

    tree, _ = gen("draft_tree", *table)
    assert (tree.inputs["k"], tree.outputs["tokens"].tolist()) == (2, [[0, 1, 0, 2]])
    assert proposed("draft_tree", "--set=target_predict=[[1,0,5,5]]") == [[1, 0, 5, -1]]

    np.savez("x.npz", edge_log_probs=-np.float32([[[[2, 1], [0, 0]], [[9, 9], [9, 0.5]]]]))
    gen("tree_build_lattice", *table, "--with", "x.npz", "--set=max_nodes=[3]")
    assert proposed("tree_build_lattice", "--set=target_predict=[[2,2,5,5]]") == [[2, 2, 5, -1]]


def test_a_golden_feeds_its_own_op_with_its_inputs(gen):
    gen("kv_compact", SHORT_PATH | {"accepted_path": [[0, 2, -1]]})
    again, _ = gen("kv_compact", "out/kv_compact/x.kdtr", "--name", "again")
    assert again.inputs["cache"].tolist() == SHORT_PATH["cache"]
