// The last kernel of `DecodeStep.commit`. Requests are independent, so each thread takes one: the
// prefix grows by the committed length, and the last committed token becomes the root.

#include "runtime/ptx/ptx.cuh"

extern "C" __global__ void step_advance(const Ints proposed, const Ints commit_len, int batch,
                                        int slots, const Ints prefix_len, const Ints root_token) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 request = blockIdx.x * blockDim.x + threadIdx.x;
  const int committed = request < batch ? commit_len[request] : 0;
  if (committed == 0) return;
  prefix_len.store(request, prefix_len[request] + committed);
  root_token.store(request, proposed[request * slots + committed - 1]);
}
