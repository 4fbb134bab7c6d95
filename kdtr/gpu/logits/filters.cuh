// Top-k, top-p and min-p without a sort. One CTA finds the row's cut-off, the lowest logit that is
// kept, and then draws from the tokens that reach it.
//
// The cut-off is first bracketed. The spans' maxima give a lower bound, which for a small k or a
// peaked row leaves only a few spans to read again. The groups' maxima do so for a larger k. A
// flatter row under top-p needs a histogram.
// Defined by the launcher: TOP_K, 0 if the call has none, which leaves top-p more registers.
#pragma once

#include "logits/mass_histogram.cuh"

// Returns the row's cut-off, and leaves each span's kept mass in `span_mass`.
__device__ inline float find_cutoff(const CutoffSearch& search, int top_k, float top_p, float min_p,
                                    bool joint, const Element* group_maxima) {
  const FilterMemory& memory = search.memory;
  const bool has_k = top_k > 0, has_p = top_p < 1.0f;
  const float by_min_p = min_p > 0.0f ? search.logit_at(log2f(min_p)) : kLowestLogit;
  const Wanted of_row{max(__float2uint_rn(top_p * kTotalMass), 1u), 0.0f};

  // Top-k goes first if there is one. Top-p then measures what it leaves, whatever min-p cuts.
  Wanted wanted = has_k ? Wanted{u32(top_k), 0.0f} : of_row;
  float low = has_k ? kLowestLogit : by_min_p, high = infinity();
  if (!has_k && !has_p) high = low;
  if (!has_k && has_p) {
    // Even if all tokens lay below this, they would hold less than top-p leaves out.
    const float negligible = 0.9f * (1.0f - top_p) * memory.row.exp_sum / search.row.vocabulary;
    low = max_no_ftz(low, search.logit_at(log2f(negligible)));
  }
  float step = 0.0f;  // of a histogram, if the spans' maxima do not bracket top-p's cut-off
  const bool by_groups =
      group_maxima && suits_groups(top_k, search.spans) && search.row.vocabulary > kListSize;
  if ((has_k || has_p) && search.row.vocabulary > kListSize && !by_groups) {
    const float bound =
        top_k > search.spans - search.spans / 4
            ? search.bound_by_threads(wanted)
            : search.radix_select<false>(search.maxima(), low, high, !has_k, wanted);
    if (!has_k && bound == low) step = (search.max_logit - low) / kLastStep;
    low = max_no_ftz(low, bound);
  }
  const MassHistogram histogram{search, step};
  const bool has_steps = step > 1e-30f && step < 1e30f;
  if (by_groups) {
    low = search.gather_best_groups(group_maxima, wanted);
  } else if (has_k) {
    search.gather_from(low);
  } else if (!(has_steps && histogram.gather_guess(low, high, wanted))) {
    if (has_steps) histogram.narrow(low, high, wanted);
    search.gather(low, high);
  }
  if (!has_k && !has_p) return low;

  // Rounding may have left the mass above the bracket just past what is wanted.
  wanted.amount -= min(memory.mass_above, wanted.amount - 1);
  float cutoff = search.select(low, high, !has_k, wanted);
  if (has_k && has_p) {
    if (!search.list_fits()) search.gather(cutoff, high);
    cutoff = search.select(cutoff, high, true, joint ? of_row : Wanted{0, top_p});
  }
  cutoff = max_no_ftz(cutoff, by_min_p);
  search.keep_from(cutoff);
  return cutoff;
}

// The pick of a real row, for the first warp. Called by the whole CTA, once each thread has written
// its part of `memory.spans`. The row's `group_maxima` may be null.
__device__ inline int filtered_pick(const Logits& logits, const Sampling& sampling,
                                    const PickMode& mode, int index, const Element* group_maxima,
                                    FilterMemory& memory) {
  const MaskedRow row(logits, sampling, index);
  int top_k = TOP_K ? sampling.top_k[mode.request] : 0;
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
  const float cutoff =
      find_cutoff(search, top_k, top_p, min_p, sampling.joint_filters, group_maxima);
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
