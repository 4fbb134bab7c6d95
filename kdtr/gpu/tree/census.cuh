// Counts the candidates up to each cost, and finds the i-th of them in tuple order from the counts.
//
// A candidate's cost is that of the first chain down to its depth, plus a gap for each row in which
// it takes a later rank. The chain's cost and each gap are rounded down to whole bins, so no
// candidate is ever counted in a later bin than its own. A node's `spare` is the last bin that is
// counted, less its gaps. A first child inherits it, so a search can skip down a chain in one go.
//
// Rows must be sorted and not positive. Defined by the launcher: BINS.
#pragma once

#include "tree/draft_table.cuh"
#include "runtime/warp.cuh"

// A candidate, with its relatives named by their places in tuple order. The root is place 0.
struct Listed {
  double score;
  u16 parent, elder, depth, rank;
};

// The scores of the root and its first descendants, by depth.
struct FirstChain {
  double scores[kMaxDepth + 1];

  // Called by one warp.
  __device__ void add_up(const Table& table) {
    double above = -0.0;  // adding to it changes nothing, not even -0.0
    if (lane_index() == 0) scores[0] = above;
    for (int row = lane_index(); row - lane_index() < table.depth; row += kWarpSize) {
      above += warp_running_sum(row < table.depth ? widen(table.row(row)[0]) : 0.0);
      scores[row + 1] = above;
      above = __shfl_sync(kAllLanes, above, kWarpSize - 1);
    }
  }
};

struct Census {
  static constexpr int kPlenty = 16384;  // counts stop here, far above what can be listed
  static constexpr int kGroups = 4, kGroupBins = BINS / kGroups;

  // The entries of a row whose gaps are less than this many bins.
  alignas(16) u16 cheaper[kMaxDepth][BINS + Vector<u16>::kSize];
  // By depth and spare: the size of a node's subtree, behind zeros for a spare below 0.
  u16 sizes[kMaxDepth + 1][kGroupBins + BINS];
  // The same, counting only the children with gaps up to the end of each group of bins.
  alignas(8) u16 group_ends[kMaxDepth][BINS][kGroups];
  u16 least[kMaxDepth];  // the spare that a node at a depth needs

  // Called by the whole block.
  __device__ void take(const Table& table, const FirstChain& chain, float per_bin) {
    const auto needs = [&](int depth) {
      return int(fmin(-chain.scores[depth] * per_bin, 1.0 * BINS));
    };
#pragma unroll 1
    for (u32 i = threadIdx.x; i < u32(table.depth * BINS); i += THREADS) {
      const int row = i / BINS, bin = i % BINS;
      const float* entries = table.row(row);
      const float best = entries[0];
      int count = 0;
      for (int step = 1 << (31 - __clz(table.width)); step; step >>= 1) {
        const int tried = min(count + step, table.width);
        if (gap(best, entries[tried - 1], per_bin) < bin + 1) count = tried;
      }
      cheaper[row][bin + 1] = count;
      if (bin < kGroupBins) sizes[row + 1][bin] = 0;
      if (bin == 0) cheaper[row][0] = 0, least[row] = needs(row);
    }

    const int spare = threadIdx.x / kGroups, group = threadIdx.x % kGroups;
    const bool counts = spare < BINS;
    if (counts && group == 0) sizes[table.depth][kGroupBins + spare] = spare >= needs(table.depth);
    for (int depth = table.depth - 1; depth >= 0; --depth) {
      __syncthreads();
      if (!counts) continue;
      int below[kGroupBins];
      add_up_group(depth, spare, group, below);
      const int itself = (group == 0) & (spare >= least[depth]);
      const int end = min(warp_running_sum<kGroups>(itself + below[kGroupBins - 1]), int(kPlenty));
      group_ends[depth][spare][group] = end;
      if (group == kGroups - 1) sizes[depth][kGroupBins + spare] = end;
    }
    __syncthreads();
  }

  __device__ int candidates(int last_bin) const { return size(0, last_bin) - 1; }

