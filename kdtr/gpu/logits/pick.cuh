// Picking one token from a row, for `target_pick` and `tree_sample`. A first pass leaves statistics
// for each span. One warp then makes the pick, since it reads only those and at most one span.
// Defined by the launcher: MASKED, whether there is a grammar mask.
#pragma once

#include "logits/rows.cuh"

// Filled by the launcher, so the layout must match its declaration in Python. Any may be null.
struct Sampling {
  const u32* allowed;
  INTS(num_nodes);
  const float* temperature;
  const float* uniform;
  INTS(seed);  // takes the place of `uniform`
  INTS(top_k);
  const float* top_p;
  const float* min_p;
  int joint_filters;
};

// Whether a row is padding, greedy or sampled.
struct PickMode {
  int request, node;
  bool real, sampled;
  float scale;  // log2(e) / temperature

  __device__ PickMode(const Logits& logits, const Sampling& sampling, int row)
      : request(row / logits.rows), node(row % logits.rows) {
    constexpr float kMaxScale = 3.4e38f;
    const float temperature = sampling.temperature ? sampling.temperature[request] : 0.0f;
    real = !sampling.num_nodes || node < sampling.num_nodes.data[request];
    sampled = temperature > 0.0f;
    scale = sampled ? fminf(kLog2E / temperature, kMaxScale) : 0.0f;
  }
};

// Whether the groups' maxima are the quickest way to top-k's cut-off. A smaller k leaves only a few
// spans to read again, and a larger one nearly every group.
__device__ inline bool suits_groups(int top_k, int spans) {
  return top_k > 12 + spans / 5 && top_k < spans * kSpanGroups<Element> * 3 / 4;
}

__device__ inline u64 splitmix_finalizer(u64 z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// The random number of a sampled row. From a seed it is the reference's `seeded_uniform`.
__device__ inline float row_uniform(const Sampling& sampling, const PickMode& mode, int row) {
  if (!sampling.seed) return sampling.uniform[row];
  const i64 seed = sampling.seed.data[mode.request];
  const u64 state = splitmix_finalizer(seed == int(seed) ? 0 : u64(seed) >> 32);
  const u64 count = (u64(seed) << 32 | mode.node) + 1;
  return float(u32(splitmix_finalizer(state + count * 0x9e3779b97f4a7c15ull) >> 40)) * 0x1p-24f;
}

// A row in which the tokens that the grammar does not allow read as -inf.
struct MaskedRow : LogitRow {
  const u32* allowed;

  __device__ MaskedRow(const Logits& logits, const Sampling& sampling, int index)
      : LogitRow(logits, index), allowed(sampling.allowed) {
    if (MASKED) allowed += i64(index) * ceil_div(vocabulary, 32);
  }

  __device__ u32 word(int index) const {
    return in_range(index, ceil_div(vocabulary, 32)) ? allowed[index] : 0;
  }

  __device__ float at(int token) const {
    const float logit = LogitRow::at(token);
    return !MASKED || word(token >> 5) >> (token & 31) & 1 ? logit : -infinity();
  }

  template <int kRuns>
  __device__ void load(int first, int step, float (&runs)[kRuns][kRunSize]) const {
    u32 bits[kRuns];
#pragma unroll
    for (int run = 0; MASKED && run < kRuns; ++run) {
      const int token = first + run * step, bit = token & 31;
      bits[run] = word(token >> 5) >> bit;
      if (bit > 32 - kRunSize) bits[run] |= word((token >> 5) + 1) << (32 - bit);
    }
    LogitRow::load(first, step, runs);
#pragma unroll
    for (int i = 0; MASKED && i < kRuns * kRunSize; ++i) {
      if (!(bits[i / kRunSize] >> i % kRunSize & 1)) runs[i / kRunSize][i % kRunSize] = -infinity();
    }
  }
};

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

// Reduces a span to its max, and its argmax or sum of exponentials. Called by a whole warp.
__device__ inline SoftmaxStats scan_span(const Span& span, const PickMode& mode) {
  SoftmaxStats stats{span.max_logit, {}};
  if (mode.sampled) {
    stats.exp_sum = span.exp_sum(mode.scale);
  } else {
    stats.argmax = span_argmax(span);
  }
  return stats;
}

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

// Inverts the CDF at three levels: it picks a span, then 32 of its tokens, then one token. `mass`
// is the uniform times the total weight, and `weight` takes a logit. Called by a whole warp.
template <typename SpanWeight, typename Weight>
__device__ inline int draw(const MaskedRow& row, int spans, float mass, SpanWeight span_weight,
                           Weight weight) {
  constexpr int kPartSize = kSpanSize / kWarpSize;
  int token = sample(spans, mass, span_weight) * kSpanSize - row.shift;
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

// The pick of a row without top-k, top-p or min-p. Called by a whole warp.
__device__ inline int plain_pick(const MaskedRow& row, const PickMode& mode,
                                 const SoftmaxStats* spans, int count, float uniform) {
  if (!mode.sampled) return row_argmax(spans, count);
  const SoftmaxStats total = combine(spans, count, mode.scale);
  const auto weight = [&](float logit) { return exp_weight(logit, total.max_logit, mode.scale); };
  const auto span_weight = [&](int i) { return spans[i].exp_sum * weight(spans[i].max_logit); };
  return draw(row, count, uniform * total.exp_sum, span_weight, weight);
}

// A pick is out of range only if its row has no legal logit.
__device__ inline int legal_token(int token, const Logits& logits) {
  return in_range(token, logits.vocabulary) ? token : 0;
}
