// The reference's best-first search, run by one warp.
//
// One list in shared memory holds the nodes picked so far and then the frontier, sorted. A pop only
// advances an index, and the lanes merge the two successors into the rest, 32 entries at a time.
// Whatever is pushed past the budget could never be popped, so it is dropped.
//
// Ties go to the smallest rank tuple, but no tuple is stored. In tuple order, a popped candidate's
// first child and next sibling take exactly its place among the rest of the frontier. So each
// candidate carries its position in that order, and a pop moves the later ones along by one.
#pragma once

#include "tree/draft_table.cuh"

constexpr int kSpareEntries = 2;  // past the budget, for what a merge pushes out

// A member of the frontier, and then the record of the node that it became.
struct alignas(16) Candidate {
  static constexpr u32 kOneDepth = 1u << 11;
  static constexpr u32 kOnePosition = 1u << 18;
  static constexpr u32 kAbsent = 1u << 31;
  static constexpr u32 kOneElder = 1u << 16;

  double score;  // -inf when absent
  u32 tag;       // from the top: absent, position, depth, parent; the lower tag wins a tie
  u32 origin;    // from the top: the previous sibling, rank

  __device__ bool absent() const { return tag & kAbsent; }
  __device__ int parent() const { return tag % kOneDepth; }
  __device__ int depth() const { return tag % kOnePosition / kOneDepth; }
  __device__ int rank() const { return origin % kOneElder; }
  __device__ int elder() const { return origin / kOneElder; }

  // Bitwise operators, because short-circuit ones compile to branches.
  __device__ bool beats(Candidate other) const {
    return (score > other.score) | ((score == other.score) & (tag < other.tag));
  }

  // `index` is the node that this candidate becomes.
  __device__ Candidate first_child(const Table& table, int index) const {
    const double child = score + table.first(depth());
    const bool exists = depth() < table.depth;
    return {exists ? child : minus_infinity(),
            (tag - parent() + index) + (exists ? kOneDepth : kAbsent), 0};
  }

  template <bool kAllStaged>
  __device__ Candidate next_sibling(const Table& table, int index) const {
    const bool exists = rank() + 1 < table.width;
    const double sibling = table.exchanged<kAllStaged>(score, depth() - 1, rank(), rank() + exists);
    return {exists & (score != minus_infinity()) ? sibling : minus_infinity(),
            tag + (exists ? kOnePosition : kAbsent), index * kOneElder + rank() + exists};
  }
};

// With `kSmall`, the frontier is known to fit one pass and the table to be wholly staged. A pop is
// one long chain of dependent instructions, so the branches that this saves are much of its time.
template <bool kSmall>
__device__ inline int search(const Table& table, int budget, double min_score, Candidate* list) {
  const int lane = threadIdx.x;
  if (lane == 0) list[1] = {table.first(0), Candidate::kOneDepth, 0};

#pragma unroll 1
  for (int index = 1, end = 2;; ++index, end = min(end + 2, budget + 1)) {
    __syncwarp();
    const Candidate best = list[index];
    Candidate entry = list[max(end - 1 - lane, index)];
    const Candidate child = best.first_child(table, index);
    const Candidate sibling = best.next_sibling<kSmall>(table, index);
    const bool child_first = child.beats(sibling);
    int child_at = end + !child_first, sibling_at = end + child_first;
    int last = end - 1;
#pragma unroll 1
    do {
      const int at = last - lane;
      last -= kWarpSize;
      const Candidate upcoming = kSmall ? entry : list[max(last - lane, index)];
      if (entry.tag > best.tag) entry.tag += Candidate::kOnePosition;
      const bool behind_child = (at > index) & child.beats(entry);
      const bool behind_sibling = (at > index) & sibling.beats(entry);
      child_at -= __popc(__ballot_sync(kAllLanes, behind_child));
      sibling_at -= __popc(__ballot_sync(kAllLanes, behind_sibling));
      __syncwarp();
      if (at > index) list[at + int(behind_child) + int(behind_sibling)] = entry;
      entry = upcoming;
    } while (!kSmall && last > index);
    if (lane == 0) list[child_at] = child;
    if (lane == 1) list[sibling_at] = sibling;

    // Tested last, where it delays nothing. The merge has only touched entries past this one.
    const bool stops = best.absent() | (best.score <= min_score);
    if (stops | (index == budget)) return index + !stops;
  }
}

// Called by the block's first warp. Fills `list` from index 1 on, and returns the node count.
// `min_score` is NaN when there is none.
__device__ inline int best_first(const Table& table, int budget, double min_score,
                                 Candidate* list) {
  if (table.depth == 0 || table.width == 0) return 1;
  return budget <= Table::kStagedRanks ? search<true>(table, budget, min_score, list)
                                       : search<false>(table, budget, min_score, list);
}
