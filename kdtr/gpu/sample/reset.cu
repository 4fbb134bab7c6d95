// Marks every node as unclaimed, before `walk.cu` runs. One thread takes a node.

#include "sample/claims.cuh"

extern "C" __global__ void sample_reset(int count, int* __restrict__ picks) {
  pdl_wait();
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) picks[i] = kUnclaimed;
}
