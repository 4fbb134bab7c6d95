"""The container's layout, written from docs/files.md alone, with no check of what it is given."""

import zlib

MAGIC = bytes.fromhex("89 4B 44 54 52 0D 0A 1A")

# Type code: numpy's name for it and the bytes an element takes. Code 16 is text.
TYPES = {
    1: ("bool", 1),
    2: ("uint8", 1),
    3: ("int8", 1),
    4: ("uint16", 2),
    5: ("int16", 2),
    6: ("uint32", 4),
    7: ("int32", 4),
    8: ("uint64", 8),
    9: ("int64", 8),
    10: ("float16", 2),
    11: ("bfloat16", 2),
    12: ("float32", 4),
    13: ("float64", 8),
    14: ("float8_e4m3fn", 1),
    15: ("float8_e5m2", 1),
}


def u32(value):
    return value.to_bytes(4, "little")


def u64(value):
    return value.to_bytes(8, "little")


def build(entries):
    """Lay out (name, type code, shape, data) entries in the order given."""
    start = 64 + 128 * len(entries)
    table = data = b""
    for name, code, shape, payload in entries:
        table += name.ljust(56, b"\0") + u32(code) + u32(len(shape))
        table += b"".join(map(u64, shape)).ljust(48, b"\0")
        table += u64(start + len(data)) + u64(len(payload))
        data += payload + bytes(-len(payload) % 64)
    header = MAGIC + u32(1) + u32(0) + u64(start + len(data)) + u32(len(entries)) + bytes(36)
    return sealed(header + table + data)


def sealed(bundle):
    """Make the CRC right."""
    return bundle[:12] + u32(zlib.crc32(bundle[16:])) + bundle[16:]


def patched(bundle, offset, new):
    """Overwrite some bytes and make the CRC right again."""
    return sealed(bundle[:offset] + new + bundle[offset + len(new) :])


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


# Each with a pattern for the message that refuses it.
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
    *[(patched(GOOD, A, name), "name") for name in [b"\0", b"a\0a", b"a\n", b"a\x80"]],
    (patched(GOOD, A, b"a" * 56), "entry 0.*1 to 55"),
    (patched(GOOD, B, b"a"), "'a'.*ascending"),
    (patched(GOOD, A, b"z"), "'b'.*ascending"),
    (patched(GOOD, A + TYPE, u32(0)), "unknown type 0"),
    (patched(GOOD, A + TYPE, u32(17)), "'a': unknown type 17"),
    (patched(GOOD, C + RANK, u32(7)), "'c': rank 7"),
    (patched(GOOD, A + SHAPE + 40, u64(1)), "'a': unused shape"),
    (patched(GOOD, A + SIZE, u64(28)), "'a': size 28.*24 bytes"),
    (patched(GOOD, B + OFFSET, u64(DATA)), "'b': offset"),
    (patched(GOOD, C + OFFSET, u64(0)), "'c': offset 0"),
    (patched(GOOD, DATA + 63, b"\1"), "'a'.*padding"),
    (patched(GOOD, DATA + 64, b"\2"), "'b'.*neither 0 nor 1"),
    (patched(build([(b"x", 2, [2**62], b"")]), A + SIZE, u64(2**62)), "past the end"),
    (build([(b"x", 2, [2**32, 2**32], b"")]), f"takes {2**64} bytes"),
    (build([(b"x", 2, [0, 2**63], b"")]), "too large to index"),
    (build([(b"x", 13, [2**30, 0, 2**30], b"")]), "too large"),
    (build([(b"x", 16, [], b"a")]), "text has rank 0"),
    (build([(b"x", 16, [1, 1], b"a")]), "text has rank 2"),
    (build([(b"x", 16, [2], b"\xc0\x80")]), "invalid UTF-8"),
    (build([(b"x", 16, [3], b"a\xc0\x80")]), "UTF-8 at byte 1"),
    (build([(b"x", 16, [3], b"\xed\xa0\x80")]), "invalid UTF-8"),
]
