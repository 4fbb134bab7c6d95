// One request's table of log-probs, widened to float64.
#pragma once

#include "runtime/ptx/ptx.cuh"

constexpr int kMaxDepth = 64;

// NaN and +inf become -inf, so that no score is NaN and scores have a total order.
__device__ inline double sanitize_log_prob(float value) {
  return to_double(value < infinity() ? value : -infinity());
}

struct DraftTable {
  // Only this many ranks are staged in shared memory: a whole table may not fit, and real trees
  // seldom go further. Later ranks are read from global memory.
  static constexpr int kStagedRanks = 32;
  // The extra row and column make reads one past the end safe, and the odd stride avoids bank
  // conflicts.
  using Staged = double[kMaxDepth + 1][kStagedRanks + 1];

  const float* log_probs;
  Staged& staged;
  int depth;
  int stride;
  int width;  // the columns in use: no tree reaches a rank of `budget` or more

  // Called by the whole CTA. A __syncthreads must follow before the table is read.
  __device__ void stage() {
    constexpr int kRowsAtOnce = THREADS / kStagedRanks;
    const int rank = threadIdx.x % kStagedRanks;
    const int first_row = threadIdx.x / kStagedRanks;
    // All loads are issued before any is used, so that their latencies overlap.
    float loaded[kMaxDepth / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kMaxDepth / kRowsAtOnce; ++i) {
      const int row = first_row + i * kRowsAtOnce;
      loaded[i] = row < depth && rank < width ? log_probs[row * stride + rank] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kMaxDepth / kRowsAtOnce; ++i)
      staged[first_row + i * kRowsAtOnce][rank] = sanitize_log_prob(loaded[i]);
  }

  __device__ double first(int row) const { return staged[row][0]; }

  __device__ const float* row(int index) const { return log_probs + index * stride; }

  // The score of a node's sibling: its own entry, at `rank`, is replaced by the one at `next_rank`.
  template <bool kAllStaged>
  __device__ double swap_entry(double score, int row, int rank, int next_rank) const {
    if (kAllStaged) return (score - staged[row][rank]) + staged[row][rank + 1];
    double own = staged[row][rank % kStagedRanks];
    double next = staged[row][next_rank % kStagedRanks];
    if (next_rank >= kStagedRanks) {
      own = sanitize_log_prob(log_probs[row * stride + rank]);
      next = sanitize_log_prob(log_probs[row * stride + next_rank]);
    }
    return (score - own) + next;
  }
};
