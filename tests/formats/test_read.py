"""Every format gives the same content, and a FormatError that names the file when it cannot."""

import io
import os
import zipfile
from contextlib import suppress

import h5py
import ml_dtypes
import numpy as np
import pytest

import kdtr
from kdtr import FormatError
from kdtr.container import encode
from kdtr.formats import read, write

CONTENT = {
    "in/table": np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)),
    "in/budget": np.int64(3),
    "in/deep/mask": np.array([True, False]),
    "half": np.array([-1.5, 3], ml_dtypes.bfloat16),
    "empty": np.zeros((0, 4), np.int32),
    "about": "naïve",
}


def write_npz(path, content, save=np.savez):
    with open(path, "wb") as file:
        save(file, **content)


def write_hdf5(path, content):
    with h5py.File(path, "w") as root:
        root.update(content)


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


WRITERS = {
    "x.kdtr": kdtr.save,
    "x.npz": write_npz,
    "x.NPZ": lambda path, content: write_npz(path, content, np.savez_compressed),
    "x.h5": write_hdf5,
    "x.y.Hdf5": write_hdf5,
    "x.SafeTensors": write,
}


@pytest.fixture(params=WRITERS)
def written(request, tmp_path):
    path = tmp_path / request.param
    WRITERS[request.param](path, CONTENT)
    return path


def test_the_content_comes_back(written):
    bundle = read(str(written))
    assert encode(bundle) == encode(CONTENT)
    assert bundle["in/table"].dtype == np.float32
    assert isinstance(bundle["in/budget"], np.ndarray)


def test_a_truncated_file(written):
    size = written.stat().st_size
    for length in [*range(size - 1, 0, -97), 0]:
        os.truncate(written, length)
        with pytest.raises(FormatError, match=written.name):
            read(written)


def test_a_file_of_another_kind(written):
    written.write_bytes(npy(np.arange(100)))
    with pytest.raises(FormatError, match=written.name):
        read(written)


def test_a_missing_file(written):
    written.unlink()
    with pytest.raises(FileNotFoundError, match=written.name):
        read(written)


@pytest.mark.parametrize("name", ["x.npy", "npz"])
def test_an_unknown_extension_lists_the_known(name):
    with pytest.raises(FormatError, match=rf"{name}: unknown format.*\.kdtr, \.npz, \.h5"):
        read(name)


def test_npz_is_never_unpickled(tmp_path):
    class LeavesAMark:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "mark"),)

    write_npz(tmp_path / "x.npz", {"object": np.array([LeavesAMark()])})
    with pytest.raises(FormatError, match=r"x\.npz.*'object'.*pickle"):
        read(tmp_path / "x.npz")
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(b"\7\7\7", b"\7\6\7", "CRC"), (b"(90000,)", b"(10000,)", "more bytes than shape")],
)
def test_a_flipped_bit_in_a_long_npz_member(tmp_path, old, new, cause):
    path = tmp_path / "x.npz"
    write_npz(path, {"long": np.full(90000, 7, np.uint8)})
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(FormatError, match=f"'long'.*{cause}"):
        read(path)


def test_no_flipped_bit_in_the_npz_directory_drops_a_member(tmp_path):
    path = tmp_path / "x.npz"
    content = {"a": np.int32(1), "b": np.int32(2)}
    write_npz(path, content)
    good = path.read_bytes()
    for bit in range(8 * good.index(b"PK\1\2"), 8 * len(good)):
        damaged = bytearray(good)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with suppress(FormatError):
            assert encode(read(path)) == encode(content), bit


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"a.npy": npy(1), "a": npy(2)}, "'a'.*twice"),
        ({"notes.txt": b"not an array"}, "'notes.txt'.*magic"),
        ({"a.npy": npy([1]).replace(b"(1,), }" + b" " * 17, b"(%d,), }" % 10**17)}, "'a'.*fewer"),
    ],
)
def test_a_bad_npz_member(tmp_path, members, cause):
    write_zip(tmp_path / "x.npz", members)
    with pytest.raises(FormatError, match=cause):
        read(tmp_path / "x.npz")


