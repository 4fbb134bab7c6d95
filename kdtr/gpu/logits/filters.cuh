// Top-k, top-p and min-p without a sort. One CTA finds the row's cut-off, the lowest logit that is
// kept, and then draws from the tokens that reach it.
//
// The cut-off is first bracketed. The spans' maxima give a lower bound, which for a small k or a
// peaked row leaves only a few spans to read again. A flat row under top-p takes one more pass, for
// a histogram of its mass. The tokens in the bracket are then listed in shared memory, and a radix
// select finds the cut-off among them. If too many tie for the list, it reads the row instead.
//
// Masses are integers that add up to 2^31, so the order of the atomics changes no result.
#pragma once

#include "logits/pick.cuh"

[[maybe_unused]] constexpr int kMaxFilterThreads = 1024;
constexpr int kMaxSpans = (1 << 20) / kSpanSize + 1;
constexpr int kBins = 256;
constexpr int kListSize = kBins * kWarpSize / 2;
constexpr float kTotalMass = 0x1p31f;
constexpr float kLowestLogit = -3.40282347e38f;

struct TokenList {
  int tokens[kListSize];
  float logits[kListSize];
};

struct FilterMemory {
  union {
    u32 lane_bins[kBins * kWarpSize];  // a histogram for each lane, so that no banks conflict
    TokenList list;
  };
  SoftmaxStats spans[kMaxSpans];  // filled by the caller
  u32 span_mass[kMaxSpans];       // of the tokens that are known to be kept
  u32 bins[kBins];
  SoftmaxStats row;
  int listed;       // if it exceeds kListSize, the list is not usable
  u32 mass_above;   // the sum of `span_mass` when the list was made
  int chosen_bin;   // kBins if the histogram falls short
  u32 rest_wanted;  // from the chosen bin
};

// An integer that sorts as the logit does, with -0.0 as 0.0. Neighbouring floats differ by 1.
__device__ inline int order_of(float logit) {
  const int bits = __float_as_uint(logit);
  return bits < 0 ? -(bits & kIntMax) : bits;
}

__device__ inline float logit_of(int order) {
  return __uint_as_float(order < 0 ? u32(-order) | 1u << 31 : order);
}

// The low bits of an order, which are 0 for every logit of this type.
template <typename T>
constexpr int kUnusedBits = 23 - T::kMantissaBits;
template <>
[[maybe_unused]] constexpr int kUnusedBits<float> = 0;

// Adding 2^23 to a smaller number leaves the nearest integer in the low bits. A conversion would
// take as long as exp2, since the two share a unit.
constexpr float kRounder = 0x1p23f;
__device__ inline u32 rounded(float sum) {
  return __float_as_uint(sum) - __float_as_uint(kRounder);
}

// How much a cut-off must keep: an amount, or if that is 0, a share of all that is searched.
struct Wanted {
  u32 amount;
  float share;
};

// Every method is called by the whole CTA, and ends at a barrier if it writes shared memory.
struct CutoffSearch {
  const MaskedRow row;
  const int spans;
  const float scale, max_logit, best_mass;
  FilterMemory& memory;

  __device__ float weight(float logit) const { return fast_exp2((logit - max_logit) * scale); }
  __device__ u32 mass(float logit) const { return __float2uint_rn(weight(logit) * best_mass); }

  // The lowest logit whose weight is at least 2^exponent. The best logit always reaches it.
  __device__ float logit_at(float exponent) const {
    const float offset = exponent / scale, logit = fmaxf(max_logit + offset, kLowestLogit);
    return logit_of(min(order_of(logit) + (logit - max_logit < offset), order_of(max_logit)));
  }

  // Calls `visit(index, first_token, runs)` in every lane, for each span with a logit from `low`
  // up.
  template <typename Visit>
  __device__ void each_span(float low, bool backwards, Visit visit) const {
    for (int i = warp_index(); i < spans; i += blockDim.x / kWarpSize) {
      const int index = backwards ? spans - 1 - i : i;
      if (!ge_no_ftz(memory.spans[index].max_logit, low)) continue;
      const int first = index * kSpanSize + lane_index() * kRunSize - row.shift;
      float runs[kLaneRuns][kRunSize];
      row.load(first, Span::kStep, runs);
      visit(index, first, runs);
    }
  }

