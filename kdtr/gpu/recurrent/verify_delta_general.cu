// The gated delta rule over a tree, for any type, size and decay.
//
// The grid is [block of a request's state, share of the leaves]. A CTA runs the recurrence from the
// stored state down to each of its leaves, so no node's state is ever kept, at the price of
// repeating the steps that paths share. A node's output is written on the path that leaves it by
// first children alone.
// Defined by the launcher: MAX_NODES, and those of recurrence.cuh.

#include "recurrent/recurrence.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    recurrent_verify_delta_general(const __grid_constant__ DeltaLayer layer,
                                   const __grid_constant__ DeltaShape shape, const T* q,
                                   const INTS(state_slots), const INTS(parents),
                                   const INTS(num_nodes), T* __restrict__ output, float scale) {
  __shared__ int parent[MAX_NODES], first_child[MAX_NODES];
  __shared__ int path[MAX_NODES], length, outputs;  // the path runs from the leaf up

  pdl_wait();
  StateBlock block(layer, shape, blockIdx.x);
  const int slot = state_slots[block.request];
  const int count = live_nodes(num_nodes[block.request], shape.nodes, slot, shape.slots);
  for (int node = threadIdx.x; node < count; node += kThreads) {
    parent[node] = legal_parent(parents.load(block.request * shape.nodes + node), node);
    first_child[node] = kIntMax;
  }
  __syncthreads();
  for (int node = threadIdx.x; node < count; node += kThreads)
    if (parent[node] >= 0) atomicMin(&first_child[parent[node]], node);
  __syncthreads();

  for (int leaf = blockIdx.y; leaf < shape.nodes; leaf += gridDim.y) {
    if (leaf >= count) block.write_output(output, leaf, {}, 0);
    if (leaf >= count || first_child[leaf] != kIntMax) continue;
    block.load(slot);
    if (threadIdx.x == 0) {
      int steps = 0, owned = 1;
      for (int node = leaf; node >= 0; node = parent[node]) {
        path[steps++] = node;
        owned += owned == steps && parent[node] >= 0 && first_child[parent[node]] == node;
      }
      length = steps, outputs = owned;
    }
    __syncthreads();
    const int last = length - 1, first_output = length - outputs;
    block.absorb_path(
        last + 1, q, [&](int step) { return path[last - step]; },
        [&](int step, const StagedNode& staged) {
          if (step < first_output) return;
          float products[ROWS];
          block.multiply(staged.query, products);
          block.write_output(output, path[last - step], products, scale);
        });
    __syncthreads();
  }
}
