// The last kernel of `DecodeStep.draft`: writes each node's position, and sets `num_nodes` to 0 for
// a padding request. One CTA takes a request and its threads take the nodes, so stores coalesce.

#include "runtime/ptx/ptx.cuh"

extern "C" __global__ void step_positions(const Ints prefix_len, const Ints depths,
                                          const Ints max_commit, int slots,
                                          int* __restrict__ positions,
                                          int* __restrict__ num_nodes) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 request = blockIdx.x;
  const bool idle = max_commit && max_commit[request] <= 0;
  if (idle && threadIdx.x == 0) num_nodes[request] = 0;
  for (int i = threadIdx.x; i < slots; i += blockDim.x)
    positions[request * slots + i] = idle ? 0 : prefix_len[request] + depths[request * slots + i];
}
