// A view of the tree of request blockIdx.x. Only `num_nodes` decides which slots are padding, so
// those slots may hold anything.
#pragma once

#include "runtime/warp.cuh"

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
  __device__ int first_key(const u32* visibility, int node, int window) const {
    return window ? depth(visibility, node) + 1 - window : -kIntMax;
  }

  // The same, from a whole warp. It reads the node's row with or without a window, which overlaps
  // the wait for `num_nodes` and leaves the row in the L1 cache.
  __device__ int warp_first_key(const u32* visibility, int node, int window) const {
    int seen = 0;
#pragma unroll 1
    for (int index = lane_index(); index < words(); index += kWarpSize)
      seen += __popc(word(visibility, node, index));
    seen = __reduce_add_sync(kAllLanes, seen);
    return window ? seen - window : -kIntMax;
  }

  __device__ bool sees(const u32* visibility, int node, i64 key, int window) const {
    if (key < 0) return key >= first_key(visibility, node, window);
    if (!(word(visibility, node, int(key) / kWordBits) >> (key % kWordBits) & 1)) return false;
    return !window || window >= slots ||
           depth(visibility, int(key)) >= first_key(visibility, node, window);
  }
};

// The CTAs along the grid's z share a row.
__device__ inline u32 row_thread() { return blockIdx.z * blockDim.x + threadIdx.x; }
__device__ inline u32 row_threads() { return gridDim.z * blockDim.x; }

// Sets `size` entries to `value`, by 16-byte stores but for the two ends.
template <typename T>
__device__ inline void fill(T* entries, u32 size, u32 value) {
  constexpr u32 kSize = Vector<T>::kSize;
  const u32 first = min(u32(-u64(entries) % 16 / sizeof(T)), size);
  const u32 bulk = (size - first) / kSize * kSize, word = value * (~0u / T(~0u));
  if (const u32 i = row_thread(); i < size - bulk) entries[i < first ? i : i + bulk] = value;
#pragma unroll 1
  for (u32 at = row_thread() * kSize; at < bulk; at += row_threads() * kSize)
    *reinterpret_cast<uint4*>(entries + first + at) = {word, word, word, word};
}
