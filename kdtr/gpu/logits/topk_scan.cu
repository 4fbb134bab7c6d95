// The first kernel of `draft_topk`: one memory-bound pass over the logits. Each warp takes one
// span, which keeps every SM busy even when there are few rows. It stores the maximum of each group
// of 64 logits, and the span's part of the log-sum-exp.

#include "logits/rows.cuh"

extern "C" __global__ void logits_topk_scan(const Logits logits,
                                            SoftmaxStats* __restrict__ span_stats,
                                            float* __restrict__ group_maxima) {
  constexpr int kGroupLanes = kGroupSize / kRunSize, kRunGroups = kWarpSize / kGroupLanes;
  const u32 warp = grid_warp();
  const LogitRow row(logits, scanned_row(logits));
  if (is_spare(logits, row)) return;
  pdl_wait();
  pdl_launch_dependents();

  const Span span(row, warp % logits.spans);
  const int lane = lane_index();
  float* maxima = group_maxima + i64(warp) * (kSpanSize / kGroupSize) + lane / kGroupLanes;
#pragma unroll
  for (int run = 0; run < kLaneRuns; ++run) {
    const float max_logit = warp_max<kGroupLanes>(span.run_max[run]);
    if (lane % kGroupLanes == 0) maxima[run * kRunGroups] = max_logit;
  }
  const float exp_sum = span.exp_sum(kLog2E);
  if (lane == 0) span_stats[warp] = {span.max_logit, {exp_sum}};
}
