// The second kernel of `target_pick`, for calls without top-k, top-p or min-p. One warp takes a
// row.

#include "logits/pick.cuh"

extern "C" __global__ void logits_pick_select(const Logits logits, const Sampling sampling,
                                              const SoftmaxStats* span_stats,
                                              int* __restrict__ target_predict) {
  pdl_wait();
  pdl_launch_dependents();
  const u32 row = grid_warp();
  if (row >= logits.total_rows) return;
  const PickMode mode(logits, sampling, row);
  int token = -1;
  if (mode.real) {
    const float uniform = mode.sampled ? row_uniform(sampling, mode, row) : 0.0f;
    token = plain_pick(MaskedRow(logits, sampling, row), mode, span_stats + i64(row) * logits.spans,
                       logits.spans, uniform);
    token = legal_token(token, logits);
  }
  if (lane_index() == 0) target_predict[row] = token;
}
