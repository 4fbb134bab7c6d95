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
//  - Costs are rounded down to whole bins, and a recurrence over the rows counts the candidates up
//  to
//    each bin. The limit is the end of the last bin whose count fits the block. Since nothing was
//    rounded up, all candidates below the limit are among those counted.
//  - From the same counts, each thread works out its own candidate, the i-th in tuple order.
//  - Those below the limit are sorted by (cost, i).
//
// If too few are below it, the bins are chosen anew. If that does not help, as when thousands of
// candidates tie, or if 1 or 2 fails, the caller runs the serial search.
// Defined by the launcher: BINS, and SHARE, the most candidates for each thread.
#pragma once

#include "best_first.cuh"
#include "warp.cuh"

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kMostListed = SHARE * THREADS;

// The smallest size of an entry that is not 0, as far as this warp has looked; or 0 if condition 1
// fails. Sizes are compared as bits, which keeps subnormals.
__device__ inline u32 finest_entry(const Table& table) {
  constexpr u32 kSizeBits = 0x7fffffff;
  int finest = __float_as_uint(infinity());
#pragma unroll 4
  for (int i = threadIdx.x; i < table.depth * table.width; i += THREADS) {
    const int rank = i % table.width;
    const float* at = table.log_probs + i / table.width * table.stride + rank;
    const float entry = *at, before = at[-(rank > 0)];
    const int size = __float_as_uint(entry) & kSizeBits;
    finest = min(finest, entry <= fminf(before, 0.0f) ? (size ? size : finest) : 0);
  }
  return __reduce_min_sync(kAllLanes, finest);
}

// How many candidates there are up to each bin.
struct Census {
  static constexpr int kPlenty = 16384;  // counts stop here, far above what can be listed
  static constexpr int kBinsAtOnce = 4;

  u16 cheaper[kMaxDepth]
             [BINS + kBinsAtOnce];   // the entries of a row that take fewer bins than this
  u16 subtree[kMaxDepth + 1][BINS];  // of a node at a depth, with this many bins to spare
  u16 least[kMaxDepth + 1];          // the bins that a row's first entry takes

  // The first entries are rounded as a running sum, so a path loses less than a bin at each rank
  // above 0 and one more in all, instead of one at every depth.
  __device__ void bin_entries(const Table& table, float bin_size) {
    const double per_bin = 1.0f / bin_size;
    for (int i = threadIdx.x; i < table.depth * (BINS + 1); i += THREADS) {
      const int row = i / (BINS + 1), bin = i % (BINS + 1);
      double above = 0.0;
#pragma unroll 4
      for (int r = 0; r < row; ++r) above -= table.first(r);
      const auto bins = [&](double cost) { return int(fmin(cost * per_bin, double(BINS))); };
      const int first = bins(above - table.first(row)) - bins(above);
      const float* entries = table.log_probs + row * table.stride;
      const float best = entries[0], allowed = (bin - first) * bin_size;
      int count = 0;
      for (int step = 1 << (31 - __clz(table.width)); step; step /= 2) {
        if (count + step <= table.width && best - entries[count + step - 1] < allowed)
          count += step;
      }
      cheaper[row][bin] = count;
      if (bin == 0) least[row] = first;
    }
    if (threadIdx.x < BINS) subtree[table.depth][threadIdx.x] = 1;
  }

  __device__ void count(int depth) {
    constexpr int kThreads = 256, kLanes = kThreads / BINS, kEach = BINS / kLanes;
    const int spare = threadIdx.x / kLanes, first = threadIdx.x % kLanes * kEach;
    for (int row = depth - 1; row >= 0; --row) {
      __syncthreads();
      if (threadIdx.x >= kThreads) continue;
      int sum = 0;
#pragma unroll
      for (int bin = first; bin < first + kEach; ++bin) {
        if (bin <= spare)
          sum += (cheaper[row][bin + 1] - cheaper[row][bin]) * subtree[row + 1][spare - bin];
      }
      sum = warp_sum<kLanes>(sum);
      if (first == 0) subtree[row][spare] = min(1 + sum, int(kPlenty));
    }
    __syncthreads();
  }

  __device__ int candidates(int last_bin) const { return subtree[0][last_bin] - 1; }

  // The bins, from the first on, whose candidates number at most `most`.
  __device__ int bins_within(int most) const {
    int bins = 0;
#pragma unroll
    for (int first = 0; first < BINS; first += kWarpSize) {
      bins += __popc(__ballot_sync(kAllLanes, candidates(first + lane_index()) <= most));
    }
    return bins;
  }
};

// A candidate, with its relatives named by their places in tuple order. The root is place 0.
struct Listed {
  double score;
  u16 parent, elder, depth, rank;
};

