// Parallel select: the whole CTA finds all of a tree's nodes at once, when that provably gives the
// same bits as the serial search in best_first.cuh.
//
// A candidate's cost is the negated sum of its entries. Suppose that, in the columns in use:
//
//  1. No entry is NaN or positive, and every row is sorted. Then a candidate never costs less than
//     the one that adds it to the frontier, and comes after it in preorder. So the search yields
//     the candidates sorted by (cost, preorder index), as long as its scores are the exact sums.
//  2. The tree's last node costs less than some limit, and every nonzero entry has a magnitude of
//     at least 2^-28 times that limit. Then every entry is a multiple of one power of two above
//     2^-52 times the limit, so float64 holds every sum below the limit exactly, in any order. A
//     sum above the limit may be rounded, but never to below it.
//
// Then the tree is the first `budget` candidates below the limit, in that order. To find them:
//
//  - score_histogram.cuh counts the candidates by bins of cost. The limit is the end of the last
//    bin whose cumulative count fits the CTA. Every candidate below the limit is among those
//    counted.
//  - From the same counts, each thread computes its own candidates, the i-th in preorder.
//  - Those below the limit are bucket-sorted by (cost, i).
//
// If too few are below the limit, the histogram is rebuilt over another range. If that does not
// help, as when thousands of candidates tie, or if 1 or 2 fails, the caller runs the serial search.
// Defined by the launcher: SHARE, the most candidates for each thread.
#pragma once

#include "tree/best_first.cuh"
#include "tree/score_histogram.cuh"

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kMaxListed = SHARE * THREADS;

// The float bits of the smallest nonzero magnitude in this warp's rows, or 0 if condition 1 fails.
// Magnitudes are compared as integers, so that subnormals are not flushed to zero.
__device__ inline u32 smallest_magnitude(const DraftTable& table) {
  constexpr u32 kMagnitudeBits = 0x7fffffff;
  constexpr int kLoadsAtOnce = MAX_NODES > 128 ? 8 : 3;
  int least = __float_as_uint(infinity());
  for (int row = threadIdx.x / kWarpSize; row < table.depth; row += kWarps) {
    const float* entries = table.row(row);
    // Lanes past the end look at the last entry again, so that a pass's loads need no branch.
#pragma unroll 1
    for (int first = lane_index(); first < table.width; first += kLoadsAtOnce * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int rank = min(first + i * kWarpSize, table.width - 1);
        const float entry = entries[rank], before = entries[max(rank - 1, 0)];
        const int magnitude = __float_as_uint(entry) & kMagnitudeBits;
        least = min(least, entry <= fminf(before, 0.0f) ? (magnitude ? magnitude : least) : 0);
      }
    }
  }
  return __reduce_min_sync(kAllLanes, least);
}

// A bucket sort, with as many buckets as threads. Candidates are then ranked within their buckets.
struct Buckets {
  int starts[THREADS + 1];
  int warp_counts[kWarps];

  // Turns each bucket's count into its start offset.
  __device__ void exclusive_scan() {
    const int count = starts[threadIdx.x], running = warp_inclusive_sum(count);
    if (lane_index() == kWarpSize - 1) warp_counts[threadIdx.x / kWarpSize] = running;
    __syncthreads();
    const bool earlier = lane_index() < threadIdx.x / kWarpSize;
    const int end = running + __reduce_add_sync(kAllLanes, earlier ? warp_counts[lane_index()] : 0);
    starts[threadIdx.x] = end - count;
    if (threadIdx.x == THREADS - 1) starts[THREADS] = end;
    __syncthreads();
  }
};

struct SortedCandidates {
  double scores[kMaxListed];  // by bucket
  u16 preorders[kMaxListed];
  u16 node_at[kMaxListed + 1];  // by preorder index

  // A candidate's node index: its rank by (score, preorder index), given its bucket [start, end).
  __device__ int node(int start, int end, double score, int preorder) const {
    int ahead = start;
#pragma unroll 4
    for (int i = start; i < end; ++i)
      ahead += (scores[i] > score) | ((scores[i] == score) & (preorders[i] < preorder));
    return 1 + ahead;
  }
};

