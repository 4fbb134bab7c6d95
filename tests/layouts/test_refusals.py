import inspect

import numpy as np
import pytest
from layout_scenes import call, changed, scene

from kdtr import InputError, gpu, layouts

GOOD = scene(33, [4, 2])
MASKS = ["flashinfer_mask", "sglang_full_mask", "transformers_inputs"]
WILD = np.full((2, 33), 33)
SWAPPED = GOOD | {"tree": GOOD["acceptance"], "acceptance": GOOD["tree"]}
BAD_FOR_MASKS = [
    (GOOD | {"max_prefix": 3}, r"prefix_len\[0\] is 4: it must be from 0 to 3"),
    (GOOD | {"max_prefix": -1}, "max_prefix must be from 0"),
    (GOOD | {"prefix_len": [1, -1]}, r"prefix_len\[1\] is -1"),
    (GOOD | {"window": 0}, "window must be from 1"),
    (GOOD | {"prefix_len": [1]}, r"should be \[B=2\]"),
    (changed(GOOD, "tree", num_nodes=[1, 34]), r"num_nodes\[1\] is 34"),
    (changed(GOOD, "tree", visibility=np.ones((2, 33, 1), "u4")), "W=2"),
    (changed(GOOD, "tree", visibility=np.ones((2, 33, 2), "f4")), "has type float32"),
]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        *((name, SWAPPED, "must be a result with the field") for name in layouts.__all__),
        *((name, *bad) for name in MASKS for bad in BAD_FOR_MASKS),
        ("sglang_tree", changed(GOOD, "tree", next_token=WILD), r"next_token\[0, 0\] is 33"),
        ("sglang_accept", changed(GOOD, "acceptance", accepted_path=WILD), r"path\[0, 0\] is 33"),
        ("sglang_accept", changed(GOOD, "acceptance", commit_len=[34, 0]), "commit_len"),
        ("sglang_accept", GOOD | {"width": 0}, "width must be from 1"),
        ("transformers_inputs", GOOD | {"dtype": "int32"}, "dtype is int32"),
        ("flashinfer_mask", GOOD | {"max_prefix": 2**30}, "too many for its int32 offsets"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, message):
    with pytest.raises(InputError, match=message):
        call(layouts, name, arguments)


def test_the_device_has_the_same_functions():
    def parameters(module, name):
        signature = inspect.signature(getattr(module, name))
        return [(each.name, each.kind, each.default) for each in signature.parameters.values()]

    extra = [(name, inspect.Parameter.KEYWORD_ONLY, None) for name in ("out", "stream")]
    assert gpu.layouts.__all__ == layouts.__all__
    for name in layouts.__all__:
        assert parameters(gpu.layouts, name) == parameters(layouts, name) + extra