  // The three places to search. Each calls `visit` with this thread's share of its logits.
  __device__ auto maxima() const {
    return [this](auto visit) {
      for (int i = threadIdx.x; i < spans; i += blockDim.x) visit(memory.spans[i].max_logit);
    };
  }

  __device__ auto list() const {
    return [this](auto visit) {
      for (int i = threadIdx.x; i < memory.listed; i += blockDim.x) visit(memory.list.logits[i]);
    };
  }

  __device__ auto whole_row(float low) const {
    return [this, low](auto visit) {
      each_span(low, false, [&](int, int, const auto& runs) {
#pragma unroll
        for (int i = 0; i < kLaneRuns * kRunSize; ++i) visit(runs[i / kRunSize][i % kRunSize]);
      });
    };
  }

  // Has `fill(add)` make a histogram by calls of `add(bin, amount)`. Returns the first bin at which
  // the running sum reaches `wanted`, or kBins, and leaves in `wanted` what that bin must supply.
  template <bool kForEachLane, typename Fill>
  __device__ int choose_bin(Wanted& wanted, Fill fill) const {
    constexpr int kCopies = kForEachLane ? kWarpSize : 1, kLaneBins = kBins / kWarpSize;
    const int lane = lane_index();
    u32* bins = kForEachLane ? memory.lane_bins : memory.bins;
    for (int i = threadIdx.x; i < kBins * kCopies; i += blockDim.x) bins[i] = 0;
    __syncthreads();
    fill([&](u32 bin, u32 amount) { shared_add<kCopies>(bins + lane % kCopies, bin, amount); });
    __syncthreads();
    if (kForEachLane) {
      for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) {
        u32 sum = 0;
#pragma unroll 8
        for (int i = 0; i < kCopies; ++i) sum += bins[bin * kCopies + (lane + i) % kCopies];
        memory.bins[bin] = sum;
      }
      __syncthreads();
    }
    if (threadIdx.x < kWarpSize) {
      u32 amounts[kLaneBins], sum = 0;
#pragma unroll
      for (int i = 0; i < kLaneBins; ++i) sum += amounts[i] = memory.bins[lane * kLaneBins + i];
      const u32 running = warp_inclusive_sum(sum);
      const u32 total = __shfl_sync(kAllLanes, running, kWarpSize - 1);
      const u32 amount = wanted.amount ? wanted.amount
                                       : max(min(__float2uint_rn(wanted.share * total), total), 1u);
      if (lane == 0 && total < amount) memory.chosen_bin = kBins;
      u32 before = running - sum;
#pragma unroll
      for (int i = 0; i < kLaneBins; before += amounts[i++]) {
        if (before < amount && before + amounts[i] >= amount)
          memory.chosen_bin = lane * kLaneBins + i, memory.rest_wanted = amount - before;
      }
    }
    __syncthreads();
    wanted.amount = memory.rest_wanted;
    return memory.chosen_bin;
  }

  // The highest logit such that those from it up to `high`, exclusive, hold what is `wanted`: a
  // count of tokens or their mass. It is `low` if there is none above that.
  template <bool kForEachLane, typename Place>
  __device__ float radix_select(Place place, float low, float high, bool by_mass,
                                Wanted wanted) const {
    constexpr int kShift = kUnusedBits<Element>;
    int top = min(order_of(high) - 1, order_of(max_logit)) >> kShift;
    const int bottom = ((order_of(low) - 1) >> kShift) + 1;
    if (top < bottom) return low;
    for (u32 range = u32(top) - u32(bottom); range;) {
      const int shift = max(24 - __clz(range), 0);
      const int bin = choose_bin<kForEachLane>(wanted, [&](auto add) {
        place([&](float logit) {
          const u32 below = u32(top) - u32(order_of(logit) >> kShift);
          if (below <= range) add(below >> shift, by_mass ? mass(logit) : 1);
        });
      });
      if (bin == kBins) return low;
      top = u32(top) - (u32(bin) << shift);
      range = min(range - (u32(bin) << shift), (1u << shift) - 1);
    }
    return logit_of(u32(top) << kShift);
  }

  // A lower bound of top-k's cut-off, for a k near or above the number of spans. It comes from the
  // maxima of eight parts of each thread's logits, which takes a pass over the row.
  __device__ float bound_by_threads(Wanted wanted) const {
    float best[kRunSize];
    for (float& each : best) each = -infinity();
    each_span(kLowestLogit, false, [&](int, int, const auto& runs) {
#pragma unroll
      for (int i = 0; i < kLaneRuns * kRunSize; ++i)
        best[i % kRunSize] = max_no_ftz(best[i % kRunSize], runs[i / kRunSize][i % kRunSize]);
    });
    const auto own = [&](auto visit) {
#pragma unroll
      for (float logit : best) visit(logit);
    };
    return radix_select<true>(own, kLowestLogit, infinity(), false, wanted);
  }

  // Lists the tokens from `low` up to `high`, exclusive, and sums each span's mass from `high` up.
  __device__ void gather(float low, float high) const {
    __syncthreads();
    for (int i = threadIdx.x; i < spans; i += blockDim.x) memory.span_mass[i] = 0;
    if (threadIdx.x == 0) memory.listed = 0, memory.mass_above = 0;
    __syncthreads();
    // Backwards, since the end of the row is the likeliest to be in the L2 cache still.
    each_span(low, true, [&](int index, int first, const auto& runs) {
      u32 inside = 0;
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kLaneRuns * kRunSize; ++i) {
        const float logit = runs[i / kRunSize][i % kRunSize], term = weight(logit);
        const bool above = ge_no_ftz(logit, high);
        if (above) sums[i % 2] += term;
        if (ge_no_ftz(logit, low) && !above) inside |= 1u << i;
      }
      const u32 sum = __float2uint_rn(warp_sum(sums[0] + sums[1]) * best_mass);
      if (lane_index() == 0 && sum) atomicAdd(&memory.mass_above, memory.span_mass[index] = sum);
      if (!inside) return;
      for (int at = atomicAdd(&memory.listed, __popc(inside)); inside && at < kListSize; ++at) {
        const int i = __ffs(inside) - 1;
        memory.list.tokens[at] = first + i / kRunSize * Span::kStep + i % kRunSize;
        inside &= inside - 1;
      }
    });
    __syncthreads();
    for (int i = threadIdx.x; list_fits() && i < memory.listed; i += blockDim.x)
      memory.list.logits[i] = row.LogitRow::at(memory.list.tokens[i]);
    __syncthreads();
  }

  __device__ bool list_fits() const { return memory.listed <= kListSize; }

  // The cut-off in the bracket that was last gathered.
  __device__ float select(float low, float high, bool by_mass, Wanted wanted) const {
    return list_fits() ? radix_select<false>(list(), low, high, by_mass, wanted)
                       : radix_select<true>(whole_row(low), low, high, by_mass, wanted);
  }

  // Narrows the bracket to one of 254 equal steps down from the best logit, and a margin for
  // rounding. The row's pass has no branches: whatever lies lower falls in the last bins.
  __device__ void narrow(float& low, float& high, Wanted wanted) const {
    constexpr float kHalfWidth = 0.52f;
    // Floats from 2^25 up are 4 apart, and their bits can serve as the bin: its offset is 128 times
    // that in 32 bits, which drops the exponent.
    constexpr float kBinRounder = 0x1p25f;
    const float step = (max_logit - low) / (kBins - 2), per_step = -4.0f / step;
    if (!(step > 1e-30f && step < 1e30f)) return;
    const int bin = choose_bin<true>(wanted, [&](auto add) {
      each_span(low, false, [&](int index, int, const auto& runs) {
        const auto add_all = [&](auto mass_of) {
#pragma unroll
          for (int i = 0; i < kLaneRuns * kRunSize; ++i) {
            const float logit = runs[i / kRunSize][i % kRunSize];
            const float steps = (logit - max_logit) * per_step + kBinRounder;
            add(__float_as_uint(fminf(steps, kBinRounder + 4 * (kBins - 1))), mass_of(logit));
          }
        };
        if (mass(memory.spans[index].max_logit) < u32(kRounder) / 2) {
          add_all([&](float logit) { return rounded(weight(logit) * best_mass + kRounder); });
        } else {
          add_all([&](float logit) { return mass(logit); });
        }
      });
    });
    const int last = min(bin, kBins - 2);
    high = logit_of(order_of(max_logit - (last - kHalfWidth) * step) + 1);
    low = max_no_ftz(low, max_logit - (last + kHalfWidth) * step);
  }

  // Completes `span_mass` for a cut-off in the bracket that was last gathered.
  __device__ void keep_from(float cutoff) const {
    if (!list_fits()) return gather(cutoff, cutoff);
    for (int i = threadIdx.x; i < memory.listed; i += blockDim.x) {
      const float logit = memory.list.logits[i];
      if (ge_no_ftz(logit, cutoff))
        atomicAdd(&memory.span_mass[(memory.list.tokens[i] + row.shift) / kSpanSize], mass(logit));
    }
    __syncthreads();
  }

  // Returns the row's cut-off, and leaves each span's kept mass in `span_mass`.
  __device__ float find(int top_k, float top_p, float min_p, bool joint) const {
    const bool has_k = top_k > 0, has_p = top_p < 1.0f;
    const float by_min_p = min_p > 0.0f ? logit_at(log2f(min_p)) : kLowestLogit;
    const Wanted of_row{max(__float2uint_rn(top_p * kTotalMass), 1u), 0.0f};

    // Top-k goes first if there is one. Top-p then measures what it leaves, whatever min-p cuts.
    Wanted wanted = has_k ? Wanted{u32(top_k), 0.0f} : of_row;
    float low = has_k ? kLowestLogit : by_min_p, high = infinity();
    if (!has_k && !has_p) high = low;
    if (!has_k && has_p) {
      // Even if all tokens lay below this, they would hold less than top-p leaves out.
      const float negligible = 0.9f * (1.0f - top_p) * memory.row.exp_sum / row.vocabulary;
      low = max_no_ftz(low, logit_at(log2f(negligible)));
    }
    if ((has_k || has_p) && row.vocabulary > kListSize) {
      const float bound = top_k > spans - spans / 4
                              ? bound_by_threads(wanted)
                              : radix_select<false>(maxima(), low, high, !has_k, wanted);
      if (!has_k && bound == low) narrow(low, high, wanted);
      low = max_no_ftz(low, bound);
    }
    gather(low, high);
    if (!has_k && !has_p) return low;

    // Rounding may have left the mass above the bracket just past what is wanted.
    wanted.amount -= min(memory.mass_above, wanted.amount - 1);
    float cutoff = select(low, high, !has_k, wanted);
    if (has_k && has_p) {
      if (!list_fits()) gather(cutoff, high);
      cutoff = select(cutoff, high, true, joint ? of_row : Wanted{0, top_p});
    }
    cutoff = max_no_ftz(cutoff, by_min_p);
    keep_from(cutoff);
    return cutoff;
  }
};

