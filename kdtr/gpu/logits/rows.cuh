// Rows of logits, as the top-k and pick kernels read them.
//
// A row may start at any element, but 16-byte loads must be aligned. So a row is indexed from the
// aligned address at or before its start, and token t is at offset t + shift. A span is 1,024
// consecutive offsets. One warp reads it, with all its loads in flight at once.
// Defined by the launcher: ELEMENT, the logits' type.
#pragma once

#include "runtime/warp.cuh"

using Element = ELEMENT;

[[maybe_unused]] constexpr int kRunSize = 8;  // a run is this many consecutive logits in one lane
[[maybe_unused]] constexpr int kLaneRuns = 4;
[[maybe_unused]] constexpr int kSpanSize = kLaneRuns * kWarpSize * kRunSize;

// For top-k, a span stores the maxima of its groups of logits, in 64 bytes of some type.
template <typename Maximum>
constexpr int kSpanGroups = 64 / sizeof(Maximum);
template <typename Maximum>
constexpr int kGroupSize = kSpanSize / kSpanGroups<Maximum>;

// Filled by the launcher, so the layout must match its declaration in Python. Strides are in
// elements.
struct Logits {
  const Element* data;
  i64 request_stride, row_stride;
  int rows;  // of one request
  int total_rows;
  int vocabulary;
  int spans;  // enough for a row at any shift
};

// What the scan kernel stores for each span, and what `combine` reduces them to for a row.
struct alignas(8) SoftmaxStats {
  float max_logit;
  union {
    float exp_sum;  // the sum of exp2((logit - max_logit) * scale)
    int argmax;     // or, for a greedy pick, the first token with that logit
  };
};

template <typename T>
__device__ inline float widened(const Vector<T>& vector, int index) {
  return to_float(vector.at[index]);
}

// One instruction for either half of a word, where the compiler would spend two on the upper.
__device__ inline float widened(const Vector<bfloat16>& vector, int index) {
  u32 pair;
  memcpy(&pair, vector.at + index / 2 * 2, sizeof pair);
  return __uint_as_float(index % 2 ? pair & 0xffff0000u : pair << 16);
}

struct LogitRow {
  static constexpr int kVectorSize = Vector<Element>::kSize;

  const Element* data;
  int vocabulary, shift;

  __device__ LogitRow(const Logits& logits, int index)
      : data(logits.data + index / logits.rows * logits.request_stride +
             index % logits.rows * logits.row_stride),
        vocabulary(logits.vocabulary),
        shift(reinterpret_cast<u64>(data) / sizeof(Element) % kVectorSize) {}

  // -inf beyond either end of the row.
  __device__ float at(int token) const {
    return in_range(token, vocabulary) ? to_float(data[token]) : -infinity();
  }

  // Loads runs of tokens that start `step` apart. Token `first` must be 16-byte aligned.
  template <int kRuns>
  __device__ void load(int first, int step, float (&runs)[kRuns][kRunSize]) const {
    if (first >= 0 && first + (kRuns - 1) * step + kRunSize <= vocabulary) {
#pragma unroll
      for (int i = 0; i < kRuns * kRunSize; i += kVectorSize) {
        const int run = i / kRunSize, offset = i % kRunSize;
        const auto vector = load_vector(data + first + run * step + offset);
#pragma unroll
        for (int j = 0; j < kVectorSize; ++j) runs[run][offset + j] = widened(vector, j);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRuns * kRunSize; ++i)
        runs[i / kRunSize][i % kRunSize] = at(first + i / kRunSize * step + i % kRunSize);
    }
  }
};

// A logit's unnormalised probability, with `scale` = log2(e) / temperature.
// It is 0 for -inf and NaN, whatever `max_logit` is.
__device__ inline float exp_weight(float logit, float max_logit, float scale) {
  return fmaxf(fast_exp2((logit - max_logit) * scale), 0.0f);
}

// A lane's part of a span. NaN never counts as a maximum.
struct Span {
  static constexpr int kStep = kWarpSize * kRunSize;

  int first;
  float runs[kLaneRuns][kRunSize];
  float run_max[kLaneRuns];
  float max_logit;  // of the whole span

  template <typename Row>
  __device__ Span(const Row& row, int index)
      : first(index * kSpanSize + lane_index() * kRunSize - row.shift), max_logit(-infinity()) {
    row.load(first, kStep, runs);
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      run_max[run] = -infinity();
#pragma unroll
      for (float logit : runs[run]) run_max[run] = max_no_ftz(run_max[run], logit);
      max_logit = max_no_ftz(max_logit, run_max[run]);
    }
    max_logit = warp_max(max_logit);
  }

  // `maxima` has those of all spans' groups, of which this is span `index`.
  template <typename Maximum>
  __device__ void store_group_maxima(Maximum* maxima, i64 index) const {
    constexpr int kGroupLanes = kGroupSize<Maximum> / kRunSize;
    constexpr int kRunGroups = kWarpSize / kGroupLanes;
    maxima += index * kSpanGroups<Maximum> + lane_index() / kGroupLanes;
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      const float group_max = warp_max<kGroupLanes>(run_max[run]);
      if (lane_index() % kGroupLanes == 0)
        maxima[run * kRunGroups] = from_float<Maximum>(group_max);
    }
  }

  __device__ float exp_sum(float scale) const {
    float sums[kLaneRuns] = {};
#pragma unroll
    for (int i = 0; i < kLaneRuns * kRunSize; ++i)
      sums[i % kLaneRuns] += exp_weight(runs[i / kRunSize][i % kRunSize], max_logit, scale);
    return warp_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
};

// The index of this warp in the grid.
__device__ inline u32 grid_warp() {
  return blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
}

// The row that this warp of a scan kernel reads. Spare warps at the grid's end get the last.
__device__ inline int scanned_row(const Logits& logits) {
  return min(grid_warp() / logits.spans, u32(logits.total_rows - 1));
}

// The test of the row's address never holds. It makes the compiler work the address out before
// `pdl_wait`, while the previous kernel still runs.
__device__ inline bool is_spare(const Logits& logits, const LogitRow& row) {
  return grid_warp() / logits.spans >= logits.total_rows || !row.data;
}

// Reduces the spans' statistics to the row max and row sum. Called by a whole warp.
__device__ inline SoftmaxStats combine(const SoftmaxStats* spans, int count, float scale) {
  float max_logit = -infinity(), exp_sum = 0.0f;
#pragma unroll 8
  for (int i = lane_index(); i < count; i += kWarpSize)
    max_logit = max_no_ftz(max_logit, spans[i].max_logit);
  max_logit = warp_max(max_logit);
#pragma unroll 8
  for (int i = lane_index(); i < count; i += kWarpSize)
    exp_sum += spans[i].exp_sum * exp_weight(spans[i].max_logit, max_logit, scale);
  return {max_logit, {warp_sum(exp_sum)}};
}
