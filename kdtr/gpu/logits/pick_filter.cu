// The second kernel of `target_pick`, for calls with top-k, top-p or min-p. One CTA takes a row, so
// that the search for its cut-off can use histograms in shared memory.

#include "logits/filters.cuh"

extern "C" __global__ void __launch_bounds__(kMaxFilterThreads)
    logits_pick_filter(const Logits logits, const Sampling sampling, const SoftmaxStats* span_stats,
                       const Element* group_maxima, int* __restrict__ target_predict) {
  __shared__ FilterMemory memory;
  pdl_wait();
  const int row = gridDim.x - 1 - blockIdx.x;  // the scan has left the last rows in the L2 cache
  const PickMode mode(logits, sampling, row);
  // Padding's are copied too, so that these loads need not wait for the mode.
  for (int i = threadIdx.x; i < logits.spans; i += blockDim.x)
    memory.spans[i] = span_stats[i64(row) * logits.spans + i];
  if (group_maxima) group_maxima += i64(row) * logits.spans * kSpanGroups<Element>;
  const int token =
      mode.real ? filtered_pick(logits, sampling, mode, row, group_maxima, memory) : -1;
  if (threadIdx.x == 0) target_predict[row] = token;
}
