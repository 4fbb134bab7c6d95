// The reference's best-first search, run by one warp.
//
// The priority queue is a sorted list in shared memory: first the nodes picked so far, then the
// frontier. A pop only advances an index, and the lanes insert its two successors (first child and
// next sibling) by shifting 32 entries at a time. An entry pushed past the budget could never be
// popped, so it is dropped.
//
// Ties go to the smallest rank tuple, but no tuple is stored. In tuple order, a popped candidate's
// two successors take exactly its place among the rest of the frontier. So each candidate carries
// its position in that order, and a pop adds one to every later position.
#pragma once

#include "tree/draft_table.cuh"

constexpr int kSpareEntries = 2;  // room past the budget for entries that an insertion pushes out

// A frontier entry. Once popped, it stays in the list as the record of its node.
struct alignas(16) Candidate {
  static constexpr u32 kOneDepth = 1u << 11;
  static constexpr u32 kOnePosition = 1u << 18;
  static constexpr u32 kAbsent = 1u << 31;
  static constexpr u32 kOnePrevSibling = 1u << 16;

  double score;          // -inf when absent
  u32 tag;               // high to low bits: absent, position, depth, parent; lower wins a tie
  u32 sibling_and_rank;  // high to low bits: previous sibling, rank

  __device__ bool absent() const { return tag & kAbsent; }
  __device__ int parent() const { return tag % kOneDepth; }
  __device__ int depth() const { return tag % kOnePosition / kOneDepth; }
  __device__ int rank() const { return sibling_and_rank % kOnePrevSibling; }
  __device__ int prev_sibling() const { return sibling_and_rank / kOnePrevSibling; }
  __device__ int column() const { return rank(); }
  __device__ bool is_first_child() const { return rank() == 0; }

  // Bitwise operators, because short-circuit ones compile to branches.
  __device__ bool beats(Candidate other) const {
    return (score > other.score) | ((score == other.score) & (tag < other.tag));
  }

  // `index` is the node that this candidate becomes.
  __device__ Candidate first_child(const DraftTable& table, int index) const {
    const double child = score + table.first(depth());
    const bool exists = depth() < table.depth;
    return {exists ? child : minus_infinity(),
            (tag - parent() + index) + (exists ? kOneDepth : kAbsent), 0};
  }

  template <bool kAllStaged>
  __device__ Candidate next_sibling(const DraftTable& table, int index) const {
    const bool exists = rank() + 1 < table.width;
    const double sibling =
        table.swap_entry<kAllStaged>(score, depth() - 1, rank(), rank() + exists);
    return {exists & (score != minus_infinity()) ? sibling : minus_infinity(),
            tag + (exists ? kOnePosition : kAbsent), index * kOnePrevSibling + rank() + exists};
  }
};

// With `kSmall`, the frontier fits one 32-entry pass and every rank in use is staged. A pop is one
// long chain of dependent instructions, so removing those two branches saves much of its time.
template <bool kSmall>
__device__ inline int search(const DraftTable& table, int budget, double min_score,
                             Candidate* list) {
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

    // Tested last, to keep it off the critical path. That is safe, because the insertion only
    // changed entries after `index`.
    const bool stops = best.absent() | (best.score <= min_score);
    if (stops | (index == budget)) return index + !stops;
  }
}

// Called by the CTA's first warp. Fills `list` from index 1 on, and returns the node count.
// `min_score` is NaN when there is none.
__device__ inline int best_first(const DraftTable& table, int budget, double min_score,
                                 Candidate* list) {
  if (table.depth == 0 || table.width == 0) return 1;
  return budget <= DraftTable::kStagedRanks ? search<true>(table, budget, min_score, list)
                                            : search<false>(table, budget, min_score, list);
}
