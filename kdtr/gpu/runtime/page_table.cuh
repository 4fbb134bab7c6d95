// An engine's page table, whose rows may be strided and may outnumber the requests.
#pragma once

#include "runtime/common.cuh"

// Filled by the launcher, so the layout must match its declaration in Python.
struct PageTable {
  Ints entries;
  Ints request_rows;  // null if request i has row i
  i64 row_stride;     // in entries
  int rows;

  __device__ int row(int request) const {
    return request_rows ? clamp(request_rows[request], 0, rows - 1) : request;
  }

  __device__ int page(int row, int index) const { return entries[row * row_stride + index]; }
};
