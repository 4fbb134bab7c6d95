// The last kernel of `DecodeStep.commit`. Requests are independent, so each thread takes one: the
// prefix grows by the committed length, and the last committed token becomes the root.

#include "runtime/common.cuh"

extern "C" __global__ void step_advance(const int* __restrict__ proposed,
                                        const int* __restrict__ commit_len, int batch, int slots,
                                        int* __restrict__ prefix_len,
                                        int* __restrict__ root_token) {
  const i64 request = blockIdx.x * blockDim.x + threadIdx.x;
  const int committed = request < batch ? commit_len[request] : 0;
  if (committed == 0) return;
  prefix_len[request] += committed;
  root_token[request] = proposed[request * slots + committed - 1];
}
