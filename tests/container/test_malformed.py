"""Whatever is not the one valid encoding of some content is a FormatError that names the defect."""

import pytest
from bundle_spec import build, patched, u32, u64
from hypothesis import given, settings
from hypothesis import strategies as st

import kdtr
from kdtr import FormatError
from kdtr.container import decode, encode, framed_size

GOOD = build(
    [
        (b"a", 7, [2, 3], bytes(range(24))),
        (b"b", 1, [2], b"\1\0"),
        (b"c", 13, [0, 5], b""),
        (b"d", 16, [2], "é".encode()),
    ]
)
A, B, C, D, DATA = range(64, 64 + 5 * 128, 128)
TYPE, RANK, SHAPE, OFFSET, SIZE = 56, 60, 64, 112, 120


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


DEFECTS = [
    (b"PK\3\4", "bad magic"),
    (GOOD.replace(b"\r\n", b"\n"), "bad magic"),
    (GOOD[:-1] + b"\1", "CRC"),
    (GOOD + bytes(64), "bytes after the end"),
    (patched(GOOD, 8, u32(2)), "version 2"),
    (patched(GOOD, 16, u64(2**63)), "truncated"),
    (patched(GOOD[:-1], 16, u64(len(GOOD) - 1)), "not a multiple of 64"),
    (patched(GOOD + bytes(64), 16, u64(len(GOOD) + 64)), "64 bytes at the end"),
    (patched(GOOD, 24, u32(4096)), "too small"),
    (build([(b"%04d" % index, 16, [0], b"") for index in range(4097)]), "count 4097"),
    (patched(GOOD, 63, b"\1"), "reserved"),
    *[(patched(GOOD, A, name), "name") for name in [b"\0", b"a" * 56, b"a\0a", b"a\n", b"a\x80"]],
    (patched(GOOD, B, b"a"), "'a'.*ascending"),
    (patched(GOOD, A, b"z"), "'b'.*ascending"),
    (patched(GOOD, A + TYPE, u32(0)), "unknown type 0"),
    (patched(GOOD, A + TYPE, u32(17)), "unknown type 17"),
    (patched(GOOD, C + RANK, u32(7)), "rank 7"),
    (patched(GOOD, A + SHAPE + 40, u64(1)), "unused shape"),
    (patched(GOOD, A + SIZE, u64(28)), "size 28.*24 bytes"),
    (patched(GOOD, B + OFFSET, u64(DATA)), "'b': offset"),
    (patched(GOOD, C + OFFSET, u64(0)), "'c': offset 0"),
    (patched(GOOD, DATA + 63, b"\1"), "'a'.*padding"),
    (patched(GOOD, DATA + 64, b"\2"), "'b'.*neither 0 nor 1"),
    (patched(build([(b"x", 2, [2**62], b"")]), A + SIZE, u64(2**62)), "past the end"),
    (build([(b"x", 2, [2**32, 2**32], b"")]), f"takes {2**64} bytes"),
    (build([(b"x", 2, [0, 2**63], b"")]), "too large"),
    (build([(b"x", 13, [2**30, 0, 2**30], b"")]), "too large"),
    (build([(b"x", 16, [], b"a")]), "text has rank 0"),
    (build([(b"x", 16, [1, 1], b"a")]), "text has rank 2"),
    (build([(b"x", 16, [2], b"\xc0\x80")]), "invalid UTF-8"),
    (build([(b"x", 16, [3], b"\xed\xa0\x80")]), "invalid UTF-8"),
]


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
