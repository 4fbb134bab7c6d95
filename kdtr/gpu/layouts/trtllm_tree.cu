// A block to a request and a thread to a word of its mask.

#include "layouts/trees.cuh"

extern "C" __global__ void layouts_trtllm_tree(const int* __restrict__ num_nodes, int slots,
                                               const u32* __restrict__ visibility,
                                               const int* __restrict__ depths,
                                               u32* __restrict__ packed_mask,
                                               int* __restrict__ position_offsets) {
  const Request request(num_nodes, slots);
  const int words = request.words();
  for (int i = threadIdx.x; i < slots * words; i += blockDim.x) {
    const int node = i / words, index = i % words;
    packed_mask[request.first * words + i] = request.word(visibility, node, index);
    if (index == 0) position_offsets[request.first + node] = request.value(depths, node);
  }
}
