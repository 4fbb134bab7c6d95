// The first kernel of `target_pick`: one memory-bound pass over the logits. Each warp reduces one
// span to its max, and its argmax or sum of exponentials. Splitting rows into spans keeps every SM
// busy even when there are few rows. For a large top-k, it also stores each group's maximum.

#include "logits/pick.cuh"

extern "C" __global__ void logits_pick_scan(const Logits logits, const Sampling sampling,
                                            SoftmaxStats* __restrict__ span_stats,
                                            Element* __restrict__ group_maxima) {
  const u32 warp = grid_warp();
  const MaskedRow row(logits, sampling, scanned_row(logits));
  if (is_spare(logits, row)) return;
  pdl_wait();
  pdl_launch_dependents();
  const PickMode mode(logits, sampling, scanned_row(logits));
  const int top_k = group_maxima ? sampling.top_k[mode.request] : 0;
  if (!mode.real) return;

  const Span span(row, warp % logits.spans);
  if (suits_groups(top_k, logits.spans)) span.store_group_maxima(group_maxima, warp);
  const SoftmaxStats stats = scan_span(span, mode);
  if (lane_index() == 0) span_stats[warp] = stats;
}
