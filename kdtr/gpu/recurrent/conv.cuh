// What the convolution's two kernels share. A thread owns WIDTH neighbouring channels.
// Defined by the launcher: TYPE; TAPS; WIDTH, which is 16 bytes' worth if every row allows it, and
// otherwise 1.
#pragma once

#include "recurrent/trees.cuh"
#include "runtime/ptx/ptx.cuh"

using T = TYPE;
constexpr int kHistory = TAPS - 1;

// The launcher fills these two, so their layouts must match its declarations in Python.
struct ConvLayer {
  T* conv_state;
  const T* x;
};

struct ConvShape {
  i64 conv_state[3], x[2];  // strides in elements
  int nodes, channels, slots;
};

// A thread's channels of one row, as raw bits: the compiler would split a copy of 16-bit members.
#if WIDTH == 1
using Row = T;
#else
using Row = uint4;
#endif

__device__ inline Row load_row(const T* from) { return *reinterpret_cast<const Row*>(from); }
__device__ inline void store_row(T* to, Row row) { *reinterpret_cast<Row*>(to) = row; }

// Reads the bytes of `from` as a [kRows, kColumns] matrix, and writes its transpose.
template <int kRows, int kColumns, int kCount>
__device__ inline void transpose(const Row (&from)[kCount], Row (&to)[kCount]) {
  T before[kRows][kColumns], after[kColumns][kRows];
  static_assert(sizeof before == sizeof from);
  memcpy(before, from, sizeof before);
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i)
    after[i % kColumns][i / kColumns] = before[i / kColumns][i % kColumns];
  memcpy(to, after, sizeof after);
}

// The inputs before the root, oldest first. With a WIDTH above 1 the pool is either packed, with
// one channel's history right after another's, or transposed, with contiguous channels.
struct History {
  Row rows[kHistory];

  __device__ static bool is_packed(const ConvShape& shape) {
    return WIDTH > 1 && shape.conv_state[1] != 1;
  }

  __device__ static i64 step(const ConvShape& shape) {
    return is_packed(shape) ? WIDTH : shape.conv_state[2];
  }

  __device__ void load(const T* from, const ConvShape& shape) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) rows[i] = load_row(from + i * step(shape));
    if (is_packed(shape)) transpose<WIDTH, kHistory>(rows, rows);
  }

  // Row -1 is the newest. Selects, since a run-time index would put the rows in local memory.
  __device__ Row before_root(int index) const {
    Row row = rows[0];
#pragma unroll
    for (int i = 1; i < kHistory; ++i)
      if (index == i - kHistory) row = rows[i];
    return row;
  }
};
