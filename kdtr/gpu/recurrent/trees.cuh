// How every recurrent kernel reads its indices, so that illegal ones stay in bounds.
#pragma once

#include "runtime/common.cuh"

// A request's number of nodes. One whose slot is outside the pool counts as padding.
__device__ inline int live_nodes(int count, int max_nodes, int slot, int slots) {
  return in_range(slot, slots) ? clamp(count, 0, max_nodes) : 0;
}

// -1 for the root, and for any node whose parent is not an earlier node.
template <typename Int>
__device__ inline int legal_parent(LoadedInt<Int> parent, int node) {
  return (sizeof(Int) == 4 ? u32(parent.value) : u64(parent.value)) < u32(node) ? parent.value : -1;
}
