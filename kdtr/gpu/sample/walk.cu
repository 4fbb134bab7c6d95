// The picks that `tree_sample` needs, for batches too large to pick from every row. `tree_accept`
// then walks them.
//
// A few CTAs share each request, and each takes one row at a time: the next on the accepted path,
// or if another CTA has that, the first that the path may still reach. In a best-first tree that is
// the likeliest. No CTA ever waits for another, so they need not be resident together. Which rows
// are read in vain depends on timing, but a pick depends only on its row and the seed.
//
// Links are not trusted: every index is range-checked and every loop is bounded by the node count.
// Defined by the launcher: MAX_NODES, and those of filters.cuh.

#include "logits/filters.cuh"
#include "sample/claims.cuh"
#include "tree/siblings.cuh"

struct ClaimMemory {
  Sibling siblings[MAX_NODES];
  int picks[MAX_NODES];
  int step[MAX_NODES];  // each node's first child, and for a node with a pick, the one it leads to
  int parent[MAX_NODES];  // -1 if the parent's pick leads elsewhere
  bool open[MAX_NODES];   // unclaimed, and not ruled out
};

// Claims a node for this CTA, or returns -1 if the path can reach no unclaimed one. The arrays are
// the request's. Called by the whole CTA.
__device__ inline int claim_node(INTS(tokens), INTS(next_token), INTS(next_sibling), int count,
                                 int* picks, ClaimMemory& memory) {
  __shared__ int claimed;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    memory.siblings[i] = {tokens[i], next_sibling[i]};
    memory.picks[i] = *static_cast<volatile int*>(picks + i);
    memory.step[i] = next_token[i];
    memory.parent[i] = -1;
  }
  __syncthreads();

  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int child = memory.step[i];
    if (memory.picks[i] >= 0) {
      memory.step[i] = child = find_child(memory.siblings, count, child, memory.picks[i]);
      if (child >= 0) atomicMax(&memory.parent[child], i);
      continue;
    }
    for (int visited = 0; visited < count && in_range(child, count); ++visited) {
      atomicMax(&memory.parent[child], i);  // illegal links may give it several
      child = memory.siblings[child].next;
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int node = memory.picks[i] == kUnclaimed ? i : -1;
    for (int visited = 0; visited < count && node > 0; ++visited) node = memory.parent[node];
    memory.open[i] = node == 0;
  }
  __syncthreads();

  if (threadIdx.x < kWarpSize) {
    const auto claim = [&](int node) {
      const bool won =
          lane_index() == 0 && atomicCAS(picks + node, kUnclaimed, kClaimed) == kUnclaimed;
      return __ballot_sync(kAllLanes, won) ? node : -1;
    };
    int next = 0;
    for (int visited = 0; visited < count && next >= 0 && memory.picks[next] >= 0; ++visited)
      next = memory.step[next];
    int node = next >= 0 && memory.picks[next] == kUnclaimed ? claim(next) : -1;
    for (int first = 0; node < 0 && first < count; first += kWarpSize) {
      const int i = first + lane_index();
      u32 open = __ballot_sync(kAllLanes, i < count && i != next && memory.open[i]);
      for (; open && node < 0; open &= open - 1) node = claim(first + __ffs(open) - 1);
    }
    if (threadIdx.x == 0) claimed = node;
  }
  __syncthreads();
  return claimed;
}

extern "C" __global__ void __launch_bounds__(kMaxFilterThreads)
    sample_walk(const Logits logits, const Sampling sampling, const INTS(tokens),
                const INTS(next_token), const INTS(next_sibling), const INTS(max_commit),
                int* picks) {
  __shared__ union {
    ClaimMemory claim;
    FilterMemory filter;
  } memory;
  pdl_wait();
  const int request = blockIdx.x, start = request * logits.rows;
  const int count = min(sampling.num_nodes[request], logits.rows);
  if (count <= 0 || (max_commit && max_commit[request] <= 0)) return;

  for (;;) {
    const int node = claim_node(tokens + start, next_token + start, next_sibling + start, count,
                                picks + start, memory.claim);
    if (node < 0) return;
    const MaskedRow row(logits, sampling, start + node);
    const PickMode mode(logits, sampling, start + node);
    for (int i = warp_index(); i < logits.spans; i += blockDim.x / kWarpSize) {
      const SoftmaxStats stats = scan_span(Span(row, i), mode);
      if (lane_index() == 0) memory.filter.spans[i] = stats;
    }
    const int token = filtered_pick(logits, sampling, mode, start + node, nullptr, memory.filter);
    if (threadIdx.x == 0) {
      *static_cast<volatile int*>(picks + start + node) = token;
      // Of two CTAs that finish together, at least one must see the other's pick.
      __threadfence();
    }
  }
}
