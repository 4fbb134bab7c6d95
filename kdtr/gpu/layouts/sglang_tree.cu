// Writes a tree in SGLang's layout. One CTA takes a request and its threads take the nodes, so that
// loads and stores coalesce.

#include "layouts/trees.cuh"

extern "C" __global__ void layouts_sglang_tree(
    const INTS(num_nodes), int slots, const INTS(tokens), const INTS(depths),
    const INTS(next_token), const INTS(next_sibling), const INTS(prefix_len),
    i64* __restrict__ draft_token, i64* __restrict__ positions, i64* __restrict__ retrive_index,
    i64* __restrict__ retrive_next_token, i64* __restrict__ retrive_next_sibling) {
  const TreeView tree(num_nodes, slots);
  const i64 prefix = max(prefix_len[blockIdx.x], 0);
  for (int node = threadIdx.x; node < slots; node += blockDim.x) {
    const i64 at = tree.first + node;
    draft_token[at] = tree.value(tokens, node);
    positions[at] = prefix + tree.value(depths, node);
    retrive_index[at] = at;
    retrive_next_token[at] = tree.link(next_token, node);
    retrive_next_sibling[at] = tree.link(next_sibling, node);
  }
}
