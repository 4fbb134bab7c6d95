// Rows of logits, as the top-k and pick kernels read them.
//
// A row may start at any element, so it is laid on a grid of aligned 16-byte vectors: token t is at
// place t + shift. A warp reads one span of 1,024 places, with all its loads in flight at once.
// Defined by the launcher: ELEMENT, the logits' type.
#pragma once

#include "runtime/ptx/ptx.cuh"
#include "runtime/warp.cuh"

using Element = ELEMENT;

[[maybe_unused]] constexpr int kRunSize = 8;  // neighbouring places that one lane holds
[[maybe_unused]] constexpr int kLaneRuns = 4;
[[maybe_unused]] constexpr int kSpanSize = kLaneRuns * kWarpSize * kRunSize;
[[maybe_unused]] constexpr int kGroupSize = 64;  // places that share one stored maximum, for top-k

// Mirrors LOGITS in rows.py. Strides are in elements.
struct Logits {
  const Element* data;
  i64 request_stride, row_stride;
  int rows;  // of one request
  int total_rows;
  int vocabulary;
  int spans;  // enough for a row at any shift
};

// What is left of a span once it has been read.
struct alignas(8) Summary {
  float top;
  union {
    float weight;  // the sum of exp2((logit - top) * sharpness)
    int token;     // or, for a greedy pick, the first with that logit
  };
};

struct Row {
  static constexpr int kVectorSize = Vector<Element>::kSize;

  const Element* data;
  int vocabulary, shift;

  __device__ Row(const Logits& logits, int index)
      : data(logits.data + index / logits.rows * logits.request_stride +
             index % logits.rows * logits.row_stride),
        vocabulary(logits.vocabulary),
        shift(reinterpret_cast<u64>(data) / sizeof(Element) % kVectorSize) {}

  // -inf beyond either end of the row.
  __device__ float at(int token) const {
    return in_range(token, vocabulary) ? to_float(data[token]) : -infinity();
  }

  // Runs of tokens, `step` apart. `first` must be at the start of a vector.
  template <int kRuns>
  __device__ void load(int first, int step, float (&runs)[kRuns][kRunSize]) const {
    if (first >= 0 && first + (kRuns - 1) * step + kRunSize <= vocabulary) {
#pragma unroll
      for (int i = 0; i < kRuns * kRunSize; i += kVectorSize) {
        const int run = i / kRunSize, offset = i % kRunSize;
        const auto vector = load_vector(data + first + run * step + offset);
#pragma unroll
        for (int j = 0; j < kVectorSize; ++j) runs[run][offset + j] = to_float(vector.at[j]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRuns * kRunSize; ++i) {
        runs[i / kRunSize][i % kRunSize] = at(first + i / kRunSize * step + i % kRunSize);
      }
    }
  }
};

// 0 for -inf and NaN, whatever `top` is.
__device__ inline float weight_of(float logit, float top, float sharpness) {
  return fmaxf(fast_exp2((logit - top) * sharpness), 0.0f);
}

// A lane's part of a span. NaN never counts as a maximum.
struct Span {
  static constexpr int kStep = kWarpSize * kRunSize;

  int first;
  float runs[kLaneRuns][kRunSize];
  float run_top[kLaneRuns];
  float top;  // of the whole span

  __device__ Span(const Row& row, int index)
      : first(index * kSpanSize + lane_index() * kRunSize - row.shift), top(-infinity()) {
    row.load(first, kStep, runs);
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      run_top[run] = -infinity();
#pragma unroll
      for (float logit : runs[run]) run_top[run] = exact_max(run_top[run], logit);
      top = exact_max(top, run_top[run]);
    }
    top = warp_max(top);
  }

  __device__ float weight(float sharpness) const {
    float sums[kLaneRuns] = {};
#pragma unroll
    for (int i = 0; i < kLaneRuns * kRunSize; ++i) {
      sums[i % kLaneRuns] += weight_of(runs[i / kRunSize][i % kRunSize], top, sharpness);
    }
    return warp_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
};

// The index of this warp in the grid.
__device__ inline u32 grid_warp() {
  return blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
}

// A row's highest logit and its weight relative to that, from its spans'. For a whole warp.
__device__ inline Summary combine(const Summary* spans, int count, float sharpness) {
  float top = -infinity(), weight = 0.0f;
#pragma unroll 8
  for (int i = lane_index(); i < count; i += kWarpSize) top = fmaxf(top, spans[i].top);
  top = warp_max(top);
#pragma unroll 8
  for (int i = lane_index(); i < count; i += kWarpSize) {
    weight += spans[i].weight * weight_of(spans[i].top, top, sharpness);
  }
  return {top, {warp_sum(weight)}};
}
