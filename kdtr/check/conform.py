"""Brings a target's reply to the op's types and shapes, and has the op's judge grade it."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.check.targets.base import Reply, TargetError
from kdtr.fixtures.coerce import cast, describe_misfit, packed, refuse_bits
from kdtr.fixtures.op import Arrays, Golden, check_shape
from kdtr.fixtures.verdict import Verdict
from kdtr.spec import Field, Role
from kdtr.spec.values import to_numpy

_JUNK = 0x7F  # as every byte of a value, it makes no plausible token, index or mask
_NONE = np.empty(0, np.intp)


@dataclass(frozen=True)
class _Output:
    """One output, some of whose values may not fit its type.

    Such a misfit is harmless in padding, and only the judge knows where padding is. So the judge
    runs twice, with different junk for the misfits. If the verdict changes, one of them counts.
    """

    field: Field
    given: NDArray[Any]
    converted: NDArray[Any]
    misfits: NDArray[np.intp]  # flat indices

    def with_junk(self, changed: int = 0) -> NDArray[Any]:
        """The first `changed` misfits get the other junk."""
        if not self.misfits.size:
            return self.converted
        array = self.converted.copy()
        if array.dtype.kind in "iub":
            junk = np.full(array.itemsize, _JUNK, np.uint8).view(array.dtype)[0]
            array.flat[self.misfits], array.flat[self.misfits[:changed]] = junk, ~junk
        else:
            array.flat[self.misfits], array.flat[self.misfits[:changed]] = np.nan, np.inf
        return array


def judge_reply(golden: Golden, reply: Reply, builtin: bool) -> tuple[Verdict, Arrays]:
    """The verdict, and the outputs as the judge saw them. Raises if they cannot be judged.

    The built-in kernels must give every output, padding included.
    """
    fields = golden.op.outputs
    absent = [field.name for field in fields if field.name not in reply]
    if missing := absent if builtin else golden.op.missing_from(reply):
        raise TargetError(f"did not return {', '.join(missing)}")
    given = [_convert(golden, field, reply[field.name]) for field in fields if field.name in reply]
    outputs = {each.field.name: each.with_junk() for each in given}
    verdict = golden.op.judge(golden, outputs, builtin)

    for output in given:

        def matters(misfit: int, output: _Output = output) -> bool:
            other = outputs | {output.field.name: output.with_junk(misfit + 1)}
            return golden.op.judge(golden, other, builtin) != verdict

        if (count := output.misfits.size) and matters(count - 1):
            at = output.misfits[bisect_left(range(count - 1), True, key=matters)]
            raise TargetError(describe_misfit(output.field, output.given, at, is_answer=True))
    return verdict, outputs


def _convert(golden: Golden, field: Field, value: object) -> _Output:
    field, shape = field.settled(golden.inputs), golden.outputs[field.name].shape
    array = packed(field, to_numpy(field.name, value), shape)
    check_shape(field.name, array, field, shape)
    refuse_bits(field, array)
    is_approximate = field.role is Role.APPROXIMATE and array.dtype != np.bool_  # `cast` refuses it
    # An output that changes in place may be a whole pool, and the bytes of its other rows count.
    if array.dtype == field.dtype and (field.name in golden.inputs or not is_approximate):
        return _Output(field, array, array, _NONE)
    if is_approximate:  # a tolerance judges the value as it came, so it need not fit the op's type
        with np.errstate(all="ignore"):
            return _Output(field, array, array.astype(np.float64, copy=False), _NONE)
    converted, misfits = cast(field, array)
    return _Output(field, array, converted, np.flatnonzero(misfits))