// The pick of a real row, for the first warp. Called by the whole CTA, once each thread has written
// its part of `memory.spans`.
__device__ inline int filtered_pick(const Logits& logits, const Sampling& sampling,
                                    const PickMode& mode, int index, FilterMemory& memory) {
  const MaskedRow row(logits, sampling, index);
  int top_k = sampling.top_k ? sampling.top_k[mode.request] : 0;
  const float top_p = sampling.top_p ? sampling.top_p[mode.request] : 1.0f;
  const float min_p = sampling.min_p ? sampling.min_p[mode.request] : 0.0f;
  const float uniform = mode.sampled ? row_uniform(sampling, mode, index) : 0.0f;
  const bool first_warp = warp_index() == 0;
  if (top_k >= logits.vocabulary) top_k = 0;
  __syncthreads();
  if (!mode.sampled || !(top_k > 0 || top_p < 1.0f || min_p > 0.0f)) {
    if (!first_warp) return 0;
    return legal_token(plain_pick(row, mode, memory.spans, logits.spans, uniform), logits);
  }

  if (first_warp) {
    const SoftmaxStats stats = combine(memory.spans, logits.spans, mode.scale);
    if (lane_index() == 0) memory.row = stats;
  }
  __syncthreads();
  if (!(memory.row.exp_sum > 0.0f)) return 0;  // no legal logit, or +inf
  const float max_logit = memory.row.max_logit, best_mass = kTotalMass / memory.row.exp_sum;
  const CutoffSearch search{row, logits.spans, mode.scale, max_logit, best_mass, memory};
  const float cutoff = search.find(top_k, top_p, min_p, sampling.joint_filters);
  if (!first_warp) return 0;

  u32 kept = 0;
  for (int i = lane_index(); i < logits.spans; i += kWarpSize) kept += memory.span_mass[i];
  const auto span_weight = [&](int i) { return float(memory.span_mass[i]); };
  const auto weight = [&](float logit) {
    return ge_no_ftz(logit, cutoff) ? search.weight(logit) * best_mass : 0.0f;
  };
  return legal_token(draw(row, logits.spans, uniform * warp_sum(kept), span_weight, weight),
                     logits);
}
