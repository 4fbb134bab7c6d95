// The first kernel of `draft_topk`: one memory-bound pass over the logits. Each warp takes one
// span, which keeps every SM busy even when there are few rows. It stores the maximum of each group
// of 64 logits, and the span's part of the log-sum-exp.

#include "logits/rows.cuh"

extern "C" __global__ void logits_topk_scan(const Logits logits,
                                            SoftmaxStats* __restrict__ span_stats,
                                            float* __restrict__ group_maxima) {
  const u32 warp = grid_warp();
  const LogitRow row(logits, scanned_row(logits));
  if (is_spare(logits, row)) return;
  pdl_wait();
  pdl_launch_dependents();

  const Span span(row, warp % logits.spans);
  span.store_group_maxima(group_maxima, warp);
  const float exp_sum = span.exp_sum(kLog2E);
  if (lane_index() == 0) span_stats[warp] = {span.max_logit, {exp_sum}};
}
