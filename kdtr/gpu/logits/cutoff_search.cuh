// A CTA's search of one row for a cut-off, the lowest logit that is kept.
//
// The tokens in a bracket around the cut-off are listed in shared memory, and a radix select finds
// it among them. If too many tie for the list, it reads the row instead.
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
  u32 mass_listed;  // of the list, once `listed_mass` has summed it
  int best_groups;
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

// How much a cut-off must keep: an amount, or if that is 0, a share of all that is searched, less
// `spared`.
struct Wanted {
  u32 amount;
  float share;
  u32 spared = 0;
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

  // Calls `visit(load(i), i)` for this thread's share of `count` items, with several loads in
  // flight.
  template <typename Load, typename Visit>
  __device__ void each_loaded(int count, Load load, Visit visit) const {
    constexpr int kLoads = 6;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kLoads * blockDim.x) {
      decltype(load(0)) values[kLoads];
#pragma unroll
      for (int j = 0; j < kLoads; ++j)
        if (first + j * blockDim.x < count) values[j] = load(first + j * blockDim.x);
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (const int i = first + j * blockDim.x; i < count) visit(values[j], i);
      }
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
      const u32 part = min(__float2uint_rn(wanted.share * total), total);
      const u32 amount =
          wanted.amount ? wanted.amount : max(part, wanted.spared + 1) - wanted.spared;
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

  // The k-th best of a few thousand maxima. It nearly always lies within two binades of the best,
  // which for bfloat16 take one pass, so those are searched first.
  template <typename Place>
  __device__ float kth_maximum(Place place, Wanted wanted) const {
    constexpr int kNear = (kBins - 1) << kUnusedBits<bfloat16>;
    const int lowest = order_of(kLowestLogit);
#pragma unroll 1
    for (int low = max(order_of(max_logit), lowest + kNear) - kNear;; low = lowest) {
      const float found = radix_select<false>(place, logit_of(low), infinity(), false, wanted);
      if (order_of(found) > low || low == lowest) return found;
    }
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
    return kth_maximum(own, wanted);
  }

  __device__ void start_list() const {
    __syncthreads();
    for (int i = threadIdx.x; i < spans; i += blockDim.x) memory.span_mass[i] = 0;
    if (threadIdx.x == 0)
      memory.listed = memory.best_groups = memory.mass_above = memory.mass_listed = 0;
    __syncthreads();
  }

  // Lists the tokens of a lane's runs whose bits are set in `inside`.
  __device__ void add_to_list(int first, int step, u32 inside) const {
    if (!inside) return;
    for (int at = atomicAdd(&memory.listed, __popc(inside)); inside && at < kListSize; ++at) {
      const int i = __ffs(inside) - 1;
      memory.list.tokens[at] = first + i / kRunSize * step + i % kRunSize;
      inside &= inside - 1;
    }
  }

  __device__ void finish_list() const {
    __syncthreads();
    const auto load = [&](int i) { return row.data[memory.list.tokens[i]]; };
    each_loaded(list_fits() ? memory.listed : 0, load,
                [&](Element logit, int i) { memory.list.logits[i] = to_float(logit); });
    __syncthreads();
  }

  // Once for each list, which must fit.
  __device__ u32 listed_mass() const {
    u32 mine = 0;
    list()([&](float logit) { mine += mass(logit); });
    if (const u32 sum = warp_sum(mine); lane_index() == 0 && sum)
      atomicAdd(&memory.mass_listed, sum);
    __syncthreads();
    return memory.mass_listed;
  }

  // Lists the tokens from `low` up to `high`, exclusive, and sums each span's mass from `high` up.
  __device__ void gather(float low, float high) const {
    start_list();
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
      add_to_list(first, Span::kStep, inside);
    });
    finish_list();
  }

  // Lists those of a lane's tokens that reach `low`.
  __device__ void list_runs(int first, int step, const float (&runs)[kLaneRuns][kRunSize],
                            float low) const {
    u32 inside = 0;
#pragma unroll
    for (int i = 0; i < kLaneRuns * kRunSize; ++i)
      inside |= u32(ge_no_ftz(runs[i / kRunSize][i % kRunSize], low)) << i;
    add_to_list(first, step, inside);
  }

  // `gather` with nothing above the bracket, which needs no exponentials.
  __device__ void gather_from(float low) const {
    start_list();
    each_span(low, true,
              [&](int, int first, const auto& runs) { list_runs(first, Span::kStep, runs, low); });
    finish_list();
  }

  // Returns the k-th best of the groups' maxima, which is a lower bound of top-k's cut-off, and
  // gathers from there up. It reads only the groups that reach the bound.
  __device__ float gather_best_groups(const Element* maxima, Wanted wanted) const {
    constexpr int kGroupLanes = kGroupSize<Element> / (kLaneRuns * kRunSize);
    constexpr int kAtOnce = 8 / sizeof(Element);
    const auto each_group = [&](auto visit) {
      const auto load = [&](int i) { return reinterpret_cast<const u64*>(maxima)[i]; };
      each_loaded(spans * kSpanGroups<Element> / kAtOnce, load, [&](u64 bits, int i) {
        Element some[kAtOnce];
        memcpy(some, &bits, sizeof bits);
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) visit(to_float(some[j]), i * kAtOnce + j);
      });
    };
    const auto place = [&](auto visit) { each_group([&](float logit, int) { visit(logit); }); };
    const float low = kth_maximum(place, wanted);
    start_list();
    each_group([&](float logit, int group) {
      if (!ge_no_ftz(logit, low)) return;
      if (const int at = atomicAdd(&memory.best_groups, 1); at < kListSize)
        memory.list.logits[at] = group;
    });
    __syncthreads();
    const int lanes = memory.best_groups > kListSize ? 0 : memory.best_groups * kGroupLanes;
    if (threadIdx.x == 0 && !lanes) memory.listed = memory.best_groups;
    for (int lane = threadIdx.x; lane < lanes; lane += blockDim.x) {
      const int group = memory.list.logits[lane / kGroupLanes];
      // A group's lanes take its runs in turn, so that each load uses whole sectors.
      const int first = group * kGroupSize<Element> + lane % kGroupLanes * kRunSize - row.shift;
      float runs[kLaneRuns][kRunSize];
      row.load(first, kGroupLanes * kRunSize, runs);
      list_runs(first, kGroupLanes * kRunSize, runs, low);
    }
    finish_list();
    return low;
  }

  __device__ bool list_fits() const { return memory.listed <= kListSize; }

  // The cut-off in the bracket that was last gathered.
  __device__ float select(float low, float high, bool by_mass, Wanted wanted) const {
    return list_fits() ? radix_select<false>(list(), low, high, by_mass, wanted)
                       : radix_select<true>(whole_row(low), low, high, by_mass, wanted);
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
};
