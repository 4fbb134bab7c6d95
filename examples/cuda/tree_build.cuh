// One warp builds one request's tree. For each node, the lanes share the scan for the frontier's
// best candidate, and then lane 0 records it and adds its child and its sibling.
//
// Ties go to the smallest rank tuple, and tuples sort in depth-first order. So a candidate needs no
// tuple, only its place in that order: a node's child and sibling take over the node's place, and
// every later candidate moves back by one.
#pragma once

#include <cmath>
#include <cstdint>

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kMaxBudget = 1024;  // the frontier must fit in shared memory
constexpr int kVacant = -1;

struct Drafts {
  const float* log_probs;     // [B, D, K]
  const int32_t* token_ids;   // [B, D, K]
  const int32_t* root_token;  // [B]
  const int32_t* max_nodes;   // [B], or null
  int depth, width, budget;
  bool has_min_score;
  float min_score;
  int32_t pad_token;
};

struct Trees {
  int32_t* num_nodes;                                              // [B]
  int32_t *tokens, *parents, *depths, *next_token, *next_sibling;  // [B, N]
  double* scores;                                                  // [B, N]
  uint32_t* visibility;                                            // [B, N, W]
};

struct Candidate {
  double score;
  int place;  // in depth-first order, or kVacant
  int row, rank;
  int parent;
  int prev_sibling;  // a node, or -1 for a first child
};

__device__ inline bool beats(const Candidate& one, const Candidate& other) {
  if (one.place == kVacant || other.place == kVacant) return one.place != kVacant;
  return one.score != other.score ? one.score > other.score : one.place < other.place;
}

// The index of the best of `count` candidates, in every lane.
__device__ inline int find_best(const Candidate* frontier, int count) {
  int best = 0;
  for (int i = threadIdx.x; i < count; i += kLanes) {
    if (beats(frontier[i], frontier[best])) best = i;
  }
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    const int rival = __shfl_xor_sync(kAllLanes, best, distance);
    if (beats(frontier[rival], frontier[best])) best = rival;
  }
  return __shfl_sync(kAllLanes, best, 0);  // a NaN score could leave the lanes disagreeing
}

__device__ inline Candidate child_of(const Candidate& of, int node, const float* table,
                                     const Drafts& in) {
  if (of.row + 1 == in.depth) return {0.0, kVacant, 0, 0, 0, 0};
  return {of.score + table[(of.row + 1) * in.width], of.place, of.row + 1, 0, node, -1};
}

__device__ inline Candidate sibling_of(const Candidate& of, int node, const float* table,
                                       const Drafts& in) {
  if (of.rank + 1 == in.width) return {0.0, kVacant, 0, 0, 0, 0};
  const float* own = table + of.row * in.width + of.rank;
  // Subtracting -inf from -inf would give NaN.
  const double rest = of.score == -INFINITY ? of.score : of.score - own[0];
  return {rest + own[1], of.place + 1, of.row, of.rank + 1, of.parent, node};
}

__device__ inline void clear_slots(const Drafts& in, const Trees& out, size_t root) {
  for (int slot = threadIdx.x; slot <= in.budget; slot += kLanes) {
    const size_t at = root + slot;
    out.tokens[at] = slot == 0 ? in.root_token[blockIdx.x] : in.pad_token;
    out.scores[at] = slot == 0 ? 0.0 : -INFINITY;
    out.depths[at] = 0;
    out.parents[at] = out.next_token[at] = out.next_sibling[at] = -1;
  }
}

__device__ inline void record(const Candidate& found, int node, int32_t token, const Trees& out,
                              size_t root) {
  out.tokens[root + node] = token;
  out.scores[root + node] = found.score;
  out.depths[root + node] = found.row + 1;
  out.parents[root + node] = found.parent;
  if (found.prev_sibling == -1) {
    out.next_token[root + found.parent] = node;
  } else {
    out.next_sibling[root + found.prev_sibling] = node;
  }
}

__device__ inline void write_masks(int slots, const Trees& out, size_t root) {
  const int words = (slots + 31) / 32;
  for (int slot = threadIdx.x; slot < slots; slot += kLanes) {
    uint32_t* mask = out.visibility + (root + slot) * words;
    for (int word = 0; word < words; ++word) mask[word] = 0;
    for (int seen = slot; seen != -1; seen = out.parents[root + seen]) {
      mask[seen / 32] |= 1u << seen % 32;
    }
  }
}

// Launch B blocks of kLanes threads.
__global__ void build_kernel(Drafts in, Trees out) {
  // A node leaves its entry to its sibling, and its child gets entry `node`.
  __shared__ Candidate frontier[kMaxBudget + 1];
  const size_t root = size_t{blockIdx.x} * (in.budget + 1);
  const size_t first = size_t{blockIdx.x} * in.depth * in.width;
  const float* table = in.log_probs + first;
  const bool has_table = in.depth > 0 && in.width > 0;
  const int limit = in.max_nodes ? in.max_nodes[blockIdx.x] : in.budget + 1;

  clear_slots(in, out, root);
  if (threadIdx.x == 0 && has_table) frontier[0] = {table[0], 0, 0, 0, 0, -1};
  __syncwarp();

  int node = 1;
  for (; has_table && node <= in.budget && node < limit; ++node) {
    const int index = find_best(frontier, node);
    const Candidate best = frontier[index];
    if (best.place == kVacant || (in.has_min_score && best.score <= in.min_score)) break;
    __syncwarp();  // every lane has read the frontier before any changes it
    for (int i = threadIdx.x; i < node; i += kLanes) {
      if (frontier[i].place > best.place) ++frontier[i].place;
    }
    __syncwarp();
    if (threadIdx.x == 0) {
      record(best, node, in.token_ids[first + best.row * in.width + best.rank], out, root);
      frontier[index] = sibling_of(best, node, table, in);
      frontier[node] = child_of(best, node, table, in);
    }
    __syncwarp();
  }
  if (threadIdx.x == 0) out.num_nodes[blockIdx.x] = node;
  write_masks(in.budget + 1, out, root);
}
