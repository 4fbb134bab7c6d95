// Writes a tree's packed mask and position offsets in TensorRT-LLM's layout. One CTA takes a
// request and its threads take the mask's words, so that loads and stores coalesce.

#include "layouts/trees.cuh"

extern "C" __global__ void layouts_trtllm_tree(const INTS(num_nodes), int slots,
                                               const u32* __restrict__ visibility,
                                               const INTS(depths), u32* __restrict__ packed_mask,
                                               int* __restrict__ position_offsets) {
  const TreeView tree(num_nodes, slots);
  const int words = tree.words();
  for (int i = threadIdx.x; i < slots * words; i += blockDim.x) {
    const int node = i / words, index = i % words;
    packed_mask[tree.first * words + i] = tree.word(visibility, node, index);
    if (index == 0) position_offsets[tree.first + node] = tree.value(depths, node);
  }
}
