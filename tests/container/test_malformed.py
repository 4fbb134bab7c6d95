"""Whatever is not the one valid encoding of some content is a FormatError that names the defect."""

import pytest
from bundle_spec import DEFECTS, GOOD, RANK, SHAPE, TYPE, A, B, C, D, build, patched, u32, u64
from hypothesis import given, settings
from hypothesis import strategies as st

import kdtr
from kdtr import FormatError
from kdtr.container import decode, encode, framed_size


def test_the_undamaged_bundle_decodes():
    assert list(decode(GOOD)) == ["a", "b", "c", "d"]


def test_every_truncation(tmp_path):
    path = tmp_path / "cut.kdtr"
    for length in range(len(GOOD)):
        path.write_bytes(GOOD[:length])
        with pytest.raises(FormatError, match=r"cut\.kdtr: truncated"):
            kdtr.load(path)


def test_every_flipped_bit():
    for bit in range(8 * len(GOOD)):
        damaged = bytearray(GOOD)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(FormatError):
            decode(damaged)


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


def assert_refused_or_canonical(bundle):
    try:
        content = decode(bundle)
    except FormatError:
        return
    assert encode(content) == bundle


def test_every_flipped_bit_under_a_right_crc():
    for offset in range(16, len(GOOD)):
        for bit in range(8):
            assert_refused_or_canonical(patched(GOOD, offset, bytes([GOOD[offset] ^ 1 << bit])))


extents = st.integers(0, 8) | st.builds(
    lambda power, less: 2**power - less, st.integers(1, 63), st.integers(0, 1)
)
rows = st.sampled_from([A, B, C, D])


def field(offsets, values):
    return st.tuples(st.builds(int.__add__, rows, st.sampled_from(offsets)), values)


edits = st.one_of(
    field([0, 1, 54], st.binary(min_size=1, max_size=2)),
    field([TYPE, RANK], st.integers(0, 17).map(u32)),
    field(range(SHAPE, 128, 8), (extents | st.just(2**64 - 1)).map(u64)),
    st.tuples(st.just(24), st.integers(0, 6).map(u32)),
)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(edits, min_size=1, max_size=4))
def test_edited_tables_under_a_right_crc(changes):
    bundle = GOOD
    for offset, new in changes:
        bundle = patched(bundle, offset, new)
    assert_refused_or_canonical(bundle)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 16), st.lists(extents, max_size=5), st.integers(0, 5))
def test_empty_arrays_of_any_extent(code, shape, position):
    shape.insert(position, 0)
    assert_refused_or_canonical(build([(b"x", code, shape, b"")]))
