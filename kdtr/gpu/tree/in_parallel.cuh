// The same nodes as best_first.cuh picks, found by the whole block at once where that is provable.
//
// Call a candidate's cost the negated sum of its entries. Suppose that, in the columns that count:
//
//  1. no entry is NaN or positive, and every row is sorted. Then a candidate never costs less than
//     the one that adds it to the frontier, and comes after it in tuple order. So the search yields
//     the candidates sorted by (cost, rank tuple), as long as its scores are the true sums.
//  2. the tree's last node costs less than some limit, and no entry but 0 is smaller in size than
//     2^-28 times that limit. Then every entry is a multiple of one power of two above 2^-52 times
//     the limit, so float64 holds every sum below the limit exactly, in any order. A sum above it
//     may be rounded, but never to below it.
//
// Then the tree is the first `budget` candidates below the limit, in that order. To list them:
//
//  - census.cuh counts the candidates by bins of cost. The limit is the end of the last bin whose
//    count fits the block, and all candidates below the limit are among those counted.
//  - From the same counts, each thread works out its own candidate, the i-th in tuple order.
//  - Those below the limit are sorted by (cost, i).
//
// If too few are below it, the bins are chosen anew. If that does not help, as when thousands of
// candidates tie, or if 1 or 2 fails, the caller runs the serial search.
// Defined by the launcher: SHARE, the most candidates for each thread.
#pragma once

#include "tree/best_first.cuh"
#include "tree/census.cuh"

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kMostListed = SHARE * THREADS;

// The smallest size of an entry that is not 0, as far as this warp has looked; or 0 if condition 1
// fails. Sizes are compared as bits, which keeps subnormals.
__device__ inline u32 finest_entry(const Table& table) {
  constexpr u32 kSizeBits = 0x7fffffff;
  constexpr int kLoadsAtOnce = MAX_NODES > 128 ? 8 : 3;
  int finest = __float_as_uint(infinity());
  for (int row = threadIdx.x / kWarpSize; row < table.depth; row += kWarps) {
    const float* entries = table.row(row);
    // Lanes past the end look at the last entry again, so that a pass's loads need no branch.
#pragma unroll 1
    for (int first = lane_index(); first < table.width; first += kLoadsAtOnce * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int rank = min(first + i * kWarpSize, table.width - 1);
        const float entry = entries[rank], before = entries[max(rank - 1, 0)];
        const int size = __float_as_uint(entry) & kSizeBits;
        finest = min(finest, entry <= fminf(before, 0.0f) ? (size ? size : finest) : 0);
      }
    }
  }
  return __reduce_min_sync(kAllLanes, finest);
}

// Sorts by spreading the candidates over one bucket for each thread, and comparing within buckets.
struct Buckets {
  int starts[THREADS + 1];
  int warp_counts[kWarps];

  // From counts to where each bucket starts.
  __device__ void accumulate() {
    const int count = starts[threadIdx.x], running = warp_running_sum(count);
    if (lane_index() == kWarpSize - 1) warp_counts[threadIdx.x / kWarpSize] = running;
    __syncthreads();
    const bool earlier = lane_index() < threadIdx.x / kWarpSize;
    const int end = running + __reduce_add_sync(kAllLanes, earlier ? warp_counts[lane_index()] : 0);
    starts[threadIdx.x] = end - count;
    if (threadIdx.x == THREADS - 1) starts[THREADS] = end;
    __syncthreads();
  }
};

struct Sorted {
  double scores[kMostListed];  // by bucket
  u16 places[kMostListed];
  u16 node_at[kMostListed + 1];  // by place

  __device__ int node(int start, int end, double score, int place) const {
    int ahead = start;
#pragma unroll 4
    for (int i = start; i < end; ++i) {
      ahead += (scores[i] > score) | ((scores[i] == score) & (places[i] < place));
    }
    return 1 + ahead;
  }
};

struct ParallelSearch {
  union {
    Census census;
    Sorted sorted;  // once enough candidates are listed
  };
  FirstChain chain;
  Buckets buckets;
  u32 finest[kWarps];

  // Called by the whole block, with a barrier before `run`.
  __device__ void inspect(const Table& table) {
    if (threadIdx.x / kWarpSize == kWarps - 1 && table.width > 0) chain.add_up(table);
    const u32 found = finest_entry(table);
    if (lane_index() == 0) finest[threadIdx.x / kWarpSize] = found;
  }

  // Fills `nodes` from 1 to `budget`, or returns false. A barrier must follow.
  __device__ bool run(const Table& table, int budget, Candidate* nodes) {
    constexpr int kAttempts = 4;
    constexpr float kMargin = 0.999f;  // for the float32 arithmetic that chose the bins
    if (table.depth == 0 || table.width == 0) return false;
    const int smallest = __reduce_min_sync(kAllLanes, int(finest[lane_index() % kWarps]));
    const float exact_range = __uint_as_float(smallest) * 0x1p28f;
    const int most = min(4 * budget, kMostListed);

    float range = 2 * logf(budget) + 1;  // real trees end at about half of this
    for (int attempt = 0; attempt < kAttempts && range <= exact_range; ++attempt) {
      const float bin_size = range / BINS, per_bin = __fdividef(BINS, range);
      buckets.starts[threadIdx.x] = 0;
      census.take(table, chain, per_bin);
      const int bins = census.bins_within(most);
      const bool enough = bins > 0 && census.candidates(bins - 1) >= budget;
      if (enough && select(table, per_bin, bins - 1, bins * bin_size * kMargin, budget, nodes))
        return true;
      if (bins < BINS && bins > BINS * 3 / 4) break;  // finer bins would not help
      range = bins == BINS ? 3 * range : (bins + 2) * bin_size;
      __syncthreads();
    }
    return false;
  }

 private:
  __device__ bool select(const Table& table, float per_bin, int last_bin, float limit, int budget,
                         Candidate* nodes) {
    const auto place = [](int i) { return 1 + threadIdx.x + i * THREADS; };
    Listed mine[SHARE];
    int bucket[SHARE], slot[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      bucket[i] = -1;
      if (place(i) > census.candidates(last_bin)) continue;
      mine[i] = census.candidate_at(table, chain, per_bin, last_bin, place(i));
      if (-mine[i].score >= limit) continue;
      bucket[i] = min(int(float(-mine[i].score) * __fdividef(THREADS, limit)), THREADS - 1);
      slot[i] = atomicAdd(&buckets.starts[bucket[i]], 1);
    }
    __syncthreads();
    buckets.accumulate();
    if (buckets.starts[THREADS] < budget) return false;

#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] >= 0 && buckets.starts[bucket[i]] >= budget) bucket[i] = -1;
      if (bucket[i] < 0) continue;
      sorted.scores[buckets.starts[bucket[i]] + slot[i]] = mine[i].score;
      sorted.places[buckets.starts[bucket[i]] + slot[i]] = place(i);
    }
    if (threadIdx.x == 0) sorted.node_at[0] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] < 0) continue;
      const int start = buckets.starts[bucket[i]], end = buckets.starts[bucket[i] + 1];
      sorted.node_at[place(i)] = sorted.node(start, end, mine[i].score, place(i));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] < 0 || sorted.node_at[place(i)] > budget) continue;
      const Listed& node = mine[i];
      nodes[sorted.node_at[place(i)]] = {
          node.score, node.depth * Candidate::kOneDepth + sorted.node_at[node.parent],
          sorted.node_at[node.elder] * Candidate::kOneElder + node.rank};
    }
    return true;
  }
};