  // The bins, from the first on, whose candidates number at most `most`.
  __device__ int bins_within(int most) const {
    int bins = 0;
#pragma unroll
    for (int first = 0; first < BINS; first += kWarpSize) {
      bins += __popc(__ballot_sync(kAllLanes, candidates(first + lane_index()) <= most));
    }
    return bins;
  }

  __device__ Listed candidate_at(const Table& table, const FirstChain& chain, float per_bin,
                                 int spare, int place) const {
    double gaps = -0.0;
    int depth = 0, rest = place;  // how far `place` lies past the node reached so far
    while (true) {
      const int skipped = first_descendants(table, depth, spare, rest);
      depth += skipped, rest -= skipped;
      if (rest == 0) return {chain.scores[depth] + gaps, u16(place - 1), 0, u16(depth), 0};

      const int parent = place - rest;
      const Child child = child_at(depth, spare, rest);
      const float* entries = table.row(depth++);
      // A later sibling's score passes through x - x, so neither it nor any below it is -0.0.
      gaps += (widen(entries[child.rank]) + 0.0) - widen(entries[0]);
      if (child.rest == 0) {
        const int elder =
            place - size(depth, spare - int(gap(entries[0], entries[child.rank - 1], per_bin)));
        return {chain.scores[depth] + gaps, u16(parent), u16(elder), u16(depth), u16(child.rank)};
      }
      spare -= child.bins, rest = child.rest;
    }
  }

 private:
  struct Child {
    int rank, bins, rest;
  };

  static __device__ float gap(float best, float entry, float per_bin) {
    return (best - entry) * per_bin;
  }

  __device__ int size(int depth, int spare) const { return sizes[depth][kGroupBins + spare]; }

  // The running size of the subtrees of a node's children, over the bins of one group.
  __device__ void add_up_group(int depth, int spare, int group, int (&running)[kGroupBins]) const {
    constexpr int kAtOnce = Vector<u16>::kSize;
    const u16* counts = &cheaper[depth][group * kGroupBins];
    const int left = max(spare - group * kGroupBins, -1);
    Vector<u16> loaded[kGroupBins / kAtOnce];
#pragma unroll
    for (int i = 0; i < kGroupBins / kAtOnce; ++i) loaded[i] = load_vector(counts + i * kAtOnce);
    const auto count = [&](int i) {
      return i < kGroupBins ? loaded[i / kAtOnce].at[i % kAtOnce] : counts[kGroupBins];
    };
    int sum = 0;
#pragma unroll
    for (int i = 0; i < kGroupBins; ++i) {
      running[i] = sum += (count(i + 1) - count(i)) * size(depth + 1, left - i);
    }
  }

  // How many of a node's first descendants have in their subtrees the place `rest` past it.
  __device__ int first_descendants(const Table& table, int depth, int spare, int rest) const {
    const int most = min(rest, table.depth - depth);
    int found = 0;
    for (int step = 1 << (31 - __clz(table.depth)); step; step >>= 1) {
      const int tried = min(found + step, most);
      if (rest < tried + size(depth + tried, spare)) found = tried;
    }
    return found;
  }

  // The child of a node whose subtree holds the place `rest` past it.
  __device__ Child child_at(int depth, int spare, int rest) const {
    int group = 0, passed = 1;
#pragma unroll
    for (int i = 0; i < kGroups - 1; ++i) {
      const int end = group_ends[depth][spare][i];
      if (end <= rest) group = i + 1, passed = end;
    }
    rest -= passed;

    int running[kGroupBins], bin = 0;
    add_up_group(depth, spare, group, running);
    passed = 0;
#pragma unroll
    for (int i = 0; i < kGroupBins - 1; ++i) {
      if (running[i] <= rest) bin = i + 1, passed = running[i];
    }
    rest -= passed, bin += group * kGroupBins;

    const int each = size(depth + 1, spare - bin);  // siblings in one bin have subtrees of one size
    const int elders = int(__fdividef(rest + 0.5f, each));  // exact for such small numbers
    return {cheaper[depth][bin] + elders, bin, rest - elders * each};
  }
};
