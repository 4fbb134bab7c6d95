"""Nothing over the size limit is read, however small the file that holds it."""

import os
import tracemalloc
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

from kdtr import FormatError, InputError, formats
from kdtr.container import encode
from kdtr.formats import entries, json_text, values


@pytest.mark.parametrize("extension", [".json", ".pt"])
def test_a_large_file(tmp_path, extension):
    path = tmp_path / f"x{extension}"
    path.touch()
    os.truncate(path, formats.MAX_BYTES + 1)
    with pytest.raises(FormatError, match="2,147,483,649 bytes, over the limit of 2 GiB"):
        formats.read(path)


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (2**40,), "chunks": (8,)},
        {"shape": (1,), "maxshape": (None,), "chunks": (2**30 - 1,), "compression": "gzip"},
    ],
)
def test_a_sparse_dataset(tmp_path, layout):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.create_dataset("huge", dtype="f4", **layout)
        root["budget"] = 3
    with pytest.raises(FormatError, match=r"'huge'.*over the limit"):
        formats.read(tmp_path / "x.h5")
    assert formats.read_only(tmp_path / "x.h5", ["budget"], "in/") == {"budget": 3, "huge": None}


def test_small_entries_of_a_huge_safetensors_file(tmp_path):
    path, size = tmp_path / "x.safetensors", 2_300_000_000
    tensor = '"{}":{{"dtype":"U8","shape":[{}],"data_offsets":[{},{}]}}'.format
    header = f"{{{tensor('k', 1, 0, 1)},{tensor('huge', size, 1, size + 1)}}}".encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    os.truncate(path, path.stat().st_size + size)
    assert formats.read_only(path, ["k"], "") == {"k": 7, "huge": None}
    with pytest.raises(FormatError, match=r"'huge'.*over the limit"):
        formats.read(path)


@pytest.mark.slow
@pytest.mark.parametrize("extension", [".npz", ".h5", ".pt"])
def test_only_the_entries_that_are_read_count(tmp_path, monkeypatch, extension):
    path, bundle = tmp_path / f"x{extension}", {"k": np.array([7]), "huge": np.zeros(1000)}
    if extension == ".pt":
        torch = pytest.importorskip("torch", "2.6")
        torch.save({name: torch.tensor(array) for name, array in bundle.items()}, path)
    else:
        formats.write(path, bundle)
    monkeypatch.setattr(entries, "MAX_BYTES", 2000)
    assert formats.read_only(path, ["k"], "") == {"k": 7, "huge": None}


@pytest.mark.slow
def test_a_torch_file_that_was_zipped_again(tmp_path, monkeypatch):
    torch, path = pytest.importorskip("torch", "2.6"), tmp_path / "x.pt"
    torch.save({"a": torch.ones(1000)}, tmp_path / "stored.pt")
    with zipfile.ZipFile(tmp_path / "stored.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    assert formats.read(path)["a"].tolist() == [1] * 1000
    monkeypatch.setattr(entries, "MAX_BYTES", 3000)
    with pytest.raises(FormatError, match="its contents take"):
        formats.read(path)


def test_compressed_members_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MAX_BYTES", 10_000)
    np.savez_compressed(tmp_path / "x.npz", a=np.zeros(1000), b=np.zeros(1000))
    monkeypatch.setattr(zipfile.ZipFile, "open", pytest.fail)
    with pytest.raises(FormatError, match=r"'b'.*over the limit"):
        formats.read(tmp_path / "x.npz")


@pytest.mark.parametrize("extension", [".npz", ".h5", ".json"])
def test_what_could_not_be_read_back_is_refused_before_writing(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(entries, "MAX_BYTES", 3000)
    monkeypatch.setattr(formats, "atomic_write", pytest.fail)
    with pytest.raises(FormatError, match="would take about"):
        formats.write(tmp_path / f"x{extension}", {"a": np.zeros(1000, ml_dtypes.bfloat16)})


def test_a_file_that_outgrows_its_estimate_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MAX_BYTES", 2000)
    with pytest.raises(FormatError, match="would take 3,"):
        formats.write(tmp_path / "x.json", {"a": "x" * 3000})
    assert not list(tmp_path.iterdir())


def test_kdtr_files_have_no_limit(tmp_path, monkeypatch):
    """`gen --from` writes a cache twice, so its golden may be larger than any input."""
    monkeypatch.setattr(entries, "MAX_BYTES", 2000)
    formats.write(tmp_path / "x.kdtr", {"a": np.arange(1000)})
    assert formats.read(tmp_path / "x.kdtr")["a"].tolist() == list(range(1000))


@pytest.mark.parametrize("extension", [".kdtr", ".npz", ".h5", ".safetensors"])
def test_writing_copies_little_and_reading_once(tmp_path, extension):
    path, array = tmp_path / f"x{extension}", np.ones((2, 2**21), ml_dtypes.bfloat16)
    tracemalloc.start()
    try:
        formats.write(path, {"a": array})
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 2
        assert formats.read(path)["a"].shape == array.shape
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size + array.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("extension", [".npz", ".h5", ".json"])
@pytest.mark.parametrize("block", [1, 4, 11, 31])
def test_the_block_size_changes_nothing(tmp_path, monkeypatch, extension, block):
    bundle = {"a": np.arange(45).reshape(3, 3, 5).astype(ml_dtypes.bfloat16)}
    for module in values, json_text:
        monkeypatch.setattr(module, "BLOCK", block)
    formats.write(tmp_path / f"x{extension}", bundle)
    assert encode(formats.read(tmp_path / f"x{extension}")) == encode(bundle)


def test_running_out_of_memory_is_one_line_and_leaves_no_file(tmp_path, monkeypatch):
    def exhausted(array):
        raise MemoryError

    monkeypatch.setattr(formats.npz, "widened", exhausted)
    with pytest.raises(InputError, match=r"x\.npz: out of memory$"):
        formats.write(tmp_path / "x.npz", {"a": 1})
    assert not list(tmp_path.iterdir())


def test_a_pipe_has_no_size_to_check(tmp_path):
    os.mkfifo(tmp_path / "x.json")
    with pytest.raises(FormatError, match="not a regular file"):
        formats.read(tmp_path / "x.json")