struct ParallelSelect {
  union {
    ScoreHistogram histogram;
    SortedCandidates sorted;  // overwrites the histogram once enough candidates are listed
  };
  GreedyChain chain;
  Buckets buckets;
  u32 min_magnitude[kWarps];

  // Called by the whole CTA, which must synchronise before `run`.
  __device__ void inspect(const DraftTable& table) {
    if (threadIdx.x / kWarpSize == kWarps - 1 && table.width > 0) chain.compute(table);
    const u32 found = smallest_magnitude(table);
    if (lane_index() == 0) min_magnitude[threadIdx.x / kWarpSize] = found;
  }

  // Fills `nodes` from 1 to `budget`, or returns false. A __syncthreads must follow.
  __device__ bool run(const DraftTable& table, int budget, Candidate* nodes) {
    constexpr int kAttempts = 4;
    constexpr float kMargin = 0.999f;  // covers the float32 rounding in the binning
    if (table.depth == 0 || table.width == 0) return false;
    const int smallest = __reduce_min_sync(kAllLanes, int(min_magnitude[lane_index() % kWarps]));
    const float exact_range = __uint_as_float(smallest) * 0x1p28f;
    const int max_listed = min(4 * budget, kMaxListed);

    float range = 2 * logf(budget) + 1;  // about twice the cost of a real tree's last node
    for (int attempt = 0; attempt < kAttempts && range <= exact_range; ++attempt) {
      const float bin_width = range / BINS, bin_scale = __fdividef(BINS, range);
      buckets.starts[threadIdx.x] = 0;
      histogram.build(table, chain, bin_scale);
      const int bins = histogram.bins_within(max_listed);
      const bool enough = bins > 0 && histogram.count_through(bins - 1) >= budget;
      if (enough && select(table, bin_scale, bins - 1, bins * bin_width * kMargin, budget, nodes))
        return true;
      if (bins < BINS && bins > BINS * 3 / 4) break;  // finer bins would not help
      range = bins == BINS ? 3 * range : (bins + 2) * bin_width;
      __syncthreads();
    }
    return false;
  }

 private:
  __device__ bool select(const DraftTable& table, float bin_scale, int last_bin, float limit,
                         int budget, Candidate* nodes) {
    const auto preorder = [](int i) { return 1 + threadIdx.x + i * THREADS; };
    PreorderNode mine[SHARE];
    int bucket[SHARE], slot[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      bucket[i] = -1;
      if (preorder(i) > histogram.count_through(last_bin)) continue;
      mine[i] = histogram.candidate_at(table, chain, bin_scale, last_bin, preorder(i));
      if (-mine[i].score >= limit) continue;
      bucket[i] = min(int(float(-mine[i].score) * __fdividef(THREADS, limit)), THREADS - 1);
      slot[i] = atomicAdd(&buckets.starts[bucket[i]], 1);
    }
    __syncthreads();
    buckets.exclusive_scan();
    if (buckets.starts[THREADS] < budget) return false;

#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] >= 0 && buckets.starts[bucket[i]] >= budget) bucket[i] = -1;
      if (bucket[i] < 0) continue;
      sorted.scores[buckets.starts[bucket[i]] + slot[i]] = mine[i].score;
      sorted.preorders[buckets.starts[bucket[i]] + slot[i]] = preorder(i);
    }
    if (threadIdx.x == 0) sorted.node_at[0] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] < 0) continue;
      const int start = buckets.starts[bucket[i]], end = buckets.starts[bucket[i] + 1];
      sorted.node_at[preorder(i)] = sorted.node(start, end, mine[i].score, preorder(i));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] < 0 || sorted.node_at[preorder(i)] > budget) continue;
      const PreorderNode& node = mine[i];
      nodes[sorted.node_at[preorder(i)]] = {
          node.score, node.depth * Candidate::kOneDepth + sorted.node_at[node.parent],
          sorted.node_at[node.prev_sibling] * Candidate::kOnePrevSibling + node.rank};
    }
    return true;
  }
};
