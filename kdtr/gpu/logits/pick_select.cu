// The second kernel of `target_pick`. One warp takes a row, which is enough because it reads only
// the spans' statistics and at most one span. A greedy pick takes the best span's argmax. Sampling
// inverts the CDF at three levels: it picks a span, then 32 of its tokens, then one token.

#include "logits/pick.cuh"

__device__ inline int row_argmax(const SoftmaxStats* spans, int count) {
  float max_logit = -infinity();
  int token = kIntMax;
#pragma unroll 8
  for (int i = lane_index(); i < count; i += kWarpSize) {
    const SoftmaxStats span = spans[i];
    if (!ge_no_ftz(max_logit, span.max_logit)) max_logit = span.max_logit, token = span.argmax;
  }
  return __reduce_min_sync(kAllLanes, ge_no_ftz(max_logit, warp_max(max_logit)) ? token : kIntMax);
}

// Returns the first item whose cumulative weight exceeds `mass`, and subtracts the earlier items'
// weight from `mass` for the next level. An item of weight 0 is never chosen: if rounding leaves
// the total short of `mass`, the result is the last item with a positive weight.
template <typename Weight>
__device__ inline int sample(int count, float& mass, Weight weight_at) {
  int last = 0;
  for (int first = 0; first < count; first += kWarpSize) {
    const int item = first + lane_index();
    const float weight = item < count ? weight_at(item) : 0.0f;
    const float running = warp_inclusive_sum(weight);
    const u32 possible = __ballot_sync(kAllLanes, weight > 0.0f);
    if (const u32 passed = __ballot_sync(kAllLanes, running > mass) & possible) {
      const int lane = __ffs(passed) - 1;
      mass -= __shfl_sync(kAllLanes, running - weight, lane);
      return first + lane;
    }
    if (possible) last = first + kWarpSize - 1 - __clz(possible);
    mass -= __shfl_sync(kAllLanes, running, kWarpSize - 1);
  }
  mass = infinity();
  return last;
}

__device__ inline int sample_token(const LogitRow& row, const SoftmaxStats* spans, int count,
                                   float scale, float uniform) {
  constexpr int kPartSize = kSpanSize / kWarpSize;
  const SoftmaxStats total = combine(spans, count, scale);
  const auto weight = [&](float logit) { return exp_weight(logit, total.max_logit, scale); };
  float mass = uniform * total.exp_sum;
  const int span =
      sample(count, mass, [&](int i) { return spans[i].exp_sum * weight(spans[i].max_logit); });
  int token = span * kSpanSize - row.shift;
  const int part = sample(kWarpSize, mass, [&](int i) {
    float runs[kPartSize / kRunSize][kRunSize], sum = 0.0f;
    row.load(token + i * kPartSize, kRunSize, runs);
#pragma unroll
    for (int j = 0; j < kPartSize; ++j) sum += weight(runs[j / kRunSize][j % kRunSize]);
    return sum;
  });
  token += part * kPartSize;
  return token + sample(kPartSize, mass, [&](int i) { return weight(row.at(token + i)); });
}

extern "C" __global__ void logits_pick_select(const Logits logits, const Ints num_nodes,
                                              const float* __restrict__ temperature,
                                              const float* __restrict__ uniform,
                                              const SoftmaxStats* __restrict__ span_stats,
                                              int* __restrict__ target_predict) {
  const u32 row = grid_warp();
  if (row >= logits.total_rows) return;
  const PickMode mode(logits, row, num_nodes, temperature);
  const SoftmaxStats* spans = span_stats + i64(row) * logits.spans;
  int token = -1;
  if (mode.real) {
    token = mode.sampled
                ? sample_token(LogitRow(logits, row), spans, logits.spans, mode.scale, uniform[row])
                : row_argmax(spans, logits.spans);
    if (!in_range(token, logits.vocabulary)) token = 0;  // only if the row has no legal logit
  }
  if (lane_index() == 0) target_predict[row] = token;
}
