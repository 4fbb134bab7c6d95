// Brackets top-p's cut-off by a histogram of a row's mass, in equal steps down from the best logit.
//
// A sample of the row nearly always gives a bracket that is good enough, which gathering it then
// confirms. Only otherwise is the whole row read for the histogram.
#pragma once

#include "logits/cutoff_search.cuh"

constexpr int kLastStep = kBins - 2;         // of a histogram of mass; the next bin takes the rest
constexpr int kSampleSize = 32 * kSpanSize;  // logits from which a bracket is guessed
constexpr int kGuessMargin = kListSize / 4;  // tokens on each side of a guessed cut-off

// Adding 2^23 to a smaller number leaves the nearest integer in the low bits. A conversion would
// take as long as exp2, since the two share a unit.
constexpr float kRounder = 0x1p23f;
__device__ inline u32 rounded(float sum) {
  return __float_as_uint(sum) - __float_as_uint(kRounder);
}

struct MassHistogram : CutoffSearch {
  const float step;

  // `choose_bin` by mass, with bins that are `step` apart from the best logit down. `each(visit)`
  // calls `visit(best, runs)` with logits of at most `best`. The pass has no branches: whatever
  // lies lower falls in the last bin.
  template <typename Each>
  __device__ int choose_step(Wanted& wanted, Each each) const {
    // Floats from 2^25 up are 4 apart, and their bits can serve as the bin: its offset is 128 times
    // that in 32 bits, which drops the exponent.
    constexpr float kBinRounder = 0x1p25f;
    const float per_step = -4.0f / step;
    return choose_bin<true>(wanted, [&](auto add) {
      each([&](float best, const auto& runs) {
        const auto add_all = [&](auto mass_of) {
#pragma unroll
          for (int i = 0; i < kLaneRuns * kRunSize; ++i) {
            const float logit = runs[i / kRunSize][i % kRunSize];
            const float steps = (logit - max_logit) * per_step + kBinRounder;
            add(__float_as_uint(fminf(steps, kBinRounder + 4 * (kBins - 1))), mass_of(logit));
          }
        };
        if (mass(best) < u32(kRounder) / 2) {
          add_all([&](float logit) { return rounded(weight(logit) * best_mass + kRounder); });
        } else {
          add_all([&](float logit) { return mass(logit); });
        }
      });
    });
  }

  // Narrows the bracket to one step, and a margin for rounding. It takes a pass over the row.
  __device__ void narrow(float& low, float& high, Wanted wanted) const {
    constexpr float kHalfWidth = 0.52f;
    const int bin = choose_step(wanted, [&](auto visit) {
      each_span(low, false, [&](int index, int, const auto& runs) {
        visit(memory.spans[index].max_logit, runs);
      });
    });
    const int last = min(bin, kLastStep);
    high = logit_of(order_of(max_logit - (last - kHalfWidth) * step) + 1);
    low = max_no_ftz(low, max_logit - (last + kHalfWidth) * step);
  }

  // Guesses a bracket from an evenly spread sample of the row. It looks for the mass that top-p
  // leaves out, since that lies in many light tokens, of which a sample gets its fair share.
  __device__ void guess(float& low, float& high, Wanted of_row) const {
    const float share = float(kSampleSize) / row.vocabulary;
    Wanted wanted{0, 1.0f, u32(share * (kTotalMass - of_row.amount))};
    const int chosen = choose_step(wanted, [&](auto visit) {
      constexpr int kPieces = kSampleSize / Span::kStep;
      const int stride = row.vocabulary / (kPieces * kRunSize) * kRunSize;
      for (int i = warp_index(); i < kSampleSize / kSpanSize; i += blockDim.x / kWarpSize) {
        const int first = i * kLaneRuns * stride + (lane_index() + 1) * kRunSize - row.shift;
        float runs[kLaneRuns][kRunSize];
        row.load(first, stride, runs);
        visit(max_logit, runs);
      }
    });
    const int bin = min(chosen, kLastStep);
    const auto tokens = [&](u32 amount, int at) {
      return amount / (weight(max_logit - at * step) * best_mass);
    };
    // The steps that it takes, from the far side of `bin`, to pass `count` tokens of the sample.
    // Infinite if there are not so many.
    const auto steps_to_pass = [&](float count, int direction, int bins) {
      const auto in_bin = [&](int i) {
        return tokens(memory.bins[bin + direction * i], bin + direction * i);
      };
      const int whole = sample(bins, count, in_bin);
      return whole + count / in_bin(whole);
    };
    const u32 above = min(wanted.amount, memory.bins[bin]), below = memory.bins[bin] - above;
    const float margin = share * kGuessMargin;
    const float up = steps_to_pass(tokens(below, bin) + margin, -1, bin + 1);
    const float down = steps_to_pass(tokens(above, bin) + margin, 1, kLastStep + 1 - bin);
    low = max_no_ftz(low, max_logit - (bin - 0.5f + down) * step);
    high = max_no_ftz(low, max_logit - (bin + 0.5f - up) * step);
  }

  // Gathers a guessed bracket. If the list then holds top-p's cut-off, it sets `low` and `high` to
  // that bracket and returns true.
  __device__ bool gather_guess(float& low, float& high, Wanted of_row) const {
    if (row.vocabulary < 2 * kSampleSize) return false;
    float from = low, to;
    guess(from, to, of_row);
    gather(from, to);
    if (!list_fits() || memory.mass_above >= of_row.amount) return false;
    if (from > low && memory.mass_above + listed_mass() < of_row.amount) return false;
    low = from, high = to;
    return true;
  }
};
