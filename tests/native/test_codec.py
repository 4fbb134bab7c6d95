"""kdtr.h accepts what the Python codec accepts and writes the same bytes, under the sanitizers."""

import itertools
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from bundle_spec import (
    DATA,
    DEFECTS,
    GOOD,
    RANK,
    SHAPE,
    SIZE,
    TYPE,
    TYPES,
    A,
    B,
    C,
    D,
    build,
    patched,
    sealed,
    u32,
    u64,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from standard_goldens import goldens

from kdtr import FormatError
from kdtr.container import decode, encode
from kdtr.fixtures.bundles import to_bundle
from kdtr.fixtures.registry import OPS

EDGES = [0, 1, 2, 3, 24, 64, 2**30, 2**31, 2**32, 2**60, 2**61, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
EXTENTS = st.sampled_from([*EDGES, *range(9), *(2**p - i for p in range(1, 64) for i in (0, 1))])


@pytest.fixture(scope="module")
def program(tools):
    source = Path(__file__).with_name("codec.c")
    return tools.compile("gcc", "-std=c99", "-O1", *tools.strict, *tools.sanitized, source)


@pytest.fixture(scope="module")
def codec(program):
    def run(mode, records=()):
        given = b"".join(u64(len(each)) + each for each in records)
        done = subprocess.run([program, mode], input=given, capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        answers, at = [], 0
        while at < len(done.stdout):
            start = at + 8
            at = start + int.from_bytes(done.stdout[at:start], "little")
            answers.append(done.stdout[start:at])
        return answers

    return run


def python_accepts(bundle):
    """Also asserts that what it accepts is the one encoding of its content."""
    try:
        content = decode(bundle)
    except FormatError:
        return False
    assert encode(content) == bundle
    return True


def count_accepted(codec, bundles, mode="decode"):
    """Also asserts that both codecs accept the same ones, and that those survive unchanged."""
    verdicts = [python_accepts(bundle) for bundle in bundles]
    for bundle, accepted, answer in zip(bundles, verdicts, codec(mode, bundles), strict=True):
        assert answer == bundle if accepted else answer.startswith(b"!"), (answer[:200], bundle)
    return sum(verdicts)


def flips(bundle):
    return [
        bundle[:at] + bytes([bundle[at] ^ 1 << bit]) + bundle[at + 1 :]
        for at in range(len(bundle))
        for bit in range(8)
    ]


@pytest.mark.parametrize("mode", ["decode", "read"])
def test_sound_bundles(tools, codec, mode):
    frozen = [path.read_bytes() for path in tools.root.glob("fixtures/v1/*.kdtr")]
    assert frozen
    fullest = encode({f"{index:055}": "" for index in range(4096)})
    bundles = [GOOD, fullest, *frozen]
    assert count_accepted(codec, bundles, mode) == len(bundles)


@pytest.mark.parametrize("op", OPS)
def test_every_golden(codec, op):
    bundles = [encode(to_bundle(golden)) for golden in goldens(op).values()]
    assert count_accepted(codec, bundles) == len(bundles) > 0


@pytest.mark.parametrize("mode", ["decode", "read"])
def test_every_truncation(codec, mode):
    answers = codec(mode, [GOOD[:length] for length in range(len(GOOD))])
    assert [answer[:10] for answer in answers] == [b"!truncated"] * len(GOOD)


def test_every_flipped_bit(codec):
    assert count_accepted(codec, flips(GOOD)) == 0


def test_every_flipped_bit_under_a_right_crc(codec):
    assert 0 < count_accepted(codec, [sealed(each) for each in flips(GOOD)]) < 8 * len(GOOD)


def test_a_stream_is_not_trusted_for_its_size(codec):
    # The sanitizer aborts on an allocation of any of these sizes.
    answers = codec("read", [patched(GOOD, 16, u64(size)) for size in (2**41, 2**63, 2**64 - 64)])
    assert [answer[:10] for answer in answers] == [b"!truncated"] * 3


def test_edited_tables_under_a_right_crc(codec):
    def field(offsets, values):
        places = [row + offset for row in (A, B, C, D) for offset in offsets]
        return st.tuples(st.sampled_from(places), values)

    edits = st.one_of(
        field([0, 1, 54, 55], st.binary(min_size=1, max_size=2)),
        field([TYPE, RANK], st.sampled_from([*range(18), 2**31, 2**32 - 1]).map(u32)),
        field(range(SHAPE, SIZE + 8, 8), (EXTENTS | st.sampled_from([DATA, DATA + 64])).map(u64)),
        st.tuples(st.just(24), st.integers(0, 6).map(u32)),  # the count of entries
    )
    bundles = []

    @settings(max_examples=1000, derandomize=True, deadline=None, database=None)
    @given(st.lists(edits, min_size=1, max_size=4))
    def collect(changes):
        bundle = GOOD
        for change in changes:
            bundle = patched(bundle, *change)
        bundles.append(bundle)

    collect()
    assert 0 < count_accepted(codec, bundles) < len(bundles)


def test_sizes_that_overflow(codec):
    bundles = []
    for code, first, second in itertools.product(TYPES, EDGES, EDGES):
        bundles += [build([(b"x", code, [first, 0, second], b"")])]
        # The size that arithmetic modulo 2^64 would expect.
        wrapped = u64(first * second * TYPES[code][1] % 2**64)
        bundles += [patched(build([(b"x", code, [first, second], b"")]), A + SIZE, wrapped)]
    assert 0 < count_accepted(codec, bundles) < len(bundles)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 16), st.lists(EXTENTS, max_size=5), st.integers(0, 5))
def test_empty_arrays_of_any_extent(code, shape, position):
    shape.insert(position, 0)
    python_accepts(build([(b"x", code, shape, b"")]))


def test_utf8_at_every_boundary(codec):
    leads = bytes.fromhex("00 7f 80 bf c0 c1 c2 df e0 e1 ec ed ee ef f0 f1 f3 f4 f5 f7 f8 ff")
    seconds, tails = bytes.fromhex("7f 80 8f 90 9f a0 bf c0"), bytes.fromhex("00 80 bf c2")
    whole = itertools.product(leads, seconds, tails, tails)
    texts = sorted({bytes(each[:length]) for each in whole for length in range(1, 5)})
    # At the very end of the buffer too, where looking for the rest of a character would overrun.
    texts += [text.rjust(64, b"a") for text in texts]
    bundles = [build([(b"x", 16, [len(text)], text)]) for text in texts]
    assert 0 < count_accepted(codec, bundles) < len(bundles)


def test_it_names_each_defect_as_python_does(codec):
    for bundle, defect in DEFECTS:
        words = "too large to index" if defect.startswith("takes") else defect  # C has no 2^64
        assert re.match(f"!.*{words}", codec("decode", [bundle])[0].decode())


def test_building_a_bundle(codec):
    sound, *refusals = codec("build")
    numbers = np.arange(6, dtype=np.int32).reshape(2, 3)
    content = {"z": "café", "numbers": numbers, "a scalar": -0.5, "flags": [True, False]}
    assert sound == encode(content)
    causes = ["already", "1 to 55", "UTF-8 at byte 1", "rank 7", "negative", "too large", "4096"]
    for cause, refusal in zip(causes, refusals, strict=True):
        assert re.match(f"!entry .*{cause}", refusal.decode())


@pytest.mark.parametrize(
    ("content", "destination", "complaint"),
    [
        (None, "copy", "source: No such file"),
        (b"", "copy", "source: truncated"),
        (GOOD + b"\0", "copy", "source: bytes after the end"),
        (GOOD, "absent/copy", "absent/copy: cannot write"),
    ],
    ids=["missing", "empty", "long", "unwritable"],
)
def test_a_failed_copy_keeps_the_old_file(
    tools, program, tmp_path, content, destination, complaint
):
    if content is not None:
        (tmp_path / "source").write_bytes(content)
    (tmp_path / "copy").write_text("old")
    done = tools.run(program, "copy", tmp_path / "source", tmp_path / destination, check=False)
    assert done.returncode == 3
    assert complaint in done.stderr
    assert (tmp_path / "copy").read_text() == "old"


def test_load_and_save(tools, program, tmp_path):
    (tmp_path / "source").write_bytes(GOOD)
    tools.run(program, "copy", tmp_path / "source", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == GOOD


def assert_converts(answer, values, dtype):
    with np.errstate(all="ignore"):
        expected, found = values.astype(dtype), np.frombuffer(answer, dtype)
        is_nan = np.isnan(expected)
        assert np.array_equal(np.isnan(found), is_nan)
    assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_widening_every_16_bit_real(codec):
    bits = np.arange(2**16, dtype=np.uint16)
    half, brain = codec("widen", [bits.tobytes()])
    assert_converts(half, bits.view(np.float16), np.float32)
    assert_converts(brain, bits.view(ml_dtypes.bfloat16), np.float32)


def test_narrowing_around_every_tie(codec):
    # Each tie of either type is a float32 whose low 12 bits are 0.
    ties = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    half, brain = codec("narrow", [values.tobytes()])
    assert_converts(half, values, np.float16)
    assert_converts(brain, values, ml_dtypes.bfloat16)
