// Sibling lists, staged in shared memory.
#pragma once

#include "runtime/common.cuh"

struct alignas(8) Sibling {
  int token;
  int next;
};

// The highest-numbered node with this token in the sibling list that starts at `child`, or -1.
__device__ inline int find_child(const Sibling* siblings, int count, int child, int token) {
  int found = -1;
  for (int visited = 0; visited < count && in_range(child, count); ++visited) {
    const Sibling sibling = siblings[child];
    if (sibling.token == token) found = max(found, child);
    child = sibling.next;
  }
  return found;
}
