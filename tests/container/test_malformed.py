"""A FormatError names the defect. `native/test_codec.py` gives both codecs damaged bundles."""

import pytest
from bundle_spec import DEFECTS, GOOD, patched, u32, u64

import kdtr
from kdtr import FormatError
from kdtr.container import decode, framed_size


def test_every_truncation(tmp_path):
    path = tmp_path / "cut.kdtr"
    for length in range(len(GOOD)):
        path.write_bytes(GOOD[:length])
        with pytest.raises(FormatError, match=r"cut\.kdtr: truncated"):
            kdtr.load(path)


@pytest.mark.parametrize(("bundle", "defect"), DEFECTS, ids=[defect for _, defect in DEFECTS])
def test_the_defect_is_named(bundle, defect):
    with pytest.raises(FormatError, match=defect):
        decode(bundle)


@pytest.mark.parametrize(
    ("header", "defect"),
    [
        (b"hello from a port that printed to stdout\n" * 2, "bad magic b'hello fr'"),
        (GOOD[:63], "truncated"),
        (patched(GOOD, 8, u32(0)), "version 0"),
        (patched(GOOD, 16, u64(0)), "too small"),
    ],
    ids=["magic", "short", "version", "size"],
)
def test_a_bad_frame_is_refused_from_its_header(header, defect):
    with pytest.raises(FormatError, match=defect):
        framed_size(header[:64])
