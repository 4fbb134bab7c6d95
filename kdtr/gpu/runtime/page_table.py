"""A call's page table, as `page_table.cuh` reads it."""

from typing import Any

import numpy as np

from kdtr.gpu.runtime.launch import c_struct
from kdtr.gpu.runtime.plan import Plan
from kdtr.spec.values import integer

PAGE_TABLE = c_struct(
    "PageTable", {"entries request_rows": np.uint64, "row_stride": np.int64, "rows": np.int32}
)


def page_table(plan: Plan) -> tuple[Any, ...]:
    """The members of `PAGE_TABLE`."""
    table = plan["page_table"]
    request_rows = plan.parameters("request_rows") if "request_rows" in plan.values else (0,)
    rows = integer("the page table's row count", table.shape[0])
    return *plan.parameters("page_table"), *request_rows, table.strides[0] // table.itemsize, rows
