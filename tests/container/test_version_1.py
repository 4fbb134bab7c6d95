"""Every release must open the bundles in fixtures/v1. Never regenerate them."""

from pathlib import Path

import pytest

import kdtr
from kdtr.container import encode

FOLDER = Path(__file__).parents[2] / "fixtures" / "v1"
INF = float("inf")

CONTENTS = {
    "no-entries": {},
    "types": {
        "bool": ("bool", (2,), [False, True]),
        "u8": ("uint8", (2,), [1, 255]),
        "i8": ("int8", (2,), [-128, 127]),
        "u16": ("uint16", (2,), [1, 65535]),
        "i16": ("int16", (2,), [-32768, 32767]),
        "u32": ("uint32", (2,), [1, 2**32 - 1]),
        "i32": ("int32", (2,), [-(2**31), 2**31 - 1]),
        "u64": ("uint64", (2,), [1, 2**64 - 1]),
        "i64": ("int64", (2,), [-(2**63), 2**63 - 1]),
        "f16": ("float16", (2,), [-1.5, 65504.0]),
        "bf16": ("bfloat16", (2,), [-1.5, 2.0**127]),
        "f32": ("float32", (2,), [-INF, 2.0**-149]),
        "f64": ("float64", (2,), [0.1, 5e-324]),
        "e4m3fn": ("float8_e4m3fn", (2,), [-1.5, 448.0]),
        "e5m2": ("float8_e5m2", (2,), [-1.5, 57344.0]),
        "text": "naïve \N{DECIDUOUS TREE}",
    },
    "shapes": {
        "rank 0": ("int32", (), 7),
        "rank 6": ("uint8", (1, 2, 1, 1, 1, 2), [[[[[[1, 2]]]], [[[[3, 4]]]]]]),
        "empty": ("float32", (2, 0, 3), [[], []]),
        "empty text": "",
        "unpadded": ("int64", (8,), [0, 1, 2, 3, 4, 5, 6, 7]),
        "~" * 55: "the longest name",
    },
    "tree-build": {
        "in/top_log_probs": ("float32", (1, 2, 2), [[[-0.5, -1.0], [-0.5, -2.0]]]),
        "in/top_token_ids": ("int32", (1, 2, 2), [[[10, 11], [20, 21]]]),
        "in/root_token": ("int32", (1,), [5]),
        "in/budget": ("int32", (), 3),
        "out/num_nodes": ("int32", (1,), [4]),
        "out/tokens": ("int32", (1, 4), [[5, 10, 20, 11]]),
        "out/parents": ("int32", (1, 4), [[-1, 0, 1, 0]]),
        "out/depths": ("int32", (1, 4), [[0, 1, 2, 1]]),
        "out/scores": ("float64", (1, 4), [[0.0, -0.5, -1.0, -1.0]]),
        "out/next_token": ("int32", (1, 4), [[1, 2, -1, -1]]),
        "out/next_sibling": ("int32", (1, 4), [[-1, 3, -1, -1]]),
        "out/visibility": ("uint32", (1, 4, 1), [[[0b1], [0b11], [0b111], [0b1001]]]),
        "meta/op": "tree_build",
        "meta/case": "tree-build",
        "meta/about": "A child ties with its parent's sibling and must come first.",
    },
}


def literal(value):
    return value if isinstance(value, str) else (value.dtype.name, value.shape, value.tolist())


@pytest.mark.parametrize("stem", sorted({*CONTENTS, *(p.stem for p in FOLDER.glob("*.kdtr"))}))
def test_the_bundle_holds_these_values(stem):
    path = FOLDER / f"{stem}.kdtr"
    bundle = kdtr.load(path)
    assert {name: literal(value) for name, value in bundle.items()} == CONTENTS[stem]
    assert encode(bundle) == path.read_bytes()
