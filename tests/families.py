"""The family of each op and each test, so that `pytest -m attention` runs one family's tests."""

import re

from kdtr.fixtures.registry import OPS

# An op's family is the part of `kdtr.fixtures` that has its parameters.
FAMILY_OF = {name: op.params.__module__.split(".")[2] for name, op in OPS.items()}
FAMILIES = sorted(set(FAMILY_OF.values()))
_FILE_NAME = re.compile(rf"\btest((?:_(?:{'|'.join(FAMILIES)}))+)(?:_\w+)?\.py")
_KERNEL_NAME = re.compile(rf"test_nvrtc\.py::.*[\[-]({'|'.join(FAMILIES)})[_/]")


def families_of_test(test_id):
    """Those of the ops that the id names, or else those that start a file's or a kernel's name."""
    if named := {family for op, family in FAMILY_OF.items() if op in test_id}:
        return named
    starts = _FILE_NAME.findall(test_id) + _KERNEL_NAME.findall(test_id)
    return {family for start in starts for family in start.strip("_").split("_")}
