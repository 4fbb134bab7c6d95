"""The container's layout, written from docs/format.md alone, with no check of what it is given."""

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
