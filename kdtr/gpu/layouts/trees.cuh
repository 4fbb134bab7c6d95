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
  __device__ int first_key(const u32* visibility, int node, int window) const {
    return window ? depth(visibility, node) + 1 - window : -kIntMax;
  }

  __device__ bool sees(const u32* visibility, int node, i64 key, int window) const {
    if (key < 0) return key >= first_key(visibility, node, window);
    if (!(word(visibility, node, int(key) / kWordBits) >> (key % kWordBits) & 1)) return false;
    return !window || window >= slots ||
           depth(visibility, int(key)) >= first_key(visibility, node, window);
  }
};

// Sets `row[i]` to `entry(i)`, over the CTAs along the grid's z. The first `plain` entries must
// never return to an earlier value, as those over a prefix don't. So where a vector's two ends
// agree, one 16-byte store writes it.
template <typename T, typename Entry>
__device__ inline void write_row(T* row, u32 plain, u32 size, Entry entry) {
  constexpr u32 kSize = Vector<T>::kSize;
  const u32 thread = blockIdx.z * blockDim.x + threadIdx.x, threads = gridDim.z * blockDim.x;
  const u32 first = min(u32(-u64(row) % 16 / sizeof(T)), plain),
            bulk = (plain - first) / kSize * kSize;
  for (u32 i = threads - 1 - thread; i < size - bulk; i += threads) {
    const u32 at = i < first ? i : i + bulk;
    row[at] = entry(at);
  }
  for (u32 at = first + thread * kSize; at < first + bulk; at += threads * kSize) {
    if (const T value = entry(at); value == entry(at + kSize - 1)) {
      const u32 word = value * (~0u / T(~0u));
      *reinterpret_cast<uint4*>(row + at) = {word, word, word, word};
    } else {
#pragma unroll 1
      for (u32 i = 0; i < kSize; ++i) row[at + i] = entry(at + i);
    }
  }
}
