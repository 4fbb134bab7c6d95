// The first kernel of `target_pick`: one memory-bound pass over the logits. Each warp reduces one
// span to its max, and its argmax or sum of exponentials. Splitting rows into spans keeps every SM
// busy even when there are few rows.

#include "logits/pick.cuh"

__device__ inline int span_argmax(const Span& span) {
  int token = kIntMax;
#pragma unroll
  for (int i = kLaneRuns * kRunSize - 1; i >= 0; --i) {
    const int run = i / kRunSize, offset = i % kRunSize;
    if (ge_no_ftz(span.runs[run][offset], span.max_logit))
      token = span.first + run * Span::kStep + offset;
  }
  return __reduce_min_sync(kAllLanes, token);
}

extern "C" __global__ void logits_pick_scan(const Logits logits, const Ints num_nodes,
                                            const float* __restrict__ temperature,
                                            SoftmaxStats* __restrict__ span_stats) {
  const u32 warp = grid_warp(), row = warp / logits.spans;
  if (row >= logits.total_rows) return;
  const PickMode mode(logits, row, num_nodes, temperature);
  if (!mode.real) return;

  const Span span(LogitRow(logits, row), warp % logits.spans);
  SoftmaxStats stats{span.max_logit, {}};
  if (mode.sampled) {
    stats.exp_sum = span.exp_sum(mode.scale);
  } else {
    stats.argmax = span_argmax(span);
  }
  if (lane_index() == 0) span_stats[warp] = stats;
}
