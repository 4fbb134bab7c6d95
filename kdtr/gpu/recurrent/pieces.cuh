// Which nodes of a tree a CTA works on at once: a piece, whose slots list parents before children.
#pragma once

#include "recurrent/trees.cuh"
#include "runtime/warp.cuh"

// A tree that fits is one piece, in its own order.
struct WholeTree {
  int last, size;

  __device__ int node(int slot) const { return min(slot, last); }
  __device__ bool owns(int slot) const { return slot < size; }
  __device__ int owned_node(int slot) const { return slot; }
};

// A larger tree is listed depth first, and each CTA along grid z owns an equal run of that list.
// The only other nodes that a run needs are the ancestors of its first one: its spine. A piece is
// as much of the spine as fits, followed by the owned nodes that branch from that part. So a tree
// of usual depth has one piece for each CTA, and the CTAs exchange nothing.
template <int kSlots, int kMostNodes, int kThreads>
class TreeShare {
 public:
  struct Tables {
    u16 spine[kMostNodes], spine_end[kMostNodes];  // by depth: the node, and where its subtree ends
    u16 owned[kSlots];
    short owned_parent[kSlots];  // its place in the run, or else its depth less that of the run
    int depth;                   // of the run's first node
  };

  // Needed only within `plan`.
  struct alignas(16) Scratch {
    u32 family[kMostNodes];  // the parent plus 1 in the upper half, and the subtree's size below
    short parent[kMostNodes], skip[kMostNodes], place[kMostNodes], depth[kMostNodes];
  };

  __device__ TreeShare(Tables& tables, int nodes)
      : tables_(tables), most_(ceil_div(nodes, gridDim.z)), first_(blockIdx.z * most_) {}

  __device__ bool is_empty(int count) const { return first_ >= count; }

  // The whole CTA must take part.
  template <typename Parents>
  __device__ void plan(Scratch& tree, Parents parents, int count) {
    const auto for_each_node = [&](auto action) {
#pragma unroll 1
      for (int node = threadIdx.x; node < count; node += kThreads) action(node);
      __syncthreads();
    };
    for_each_node([&](int node) {
      tree.parent[node] = legal_parent(parents.load(node), node);
      tree.family[node] = (tree.parent[node] + 1) << 16 | 1;
    });
    for_each_node([&](int node) {
      for (int at = tree.parent[node]; at >= 0; at = tree.parent[at])
        atomicAdd(&tree.family[at], 1u);
    });
    for_each_node([&](int node) {
      const u32 siblings = tree.family[node] & 0xffff0000;
      u32 skip = 0;
#pragma unroll 8
      for (int earlier = 0; earlier < node; ++earlier)
        if (const u32 size = tree.family[earlier] - siblings; size <= 0xffff) skip += size;
      tree.skip[node] = skip;
    });
    end_ = min(first_ + most_, count);
    for_each_node([&](int node) {
      int place = 0, depth = -1;
      for (int at = node; at >= 0; at = tree.parent[at]) place += tree.skip[at], ++depth;
      tree.place[node] = place += depth, tree.depth[node] = depth;
      if (place == first_) tables_.depth = depth;
    });
    depth_ = tables_.depth;
    for_each_node([&](int node) {
      const int place = tree.place[node], depth = tree.depth[node], parent = tree.parent[node];
      const int end = place + u16(tree.family[node]);
      if (place < first_ && end > first_) {
        tables_.spine[depth] = node, tables_.spine_end[depth] = min(end, end_);
      } else if (place >= first_ && place < end_) {
        const bool is_owned = parent >= 0 && tree.place[parent] >= first_;
        tables_.owned[place - first_] = node;
        tables_.owned_parent[place - first_] =
            is_owned ? tree.place[parent] - first_ : depth - 1 - depth_;
      }
    });
    reach_ = depth_ ? (depth_ - 1) % room() + 1 - room() : -room();
  }

  // Moves down the spine to the next piece that owns nodes, if there is one.
  __device__ bool next() {
    while ((reach_ += room()) <= depth_) {
      base = max(reach_ - room(), 0);
      from_ = (reach_ < depth_ ? tables_.spine_end[reach_] : first_) - first_;
      const int to = (base > 0 ? tables_.spine_end[base] : end_) - first_;
      size = spine_slots() + to - from_;
      if (to > from_) return true;
    }
    return false;
  }

  __device__ int spine(int depth) const { return tables_.spine[depth]; }
  __device__ bool owns(int slot) const { return slot >= spine_slots() && slot < size; }

  __device__ int owned_node(int slot) const { return tables_.owned[owned_index(slot)]; }

  __device__ int node(int slot) const {
    return slot < spine_slots() ? spine(base + slot) : owned_node(slot);
  }

  __device__ int parent(int slot) const {
    if (slot < spine_slots()) return slot - 1;
    const int parent = tables_.owned_parent[owned_index(slot)];
    return parent >= 0 ? spine_slots() + parent - from_ : parent + depth_ - base;
  }

  int base;  // the spine's nodes above the piece, which the state must have absorbed
  int size;

 private:
  __device__ int room() const { return kSlots - most_; }
  __device__ int spine_slots() const { return reach_ - base; }
  __device__ int owned_index(int slot) const { return from_ + min(slot, size - 1) - spine_slots(); }

  Tables& tables_;
  const int most_, first_;
  int end_, depth_, reach_, from_;
};
