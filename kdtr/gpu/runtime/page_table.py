"""A call's page table, as `page_table.cuh` reads it."""

import numpy as np

from kdtr.gpu.runtime.launch import Struct, c_struct
from kdtr.gpu.runtime.plan import Plan
from kdtr.spec.values import integer

PAGE_TABLE = c_struct(
    "PageTable", {"page_table request_rows": np.uint64, "row_stride": np.int64, "rows": np.int32}
)


def page_table(plan: Plan) -> Struct:
    table = plan["page_table"]
    return plan.struct(
        PAGE_TABLE,
        request_rows=plan.address("request_rows"),
        row_stride=table.strides[0] // table.itemsize,
        rows=integer("the page table's row count", table.shape[0]),
    )
