// A cumulative histogram of the scores of all candidate nodes, computed by dynamic programming over
// depths without listing them. The same counts locate the i-th candidate in preorder, which is the
// order of rank tuples.
//
// A candidate's cost is its negated score. That is the cost of the greedy chain (rank 0 in every
// row) down to its depth, plus a gap for each row in which it takes a later rank: the row's best
// entry minus the one taken. The chain's cost and each gap are rounded down to whole bins, so a
// candidate is never counted in a later bin than its true one.
//
// A node's slack is the last bin that is counted, minus the node's gaps. The size of its counted
// subtree depends only on its depth and slack. A first child has its parent's slack, so a lookup
// can descend a run of first children by binary search.
//
// Rows must be sorted and not positive. Defined by the launcher: BINS.
#pragma once

#include "runtime/warp.cuh"
#include "tree/draft_table.cuh"

// A candidate whose parent and previous sibling are given as preorder indices. The root's is 0.
struct PreorderNode {
  double score;
  u16 parent, prev_sibling, depth, rank;
};

// The scores of the path that takes rank 0 in every row, by depth.
struct GreedyChain {
  double scores[kMaxDepth + 1];

  // Called by one warp.
  __device__ void compute(const DraftTable& table) {
    double above = -0.0;  // the additive identity: 0.0 would turn a sum of -0.0 into 0.0
    if (lane_index() == 0) scores[0] = above;
    for (int row = lane_index(); row - lane_index() < table.depth; row += kWarpSize) {
      above += warp_inclusive_sum(row < table.depth ? to_double(table.row(row)[0]) : 0.0);
      scores[row + 1] = above;
      above = __shfl_sync(kAllLanes, above, kWarpSize - 1);
    }
  }
};

struct ScoreHistogram {
  static constexpr int kCap = 16384;  // counts saturate here, far above what a CTA can list
  static constexpr int kGroups = 4, kGroupBins = BINS / kGroups;

  // [row][b]: how many of the row's entries have a gap of less than b bins.
  alignas(16) u16 ranks_below[kMaxDepth][BINS + Vector<u16>::kSize];
  // [depth][kGroupBins + slack]: the size of a node's subtree. The leading zeros stand for a
  // negative slack, which saves a branch.
  u16 sizes[kMaxDepth + 1][kGroupBins + BINS];
  // [depth][slack][g]: the same, counting only children whose gaps fall in bin groups 0 to g.
  alignas(8) u16 group_ends[kMaxDepth][BINS][kGroups];
  u16 min_slack[kMaxDepth];  // by depth: the least slack at which a node is counted

  // Called by the whole CTA. `bin_scale` is 1 / the width of a bin.
  __device__ void build(const DraftTable& table, const GreedyChain& chain, float bin_scale) {
    const auto chain_bins = [&](int depth) {
      return int(fmin(-chain.scores[depth] * bin_scale, 1.0 * BINS));
    };
#pragma unroll 1
    for (u32 i = threadIdx.x; i < u32(table.depth * BINS); i += THREADS) {
      const int row = i / BINS, bin = i % BINS;
      const float* entries = table.row(row);
      const float best = entries[0];
      int count = 0;
      for (int step = 1 << (31 - __clz(table.width)); step; step >>= 1) {
        const int tried = min(count + step, table.width);
        if (gap(best, entries[tried - 1], bin_scale) < bin + 1) count = tried;
      }
      ranks_below[row][bin + 1] = count;
      if (bin < kGroupBins) sizes[row + 1][bin] = 0;
      if (bin == 0) ranks_below[row][0] = 0, min_slack[row] = chain_bins(row);
    }

    const int slack = threadIdx.x / kGroups, group = threadIdx.x % kGroups;
    const bool active = slack < BINS;
    if (active && group == 0)
      sizes[table.depth][kGroupBins + slack] = slack >= chain_bins(table.depth);
    for (int depth = table.depth - 1; depth >= 0; --depth) {
      __syncthreads();
      if (!active) continue;
      int below[kGroupBins];
      scan_group(depth, slack, group, below);
      const int itself = (group == 0) & (slack >= min_slack[depth]);
      const int end = min(warp_inclusive_sum<kGroups>(itself + below[kGroupBins - 1]), int(kCap));
      group_ends[depth][slack][group] = end;
      if (group == kGroups - 1) sizes[depth][kGroupBins + slack] = end;
    }
    __syncthreads();
  }

  // The candidates in bins 0 to `last_bin`, without the root.
  __device__ int count_through(int last_bin) const { return subtree(0, last_bin) - 1; }

