// An engine's page table, whose rows may be strided and may outnumber the requests.
#pragma once

#include "runtime/common.cuh"

// Filled by the launcher, so the layout must match its declaration in Python.
struct PageTable {
  INTS(page_table);
  INTS(request_rows);  // null if request i has row i
  i64 row_stride;      // in entries
  int rows;

  using Entry = decltype(page_table)::Loaded;

  __device__ int row(int request) const {
    return request_rows ? clamp(request_rows[request], 0, rows - 1) : request;
  }

  __device__ Entry page(int row, int index) const {
    return page_table.load(row * row_stride + index);
  }
};
