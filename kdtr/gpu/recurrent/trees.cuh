// How every recurrent kernel reads its indices, so that illegal ones stay in bounds.
#pragma once

#include "runtime/common.cuh"

// A request's number of nodes. One whose slot is outside the pool counts as padding.
__device__ inline int live_nodes(int count, int max_nodes, int slot, int slots) {
  return in_range(slot, slots) ? clamp(count, 0, max_nodes) : 0;
}

// -1 for the root, and for any node whose parent is not an earlier node.
__device__ inline int legal_parent(int parent, int node) {
  return in_range(parent, node) ? parent : -1;
}
