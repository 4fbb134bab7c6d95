// The second half of a pick, a warp to a row. A greedy pick takes the best span's token. A draw
// narrows down three times: to a span, to 32 of its tokens, and to one.

#include "logits/pick.cuh"

__device__ inline int best_token(const Summary* spans, int count) {
  float top = -infinity();
  int token = kIntMax;
#pragma unroll 8
  for (int i = lane_index(); i < count; i += kWarpSize) {
    const Summary span = spans[i];
    if (!exactly_at_least(top, span.top)) top = span.top, token = span.token;
  }
  return __reduce_min_sync(kAllLanes, exactly_at_least(top, warp_max(top)) ? token : kIntMax);
}

// The first item at which the running weight passes `mass`, which then loses what came before it.
// An item without weight is never taken: if rounding leaves `mass` unreached, the last other one
// is.
template <typename Weight>
__device__ inline int draw(int count, float& mass, Weight weight_at) {
  int last = 0;
  for (int first = 0; first < count; first += kWarpSize) {
    const int item = first + lane_index();
    const float weight = item < count ? weight_at(item) : 0.0f;
    const float running = warp_running_sum(weight);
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

__device__ inline int drawn_token(const Row& row, const Summary* spans, int count, float sharpness,
                                  float uniform) {
  constexpr int kPartSize = kSpanSize / kWarpSize;
  const Summary whole = combine(spans, count, sharpness);
  const auto weigh = [&](float logit) { return weight_of(logit, whole.top, sharpness); };
  float mass = uniform * whole.weight;
  const int span = draw(count, mass, [&](int i) { return spans[i].weight * weigh(spans[i].top); });
  int token = span * kSpanSize - row.shift;
  const int part = draw(kWarpSize, mass, [&](int i) {
    float runs[kPartSize / kRunSize][kRunSize], sum = 0.0f;
    row.load(token + i * kPartSize, kRunSize, runs);
#pragma unroll
    for (int j = 0; j < kPartSize; ++j) sum += weigh(runs[j / kRunSize][j % kRunSize]);
    return sum;
  });
  token += part * kPartSize;
  return token + draw(kPartSize, mass, [&](int i) { return weigh(row.at(token + i)); });
}

extern "C" __global__ void logits_pick_select(const Logits logits,
                                              const int* __restrict__ num_nodes,
                                              const float* __restrict__ temperature,
                                              const float* __restrict__ uniform,
                                              const Summary* __restrict__ summaries,
                                              int* __restrict__ target_predict) {
  const u32 row = grid_warp();
  if (row >= logits.total_rows) return;
  const Choice choice(logits, row, num_nodes, temperature);
  const Summary* spans = summaries + i64(row) * logits.spans;
  int token = -1;
  if (choice.real) {
    token = choice.sampled
                ? drawn_token(Row(logits, row), spans, logits.spans, choice.sharpness, uniform[row])
                : best_token(spans, logits.spans);
    if (!in_range(token, logits.vocabulary)) token = 0;  // the row has no legal choice
  }
  if (lane_index() == 0) target_predict[row] = token;
}
