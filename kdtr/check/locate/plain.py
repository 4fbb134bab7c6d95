"""Prints a shrunk case briefly."""

import hashlib
from collections.abc import Iterator
from itertools import islice

import numpy as np

from kdtr.check.locate.declared import sizes_of
from kdtr.check.matching import unlike
from kdtr.check.runner import Attempt
from kdtr.container import encode
from kdtr.fixtures.compare import Array
from kdtr.fixtures.op import Golden

_MOST_ELEMENTS = 36  # of an array that is printed
_MOST_OUTPUTS = 3


def digest(golden: Golden) -> str:
    """For a name under which saving the case replaces no other."""
    return hashlib.sha256(encode(golden.inputs)).hexdigest()[:8]


def is_brief(golden: Golden) -> bool:
    """Whether all of its inputs would be printed."""
    return all(array.size <= _MOST_ELEMENTS for array in golden.inputs.values())


def describe_plain(made: Attempt) -> str:
    """Its sizes, its fault, its inputs, and the outputs that differ."""
    golden, sizes = made.golden, sizes_of(made.golden.op.spec, made.golden.inputs)
    axes = ", ".join(f"{name}={size}" for name, size in sizes.items() if name not in golden.inputs)
    lines = [f"with {axes}: {made.result.detail.partition(chr(10))[0]}"]
    large = [name for name, array in golden.inputs.items() if array.size > _MOST_ELEMENTS]
    lines += [f"  {n} = {_brief(array)}" for n, array in golden.inputs.items() if n not in large]
    lines += [f"  too large to print: {', '.join(large)}"] * bool(large)
    return "\n".join([*lines, *islice(_differences(made), 2 * _MOST_OUTPUTS)])


def _differences(made: Attempt) -> Iterator[str]:
    golden, outputs = made.golden, made.outputs or {}
    for field in golden.op.outputs if not golden.op.chance else ():
        got, want = outputs.get(field.name), golden.outputs[field.name]
        if (
            got is not None
            and got.size <= _MOST_ELEMENTS
            and unlike(golden, field, got, want).any()
        ):
            yield f"  expected {field.name} = {_brief(want)}"
            yield f"  returned {field.name} = {_brief(got)}"


def _brief(array: Array) -> str:
    """Five digits are enough to work by hand. The saved golden has them all."""
    is_whole = array.dtype.kind in "biu"
    text = np.array2string(
        array if is_whole else array.astype(np.float64),
        separator=", ",
        formatter={"int": str, "float": "{:.5g}".format},
    )
    is_plain = array.dtype.name in ("float32", "float64", "int32", "uint32", "bool")
    return " ".join(text.split()) + f" ({array.dtype.name})" * (not is_plain)