def test_hdf5_links_within_the_file_and_strings(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root["group/data"] = [1, 2]
        root["group/loop"] = root["group"]
        root["hard"] = root["group/data"]
        root["soft"] = h5py.SoftLink("/group/data")
        root["fixed"] = np.bytes_(b"text")
        root["words"] = ["a"]
    assert {
        name: np.asarray(value).tolist() for name, value in read(tmp_path / "x.h5").items()
    } == {
        "group/data": [1, 2],
        "hard": [1, 2],
        "soft": [1, 2],
        "fixed": "text",
        "words": "a",
    }


def external_link(root, other):
    root["alias"] = h5py.SoftLink("/bad/data")
    root["bad"] = h5py.ExternalLink(other, "/")


def external_storage(root, other):
    root.create_dataset("bad", (2,), "u1", external=[(other, 0, 2)])


def virtual_dataset(root, other):
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource(other, "data", (2,))
    root.create_virtual_dataset("bad", layout)


@pytest.mark.parametrize("refer", [external_link, external_storage, virtual_dataset])
def test_hdf5_never_leads_to_another_file(tmp_path, refer):
    write_hdf5(tmp_path / "other.h5", {"data": [1, 2]})
    with h5py.File(tmp_path / "x.h5", "w") as root:
        refer(root, str(tmp_path / "other.h5"))
    with pytest.raises(FormatError, match=r"x\.h5.*'bad'.*another file"):
        read(tmp_path / "x.h5")


@pytest.mark.parametrize(
    "value",
    [
        h5py.SoftLink("/nowhere"),
        h5py.SoftLink("/bad"),
        h5py.Empty("f4"),
        np.array([np.arange(1), np.arange(2)], h5py.vlen_dtype(int)),
    ],
    ids=["dangling", "circular", "shapeless", "ragged"],
)
def test_an_hdf5_entry_that_is_no_array(tmp_path, value):
    write_hdf5(tmp_path / "x.h5", {"bad": value})
    with pytest.raises(FormatError, match=r"x\.h5.*'bad'"):
        read(tmp_path / "x.h5")


def test_hdf5_attributes_are_entries(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.attrs.update(budget=3, note="naïve", fixed=np.bytes_(b"text"))
        root.create_group("in").attrs["scale"] = np.array(0.5, ">f4")
        root.create_dataset("table", data=[1, 2], compression="gzip").attrs["axes"] = [7]
    expected = {"budget": 3, "note": "naïve", "fixed": "text", "in/scale": np.float32(0.5)}
    assert encode(read(tmp_path / "x.h5")) == encode(
        expected | {"table": [1, 2], "table/axes": [7]}
    )


def write_floats(path, patterns, exponent, mantissa, bias, order="<"):
    """As a dataset and as an attribute, with a float layout of the file's own."""
    width, layout = 1 + exponent + mantissa, h5py.h5t.py_create(f"{order}f4").copy()
    layout.set_fields(width - 1, mantissa, exponent, 0, mantissa)
    layout.set_precision(width)
    layout.set_size(width // 8)
    layout.set_ebias(bias)
    array = np.array(patterns, f"{order}u{width // 8}")
    space = h5py.h5s.create_simple(array.shape)
    with h5py.File(path, "w") as root:
        h5py.h5d.create(root.id, b"a", layout, space).write(space, space, array, layout)
        h5py.h5a.create(root.id, b"b", layout, space).write(array, layout)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (([0x78, 0xFE, 1], 4, 3, 7), np.array([256, -448, 2**-9], ml_dtypes.float8_e4m3fn)),
        (([0x7B, 0xFC], 5, 2, 15), np.array([57344, -np.inf], ml_dtypes.float8_e5m2)),
        (([0xBFC0], 8, 7, 127, ">"), np.array([-1.5], ml_dtypes.bfloat16)),
        (([0x38, 0xF8], 4, 3, 7), "256 or infinity"),
        (([0x7E], 4, 3, 8), "a layout that no bundle has"),
    ],
)
def test_hdf5_floats_of_a_custom_layout(tmp_path, layout, expected):
    write_floats(tmp_path / "x.h5", *layout)
    if isinstance(expected, str):
        with pytest.raises(FormatError, match=expected):
            read(tmp_path / "x.h5")
    else:
        assert encode(read(tmp_path / "x.h5")) == encode({"a": expected, "b": expected})


def test_no_link_in_a_folder_is_passed_over(tmp_path):
    for name in "a", "b":
        (tmp_path / name).mkdir()
    np.save(tmp_path / "b/k.npy", 3)
    (tmp_path / "a/in").symlink_to("../b")
    assert read(tmp_path / "a") == {"in/k": 3}
    (tmp_path / "a/sinks.npy").symlink_to("nowhere")
    with pytest.raises(FormatError, match="'sinks': it is a broken link"):
        read(tmp_path / "a")


def test_an_hdf5_attribute_and_dataset_of_one_name(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root["budget"], root.attrs["budget"] = 3, 4
    with pytest.raises(FormatError, match="'budget': the name is used twice"):
        read(tmp_path / "x.h5")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.array([1j]), "no type complex128"),
        (np.array([b"a", b"b"]), "list of strings"),
        (np.zeros(2, "V1"), "any 8-bit type"),
    ],
)
@pytest.mark.parametrize("name", ["x.npz", "x.h5"])
def test_a_type_that_no_bundle_has(tmp_path, name, value, cause):
    WRITERS[name](tmp_path / name, {"bad": value})
    with pytest.raises(FormatError, match=f"'bad'.*{cause}"):
        read(tmp_path / name)


@pytest.mark.slow
def test_safetensors_from_torch(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    names = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
    tensors = {name: torch.tensor([-1.5, 3]).to(getattr(torch, name)) for name in names}
    save_file(tensors | {"budget": torch.tensor(3)}, tmp_path / "x.safetensors", {"format": "pt"})
    expected = {name: np.array([-1.5, 3], getattr(ml_dtypes, name)) for name in names}
    expected |= {"budget": 3, "format": "pt"}
    assert encode(read(tmp_path / "x.safetensors")) == encode(expected)


def test_a_safetensors_name_that_is_used_twice(tmp_path):
    tensor = b'"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'
    header = b"{%b,%b}" % (tensor, tensor.replace(b"U8", b"I8"))
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\xff")
    with pytest.raises(FormatError, match="'a': the name is used twice"):
        read(tmp_path / "x.safetensors")
