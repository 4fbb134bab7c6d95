"""Nothing over the size limit is read, however small the file that holds it."""

import os
import zipfile

import h5py
import numpy as np
import pytest

from kdtr import FormatError, formats


@pytest.mark.parametrize("extension", formats.EXTENSIONS)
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


def test_compressed_members_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 10_000)
    np.savez_compressed(tmp_path / "x.npz", a=np.zeros(1000), b=np.zeros(1000))
    monkeypatch.setattr(zipfile.ZipFile, "open", pytest.fail)
    with pytest.raises(FormatError, match=r"'b'.*over the limit"):
        formats.read(tmp_path / "x.npz")


def test_what_could_not_be_read_back_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 2000)
    with pytest.raises(FormatError, match="would take"):
        formats.write(tmp_path / "x.json", {"a": np.zeros(1000, np.int8)})
    assert not list(tmp_path.iterdir())


def test_a_pipe_has_no_size_to_check(tmp_path):
    os.mkfifo(tmp_path / "x.json")
    with pytest.raises(FormatError, match="not a regular file"):
        formats.read(tmp_path / "x.json")
