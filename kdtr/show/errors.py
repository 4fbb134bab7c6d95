"""Where along its axes an output is off. It needs only the op's spec, so it serves any op."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdtr.fixtures.compare import Array, differing_bytes, differing_numbers, excess, unpadded_slots
from kdtr.fixtures.op import Arrays, Golden
from kdtr.show.text import number, ranges
from kdtr.spec import Field, OpSpec, Role


@dataclass(frozen=True)
class Errors:
    """One output beside the golden's. All arrays have the output's shape."""

    spec: OpSpec
    field: Field
    got: Array
    want: Array
    bounds: Array | None
    # Each error as a multiple of its tolerance, or 0 and infinity if there is none. 0 in padding.
    ratios: Array

    @property
    def axes(self) -> list[str]:
        return self.field.axes.split()

    def worst(self, axes: list[str], request: int) -> Array:
        """The largest ratio at each index of `axes`: in one request, unless they span the batch."""
        ratios = self.ratios if self.spec.batch in axes else self._of(request)
        others = tuple(i for i, axis in enumerate(self.axes) if axis not in axes)
        return np.asarray(ratios.max(axis=others, initial=0))

    def requests(self) -> set[int]:
        """Those that are off. An output that they all share names none."""
        if self.spec.batch not in self.axes:
            return set()
        return set(np.flatnonzero(self.worst([self.spec.batch], 0) > 1).tolist())

    def nodes(self, request: int) -> set[int]:
        """The request's nodes that are off, if this output has a row for each node."""
        if self.field.length != "num_nodes":
            return set()
        worst = self.worst([self.spec.slot_axis(self.field)], request)
        return set(np.flatnonzero(worst > 1).tolist())

    def describe(self, request: int) -> Iterator[str]:
        """The request's worst value, and on each axis the indices at which any value is off."""
        ratios = self._of(request)
        if not (count := int(np.count_nonzero(ratios > 1))):
            return
        at = [int(i) for i in np.unravel_index(ratios.argmax(), ratios.shape)]
        if (batch := self.spec.batch_axis(self.field)) is not None:
            at[batch] = request
        index = tuple(at)
        line = f"{self.field.name}{at or ''} is {self._value(self.got[index])}"
        line += f", expected {self._value(self.want[index])}"
        if self.bounds is None:
            yield line + f"; the first of {count:,} that differ" * (count > 1)
        else:
            line += f" within {self.bounds[index]:.3g}"
            yield line + f"; the worst of {count:,} out of tolerance" * (count > 1)
        for axis in (each for each in self.axes if each != self.spec.batch and count > 1):
            is_off = self.worst([axis], request) > 1
            where = "all" if is_off.all() else f"{ranges(np.flatnonzero(is_off))} of"
            yield f"  along {axis}: {where} {len(is_off):,}"

    def _of(self, request: int) -> Array:
        batch = self.spec.batch_axis(self.field)
        return self.ratios if batch is None else self.ratios.take([request], batch)

    def _value(self, value: Any) -> str:
        if self.field.role is Role.BYTES:  # two NaNs print alike
            return f"{number(value)} ({np.asarray(value).view(f'u{value.itemsize}'):#x})"
        return number(value if self.bounds is None else np.float32(value))


def errors_of(golden: Golden, outputs: Arrays, field: Field) -> Errors:
    """`outputs` must have gone through `conformed`."""
    field, spec = field.settled(golden.inputs), golden.op.spec
    got, want = outputs[field.name], golden.outputs[field.name]
    bounds = golden.tolerances.get(field.name)
    if bounds is None:
        differing = differing_bytes if field.role is Role.BYTES else differing_numbers
        ratios = np.where(differing(got, want), np.float32(np.inf), np.float32(0))
    else:
        # A pool's unused rows may hold NaN, which they must keep.
        ratios = np.where(differing_numbers(got, want), excess(got, want, bounds), 0)
    if (real := unpadded_slots(golden, field, golden.inputs | golden.outputs)) is not None:
        spec.by_request(field, ratios)[~real] = 0
    return Errors(spec, field, got, want, bounds, ratios)
