// The first half of a pick: one pass over the logits, a warp to a span, at the speed of memory.

#include "logits/pick.cuh"

__device__ inline int first_top_token(const Span& span) {
  int token = kIntMax;
#pragma unroll
  for (int i = kLaneRuns * kRunSize - 1; i >= 0; --i) {
    const int run = i / kRunSize, offset = i % kRunSize;
    if (exactly_at_least(span.runs[run][offset], span.top))
      token = span.first + run * Span::kStep + offset;
  }
  return __reduce_min_sync(kAllLanes, token);
}

extern "C" __global__ void logits_pick_scan(const Logits logits, const int* __restrict__ num_nodes,
                                            const float* __restrict__ temperature,
                                            Summary* __restrict__ summaries) {
  const u32 warp = grid_warp(), row = warp / logits.spans;
  if (row >= logits.total_rows) return;
  const Choice choice(logits, row, num_nodes, temperature);
  if (!choice.real) return;

  const Span span(Row(logits, row), warp % logits.spans);
  Summary summary{span.top, {}};
  if (choice.sampled) {
    summary.weight = span.weight(choice.sharpness);
  } else {
    summary.token = first_top_token(span);
  }
  if (lane_index() == 0) summaries[warp] = summary;
}
