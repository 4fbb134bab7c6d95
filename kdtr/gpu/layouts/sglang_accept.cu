// Writes an accepted path in SGLang's layout. One CTA takes a request, so that a __syncthreads can
// order its two passes: the threads clear `predicts`, and then each writes one step of the path.

#include "runtime/common.cuh"

extern "C" __global__ void layouts_sglang_accept(const INTS(accepted_path), const INTS(proposed),
                                                 const INTS(commit_len), int slots, int width,
                                                 int* predicts, int* __restrict__ accept_index,
                                                 int* __restrict__ accept_token_num) {
  const i64 request = blockIdx.x;
  const i64 first = request * slots;
  const int length = clamp(commit_len[request], 0, min(slots, width));
  for (int node = threadIdx.x; node < slots; node += blockDim.x) predicts[first + node] = 0;
  __syncthreads();

  for (i64 step = threadIdx.x; step < width; step += blockDim.x) {
    const int node = step < length ? accepted_path[first + step] : -1;
    const bool kept = in_range(node, slots);
    if (kept) predicts[first + node] = proposed[first + step];
    accept_index[request * width + step] = kept ? int(first + node) : -1;
  }
  if (threadIdx.x == 0) accept_token_num[request] = length - 1;
}