  // The most leading bins that together hold at most `limit` candidates.
  __device__ int bins_within(int limit) const {
    int bins = 0;
#pragma unroll
    for (int first = 0; first < BINS; first += kWarpSize)
      bins += __popc(__ballot_sync(kAllLanes, count_through(first + lane_index()) <= limit));
    return bins;
  }

  // The candidate with this preorder index, found by descending from the root by subtree sizes.
  __device__ PreorderNode candidate_at(const DraftTable& table, const GreedyChain& chain,
                                       float bin_scale, int slack, int preorder) const {
    double gaps = -0.0;
    int depth = 0, rest = preorder;  // the target's preorder offset from the current node
    while (true) {
      const int skipped = chain_steps(table, depth, slack, rest);
      depth += skipped, rest -= skipped;
      if (rest == 0) return {chain.scores[depth] + gaps, u16(preorder - 1), 0, u16(depth), 0};

      const int parent = preorder - rest;
      const Child child = child_at(depth, slack, rest);
      const float* entries = table.row(depth++);
      // The reference computes a later sibling's score by a subtraction, so neither it nor a
      // descendant's is ever -0.0. Adding 0.0 gives the same sign here.
      gaps += (to_double(entries[child.rank]) + 0.0) - to_double(entries[0]);
      if (child.rest == 0) {
        const int prev_gap = int(gap(entries[0], entries[child.rank - 1], bin_scale));
        const int prev = preorder - subtree(depth, slack - prev_gap);
        return {chain.scores[depth] + gaps, u16(parent), u16(prev), u16(depth), u16(child.rank)};
      }
      slack -= child.bins, rest = child.rest;
    }
  }

 private:
  struct Child {
    int rank, bins, rest;
  };

  static __device__ float gap(float best, float entry, float bin_scale) {
    return (best - entry) * bin_scale;
  }

  // The size of the counted subtree of a node with this depth and slack.
  __device__ int subtree(int depth, int slack) const { return sizes[depth][kGroupBins + slack]; }

  // Prefix sums of the subtree sizes of a node's children, over the bins of one group.
  __device__ void scan_group(int depth, int slack, int group, int (&running)[kGroupBins]) const {
    constexpr int kAtOnce = Vector<u16>::kSize;
    const u16* counts = &ranks_below[depth][group * kGroupBins];
    const int left = max(slack - group * kGroupBins, -1);
    Vector<u16> loaded[kGroupBins / kAtOnce];
#pragma unroll
    for (int i = 0; i < kGroupBins / kAtOnce; ++i) loaded[i] = load_vector(counts + i * kAtOnce);
    const auto count = [&](int i) {
      return i < kGroupBins ? loaded[i / kAtOnce].at[i % kAtOnce] : counts[kGroupBins];
    };
    int sum = 0;
#pragma unroll
    for (int i = 0; i < kGroupBins; ++i)
      running[i] = sum += (count(i + 1) - count(i)) * subtree(depth + 1, left - i);
  }

  // How many first-child steps can be taken from a node while the subtree still holds the candidate
  // at preorder offset `rest`.
  __device__ int chain_steps(const DraftTable& table, int depth, int slack, int rest) const {
    const int limit = min(rest, table.depth - depth);
    int found = 0;
    for (int step = 1 << (31 - __clz(table.depth)); step; step >>= 1) {
      const int tried = min(found + step, limit);
      if (rest < tried + subtree(depth + tried, slack)) found = tried;
    }
    return found;
  }

  // The child whose subtree holds the candidate at preorder offset `rest` from a node.
  __device__ Child child_at(int depth, int slack, int rest) const {
    int group = 0, passed = 1;
#pragma unroll
    for (int i = 0; i < kGroups - 1; ++i) {
      const int end = group_ends[depth][slack][i];
      if (end <= rest) group = i + 1, passed = end;
    }
    rest -= passed;

    int running[kGroupBins], bin = 0;
    scan_group(depth, slack, group, running);
    passed = 0;
#pragma unroll
    for (int i = 0; i < kGroupBins - 1; ++i) {
      if (running[i] <= rest) bin = i + 1, passed = running[i];
    }
    rest -= passed, bin += group * kGroupBins;

    const int child_size = subtree(depth + 1, slack - bin);        // equal within a bin
    const int skipped = int(__fdividef(rest + 0.5f, child_size));  // exact for such small numbers
    return {ranks_below[depth][bin] + skipped, bin, rest - skipped * child_size};
  }
};
