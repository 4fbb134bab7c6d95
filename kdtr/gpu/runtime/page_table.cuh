// An engine's page table, whose rows may be strided and may outnumber the requests.
#pragma once

#include "runtime/common.cuh"

// A page table's entry as it was loaded. Nothing waits for the load until the id is asked for, so
// a kernel can read entries ahead.
struct PageEntry {
  int2 words;

  __device__ int id() const { return words.y ? -1 : words.x; }
};

// Filled by the launcher, so the layout must match its declaration in Python.
struct PageTable {
  Ints entries;
  Ints request_rows;  // null if request i has row i
  i64 row_stride;     // in entries
  int rows;

  __device__ int row(int request) const {
    return request_rows ? clamp(request_rows[request], 0, rows - 1) : request;
  }

  __device__ PageEntry page(int row, int index) const {
    return {entries.words(row * row_stride + index)};
  }
};