__device__ inline Listed candidate_at(const Table& table, const Census& census, int spare,
                                      int place) {
  double score = -0.0;  // adding to it changes nothing, not even -0.0
  int row = 0, parent = 0, rest = place - 1, bin = census.least[0], last_size = 0;
  // One loop both passes over earlier siblings and descends, so that lanes seldom wait for others.
  while (true) {
    int size = 0, rank = 0;  // siblings in one bin have subtrees of one size
    bool found = false;
    const int first = bin, least_below = census.least[row + 1];
#pragma unroll
    for (int i = 0; i < Census::kBinsAtOnce; ++i) {
      const int start = census.cheaper[row][first + i];
      const int each = census.subtree[row + 1][max(spare - first - i, 0)];
      const int all = (census.cheaper[row][first + i + 1] - start) * each;
      size = found ? size : each, rank = found ? rank : start;
      found |= rest < all;
      last_size = found | (all == 0) ? last_size : each;
      rest -= found ? 0 : all, bin += !found;
    }

    // Selects rather than a branch, which the compiler would turn back into an inner loop.
    const int elders =
        found ? int(__fdividef(rest + 0.5f, size)) : 0;  // exact for such small numbers
    rank += elders, rest -= elders * size;
    const double entry = table.at(row, found ? rank : 0);
    // A later sibling's score passes through x - x, so neither it nor any below it is -0.0.
    score += found ? (rank ? entry + 0.0 : entry) : -0.0;
    if (found & (rest == 0)) {
      const int elder = rank ? place - (elders ? size : last_size) : 0;
      return {score, u16(parent), u16(elder), u16(row + 1), u16(rank)};
    }
    parent = found ? place - rest : parent;
    spare -= found ? bin : 0;
    bin = found ? least_below : bin;
    rest -= found, row += found;
  }
}

// Sorts by spreading the candidates over one bucket for each thread, and comparing within buckets.
struct Sorter {
  double scores[kMostListed];  // by bucket
  u16 places[kMostListed];
  u16 node_at[kMostListed + 1];  // by place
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

  __device__ int node(int bucket, double score, int place) const {
    int ahead = starts[bucket];
#pragma unroll 4
    for (int i = starts[bucket]; i < starts[bucket + 1]; ++i) {
      ahead += (scores[i] > score) | ((scores[i] == score) & (places[i] < place));
    }
    return 1 + ahead;
  }
};

struct ParallelSearch {
  Census census;
  Sorter sorter;
  u32 finest[kWarps];

  // Called by the whole block, with a barrier before `run`.
  __device__ void inspect(const Table& table) {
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
      const float bin_size = range / BINS;
      census.bin_entries(table, bin_size);
      sorter.starts[threadIdx.x] = 0;
      census.count(table.depth);
      const int bins = census.bins_within(most);
      const bool enough = bins > 0 && census.candidates(bins - 1) >= budget;
      if (enough && select(table, bins - 1, bins * bin_size * kMargin, budget, nodes)) return true;
      if (bins < BINS && bins > BINS * 3 / 4) break;  // finer bins would not help
      range = bins == BINS ? 3 * range : (bins + 2) * bin_size;
      __syncthreads();
    }
    return false;
  }

 private:
  __device__ bool select(const Table& table, int last_bin, float limit, int budget,
                         Candidate* nodes) {
    const auto place = [](int i) { return 1 + threadIdx.x + i * THREADS; };
    Listed mine[SHARE];
    int bucket[SHARE], slot[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      bucket[i] = -1;
      if (place(i) > census.candidates(last_bin)) continue;
      mine[i] = candidate_at(table, census, last_bin, place(i));
      if (-mine[i].score >= limit) continue;
      bucket[i] = min(int(float(-mine[i].score) * (THREADS / limit)), THREADS - 1);
      slot[i] = atomicAdd(&sorter.starts[bucket[i]], 1);
    }
    __syncthreads();
    sorter.accumulate();
    if (sorter.starts[THREADS] < budget) return false;

#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] >= 0 && sorter.starts[bucket[i]] >= budget) bucket[i] = -1;
      if (bucket[i] < 0) continue;
      sorter.scores[sorter.starts[bucket[i]] + slot[i]] = mine[i].score;
      sorter.places[sorter.starts[bucket[i]] + slot[i]] = place(i);
    }
    if (threadIdx.x == 0) sorter.node_at[0] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] >= 0)
        sorter.node_at[place(i)] = sorter.node(bucket[i], mine[i].score, place(i));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (bucket[i] < 0 || sorter.node_at[place(i)] > budget) continue;
      const Listed& node = mine[i];
      nodes[sorter.node_at[place(i)]] = {
          node.score, node.depth * Candidate::kOneDepth + sorter.node_at[node.parent],
          sorter.node_at[node.elder] * Candidate::kOneElder + node.rank};
    }
    return true;
  }
};
