// The first half of top-k: one pass over the logits, a warp to a span, at the speed of memory.
// It leaves the maximum of every 64 logits, and each span's part of the log-sum-exp.

#include "logits/rows.cuh"

extern "C" __global__ void logits_topk_scan(const Logits logits, Summary* __restrict__ summaries,
                                            float* __restrict__ group_tops) {
  constexpr int kGroupLanes = kGroupSize / kRunSize, kRunGroups = kWarpSize / kGroupLanes;
  const u32 warp = grid_warp(), row = warp / logits.spans;
  if (row >= logits.total_rows) return;

  const Span span(Row(logits, row), warp % logits.spans);
  const int lane = lane_index();
  float* tops = group_tops + i64(warp) * (kSpanSize / kGroupSize) + lane / kGroupLanes;
#pragma unroll
  for (int run = 0; run < kLaneRuns; ++run) {
    const float top = warp_max<kGroupLanes>(span.run_top[run]);
    if (lane % kGroupLanes == 0) tops[run * kRunGroups] = top;
  }
  const float weight = span.weight(kLog2E);
  if (lane == 0) summaries[warp] = {span.top, {weight}};
}
