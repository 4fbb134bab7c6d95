"""The host's half of `rows.cuh`."""

from typing import Any

import numpy as np

from kdtr.arguments import MAX_VOCABULARY, integer
from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import REAL_TYPES, DeviceArray, require_rows, require_type
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan

SPAN_SIZE = 1024
MOST_SHIFT = 7
SUMMARY_BYTES = 8
GROUP_TOPS_BYTES = 64  # of one span
SCAN_WARPS = 4

LOGITS = np.dtype(
    [
        ("data", np.uint64),
        *((name, np.int64) for name in ("request_stride", "row_stride")),
        *((name, np.int32) for name in ("rows", "total_rows", "vocabulary", "spans")),
    ]
)


def _spans(vocabulary: int) -> int:
    vocabulary = integer("the vocabulary V", vocabulary, 1, MAX_VOCABULARY)
    return -(-(vocabulary + MOST_SHIFT) // SPAN_SIZE)


def logits_workspace_size(rows: int, vocabulary: int) -> int:
    """The bytes of `workspace=` that serve `draft_topk` and `target_pick`.

    `rows` counts the rows of logits in the whole batch.
    """
    return integer("rows", rows, 0) * _spans(vocabulary) * (GROUP_TOPS_BYTES + SUMMARY_BYTES)


class Rows:
    """Logits of a given shape. Where they are, and their type, may be settled later."""

    def __init__(self, batch: int, rows: int, vocabulary: int) -> None:
        spans = _spans(vocabulary)
        self.shape = batch, rows, vocabulary
        self.dtype = REAL_TYPES[0]
        self.count = batch * rows
        self.spans = integer("the logits' size in blocks of 1,024", self.count * spans, 0)
        self.packed = np.array([(0, 0, 0, rows, self.count, vocabulary, spans)], LOGITS)
        self._place = self.packed.view(np.int64)[:3]

    def point_at(self, name: str, logits: DeviceArray) -> None:
        """Launches that were planned with these rows will read `logits`."""
        require_type(name, logits, REAL_TYPES)
        if logits.shape != self.shape:
            raise InputError(
                f"{name} has shape {list(logits.shape)}, but should be {list(self.shape)}"
            )
        require_rows(name, logits, strided=True)
        request_stride, row_stride, _ = logits.strides
        size = logits.itemsize
        self._place[:] = logits.pointer, request_stride // size, row_stride // size
        self.dtype = logits.dtype

    def move_to(self, address: int) -> None:
        """The same, for logits that are laid out as the last ones were."""
        self._place[0] = address

    def scan(self, kernel: Kernel, *arguments: Any) -> Launch:
        """A launch with a warp for each span."""
        blocks = -(-self.spans // SCAN_WARPS)
        return Launch(kernel, (blocks,), 32 * SCAN_WARPS, (self.packed, *arguments))


def given_rows(plan: Plan, axes: str) -> Rows:
    """The rows of the argument `logits`."""
    logits = plan.input("logits", plan.dtype("logits", REAL_TYPES), axes, strided=True)
    rows = Rows(*logits.shape)
    rows.point_at("logits", logits)
    return rows
