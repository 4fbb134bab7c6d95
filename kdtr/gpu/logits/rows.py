"""Rows of logits, cut into spans as `rows.cuh` reads them."""

import numpy as np

from kdtr.gpu.runtime.arrays import ArrayView
from kdtr.gpu.runtime.launch import c_struct, filled
from kdtr.spec.limits import MAX_VOCABULARY, MAX_WIDTH
from kdtr.spec.values import integer

SPAN_SIZE = 1024
MOST_SHIFT = 7
SUMMARY_BYTES = 8
GROUP_TOPS_BYTES = 64  # of one span
TABLE_ENTRY_BYTES = 8  # a log-prob and an id, between `draft_tree`'s stages
SCAN_THREADS = 128

LOGITS = c_struct(
    "Logits",
    {
        "data": np.uint64,
        "request_stride row_stride": np.int64,
        "rows total_rows vocabulary spans": np.int32,
    },
)


def _spans(vocabulary: int) -> int:
    vocabulary = integer("the vocabulary V", vocabulary, 1, MAX_VOCABULARY)
    return -(-(vocabulary + MOST_SHIFT) // SPAN_SIZE)


def logits_workspace_size(rows: int, vocabulary: int) -> int:
    """The bytes of `workspace=` that serve any op that reads logits.

    `rows` counts the rows of logits in the whole batch.
    """
    scan = _spans(vocabulary) * (GROUP_TOPS_BYTES + SUMMARY_BYTES)
    return integer("rows", rows, 0) * (scan + TABLE_ENTRY_BYTES * min(vocabulary, MAX_WIDTH))


class Rows:
    def __init__(self, logits: ArrayView) -> None:
        batch, rows, vocabulary = logits.shape
        spans = _spans(vocabulary)
        self.logits = logits
        self.row_spans = spans
        self.count = batch * rows
        self.spans = integer("the logits' size in blocks of 1,024", self.count * spans, 0)
        self.scan_grid = (-(-self.spans * 32 // SCAN_THREADS),)  # a warp for each span
        self.struct = filled(
            LOGITS,
            data=logits.pointer,
            request_stride=logits.strides[0] // logits.itemsize,
            row_stride=logits.strides[1] // logits.itemsize,
            rows=rows,
            total_rows=self.count,
            vocabulary=vocabulary,
            spans=spans,
        )
        self._address = self.struct["data"]

    def move_to(self, logits: ArrayView) -> bool:
        """Point the launches that have these rows at `logits`, if those are laid out alike."""
        if logits.layout != self.logits.layout or logits.pointer % logits.itemsize:
            return False
        self.logits, self._address[0] = logits, logits.pointer
        return True
