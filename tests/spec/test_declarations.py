"""The references, the launchers and the decode step's two versions agree with the specs."""

import inspect
import re

import pytest

from kdtr import gpu, reference
from kdtr.fixtures.registry import OPS
from kdtr.reference.step import ReferenceStep
from kdtr.spec.step import DECODE_STEP, LATTICE_STEP, RECURRENT_COMMITS

FUNCTIONS = [
    pytest.param(getattr(module, name), op.spec, id=f"{module.__name__}.{name}")
    for name, op in OPS.items()
    for module in (reference, gpu)
]
ONLY_FOR_KERNELS = {"out", "stream", "workspace", "portable", "q_rope", "request_rows"}


@pytest.mark.parametrize(("function", "spec"), FUNCTIONS)
def test_the_signature_is_the_specs(function, spec):
    parameters = inspect.signature(function).parameters
    found = [
        (name, each.kind is each.KEYWORD_ONLY, each.default)
        for name, each in parameters.items()
        if name not in ONLY_FOR_KERNELS
    ]
    empty = inspect.Parameter.empty
    assert found == [(f.name, f.optional, f.default if f.optional else empty) for f in spec.inputs]


@pytest.mark.parametrize(("function", "spec"), FUNCTIONS)
def test_the_docstring_gives_every_shape(function, spec):
    arguments, outputs = function.__doc__.partition("Args:")[2].split("Returns:")
    for text, fields in ((arguments, spec.inputs), (outputs, spec.outputs)):
        shapes = {
            name: axes.replace(",", "")
            for names, axes in re.findall(r"^ +([\w, ]+): (?:\[(.*?)\])?", text, re.MULTILINE)
            for name in names.split(", ")
        }
        shapes = {name: axes for name, axes in shapes.items() if name not in ONLY_FOR_KERNELS}
        assert shapes == {field.name: field.axes for field in fields}


def test_the_step_takes_every_option_of_its_stages():
    assert ReferenceStep.__init__ is gpu.DecodeStep.__init__
    assert inspect.signature(gpu.DecodeStep).parameters.keys() == {
        *(field.name for spec in (DECODE_STEP, LATTICE_STEP) for field in spec.inputs),
        *(name for names in RECURRENT_COMMITS.values() for name in names.values()),
        "state_slots",
        "request_rows",
        "cache_groups",
    }
