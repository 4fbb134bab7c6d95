// The first kernel of `target_pick`: one memory-bound pass over the logits. Each warp reduces one
// span to its max, and its argmax or sum of exponentials. Splitting rows into spans keeps every SM
// busy even when there are few rows.

#include "logits/pick.cuh"

extern "C" __global__ void logits_pick_scan(const Logits logits, const Sampling sampling,
                                            SoftmaxStats* __restrict__ span_stats) {
  const u32 warp = grid_warp();
  const MaskedRow row(logits, sampling, scanned_row(logits));
  if (is_spare(logits, row)) return;
  pdl_wait();
  pdl_launch_dependents();
  const PickMode mode(logits, sampling, scanned_row(logits));
  if (!mode.real) return;

  const SoftmaxStats stats = scan_span(row, mode, warp % logits.spans);
  if (lane_index() == 0) span_stats[warp] = stats;
}
