"""Every format gives the same content, and a FormatError that names the file when it cannot."""

import io
import os
import zipfile
from contextlib import nullcontext, suppress
from functools import partial

import h5py
import ml_dtypes
import numpy as np
import pytest

import kdtr
from kdtr import FormatError
from kdtr.container import encode
from kdtr.formats import read, read_only, write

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


def write_hdf5(path, content, **attributes):
    with h5py.File(path, "w") as root:
        root.update(content)
        root.attrs.update(attributes)


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def write_safetensors(path, tensors):
    fields = '"a":{{"dtype":"{}","shape":[{}],"data_offsets":[0,1]}}'
    header = b"{%b}" % ",".join(fields.format(*each) for each in tensors).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\xff")


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


WRITERS = {
    "x.kdtr": kdtr.save,
    "x.npz": write_npz,
    "x.NPZ": partial(write_npz, save=np.savez_compressed),
    "x.h5": write_hdf5,
    "x.y.Hdf5": write_hdf5,
    "x.SafeTensors": write,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_whole_a_truncated_a_foreign_and_a_missing_file(tmp_path, name):
    WRITERS[name](path := tmp_path / name, CONTENT)
    bundle, whole = read(str(path)), path.read_bytes()
    assert encode(bundle) == encode(CONTENT)
    assert bundle["in/table"].dtype == np.float32
    assert isinstance(bundle["in/budget"], np.ndarray)
    for content in *(whole[:cut] for cut in range(-1, -len(whole), -97)), b"", npy(np.arange(100)):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=name):
            read(path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        read(path)


HUGE = npy([1]).replace(b"(1,), }" + b" " * 17, b"(%d,), }" % 10**17)
RAGGED = np.array([np.arange(1), np.arange(2)], h5py.vlen_dtype(int))
NO_TYPES = {"no type complex128": [1j], "strings": [b"a", b"b"], "any 8-bit": np.zeros(2, "V1")}


@pytest.mark.parametrize(
    ("extension", "save", "content", "cause"),
    [
        ("npz", write_zip, {"a.npy": npy(1), "a": npy(2)}, "used twice"),
        ("npz", write_zip, {"a": b"not an array"}, "magic"),
        ("npz", write_zip, {"a.npy": HUGE}, "fewer"),
        ("npz", partial(write_zip, compression=zipfile.ZIP_BZIP2), {"a": npy(1)}, "deflate"),
        *(("npz", write_npz, {"a": value}, cause) for cause, value in NO_TYPES.items()),
        *(("h5", write_hdf5, {"a": np.array(value)}, cause) for cause, value in NO_TYPES.items()),
        ("h5", write_hdf5, {"a": h5py.SoftLink("/nowhere")}, "cannot be opened"),
        ("h5", write_hdf5, {"a": h5py.SoftLink("/a")}, "cannot be opened"),
        ("h5", write_hdf5, {"a": h5py.Empty("f4")}, "no shape"),
        ("h5", write_hdf5, {"a": RAGGED}, "varying length"),
        ("h5", partial(write_hdf5, a=4), {"a": 3}, "used twice"),
        ("safetensors", write_safetensors, [("U8", 1), ("I8", 1)], "used twice"),
        ("safetensors", write_safetensors, [("U8", 2)], "wrong for shape"),
        ("safetensors", write_safetensors, [("F8_E8M0", 1)], "no type F8_E8M0"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, extension, save, content, cause):
    save(path := tmp_path / f"x.{extension}", content)
    with pytest.raises(FormatError, match=f"{path.name}: entry 'a': .*{cause}"):
        read(path)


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


def test_hdf5_links_within_the_file_strings_and_attributes(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.create_dataset("in/data", data=[1, 2], compression="gzip")
        root.update({"in/loop": root["in"], "hard": root["in/data"], "words": ["a"]})
        root.update(soft=h5py.SoftLink("/in/data"), fixed=np.bytes_(b"text"))
        root.attrs.update(budget=3, note="naïve", raw=np.bytes_(b"text"))
        root["words"].attrs["scale"] = np.array(0.5, ">f4")
        root.create_group("group").attrs["axes"] = [7]
    expected = {"in/data": [1, 2], "hard": [1, 2], "soft": [1, 2], "fixed": "text", "words": "a"}
    expected |= {"budget": 3, "note": "naïve", "raw": "text", "words/scale": np.float32(0.5)}
    assert encode(read(tmp_path / "x.h5")) == encode(expected | {"group/axes": [7]})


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
        (([0x77, 0x81], 4, 3, 7), [240, -(2**-9)]),
        (([0x7B, 0xFC], 5, 2, 15), [57344, -np.inf]),
        (([0xBFC0], 8, 7, 127, ">"), [-1.5]),
        *((([1, top], 4, 3, bias), None) for top in (0x78, 0xFE) for bias in (7, 8)),
    ],
)
def test_hdf5_floats_of_a_custom_layout(tmp_path, layout, expected):
    write_floats(tmp_path / "x.h5", *layout)
    for name in "a", "b":
        with nullcontext() if expected else pytest.raises(FormatError, match="largest fp8 values"):
            assert read_only(tmp_path / "x.h5", [name], "")[name].tolist() == expected


def test_no_link_in_a_folder_is_passed_over(tmp_path):
    for name in "a", "b":
        (tmp_path / name).mkdir()
    np.save(tmp_path / "b/k.npy", 3)
    (tmp_path / "a/in").symlink_to("../b")
    assert read(tmp_path / "a") == {"in/k": 3}
    (tmp_path / "a/sinks.npy").symlink_to("nowhere")
    with pytest.raises(FormatError, match="'sinks': it is a broken link"):
        read(tmp_path / "a")


@pytest.mark.parametrize("target", [".", "..", "../..", "../{other}"])
def test_a_loop_of_links_is_refused(tmp_path, target):
    for name, other in "ab", "ba":
        (tmp_path / "x" / name).mkdir(parents=True)
        for link in "one", "two":  # which double the paths at each level
            (tmp_path / "x" / name / link).symlink_to(target.format(other=other))
    with pytest.raises(FormatError, match=r"(one|two) leads back to a folder that holds it"):
        read(tmp_path / "x")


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
