// A view of the tree of request blockIdx.x. Only `num_nodes` decides which slots are padding, so
// those slots may hold anything.
#pragma once

#include "runtime/common.cuh"

constexpr int kWordBits = 32;

struct TreeView {
  i64 first;  // the root's index among the slots of the whole batch
  int slots;
  int count;

  __device__ TreeView(const INTS(num_nodes), int slots)
      : first(i64(blockIdx.x) * slots),
        slots(slots),
        count(clamp(num_nodes[blockIdx.x], 0, slots)) {}

  __device__ int words() const { return ceil_div(slots, kWordBits); }

  template <typename Int>
  __device__ int value(Ints<Int> values, int node) const {
    return node < count ? values[first + node] : 0;
  }

  template <typename Int>
  __device__ int link(Ints<Int> links, int node) const {
    return node < count && in_range(links[first + node], count) ? links[first + node] : -1;
  }

  // A word of a node's mask row. The node's own bit is always set, even in padding, because an
  // engine's softmax over an empty row would be NaN.
  __device__ u32 word(const u32* visibility, int node, int index) const {
    const int real = node < count ? clamp(count - index * kWordBits, 0, kWordBits) : 0;
    const u32 own = u32(node / kWordBits == index) << (node % kWordBits);
    return own | (visibility[(first + node) * words() + index] & u32((u64(1) << real) - 1));
  }

  // The number of other nodes that a node sees, which is how attention measures a window.
  __device__ int depth(const u32* visibility, int node) const {
    int seen = 0;
    for (int index = 0; index < words(); ++index) seen += __popc(word(visibility, node, index));
    return seen - 1;
  }

  // Keys count from the root, so those of the prefix are negative. A `window` of 0 is none.
  __device__ bool sees(const u32* visibility, int node, i64 key, int window) const {
    if (key >= 0 && !(word(visibility, node, int(key) / kWordBits) >> (key % kWordBits) & 1))
      return false;
    // Depths are below `slots`, so they matter only for keys near the window's edge.
    if (!window || (key < 0 ? key : 0) >= slots - window) return true;
    if (key <= -window) return false;
    return (key < 0 ? key : depth(visibility, int(key))) > depth(visibility, node) - window;
  }
};
