// What every tensor-core kernel does with its scores and its rows.
//
// An accumulator is an array of fragments, each 16 x 8. In every fragment, a lane holds columns
// 2 * (lane % 4) and the next, of row lane / 4 ([0] and [1]) and of the row 8 below ([2] and [3]).
// `half` selects one of those two rows.
#pragma once

#include "attention/stream_k.cuh"

using Fragment = float[4];

constexpr int kRowLanes = 4;

__device__ inline int fragment_row(int half) { return lane_index() / kRowLanes + 8 * half; }
__device__ inline int fragment_column() { return 2 * (lane_index() % kRowLanes); }

// A minimax polynomial, within 2^-23 of tanh(x), relatively, for |x| below kNearZero.
constexpr float kNearZero = 0.6f;
__device__ inline float tanh_near_zero(float x) {
  const float square = x * x;
  float sum = fmaf(0.015612628f, square, -0.052211802f);
  sum = fmaf(fmaf(sum, square, 0.13313116f), square, -0.33332598f);
  return fmaf(x * square, sum, x);
}

// Most tiles have no score near the cap, so they need only the polynomial, which is a third of
// tanh's work. A score gets the same bits either way.
template <int kFragments>
__device__ inline void soft_cap(float cap_scale, Fragment (&scores)[kFragments]) {
  if (!SOFTCAP) return;
  const auto each_score = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kFragments * 4; ++i) visit(scores[i / 4][i % 4]);
  };
  float largest = 0.0f;
  each_score([&](float& x) { largest = max(largest, fabsf(x *= cap_scale)); });
  if (!__ballot_sync(kAllLanes, largest >= kNearZero))
    return each_score([](float& x) { x = tanh_near_zero(x); });
  each_score([](float& x) {
    const float far = 1.0f - __fdividef(2.0f, 1.0f + fast_exp2(2 * kLog2E * fabsf(x)));
    x = fabsf(x) < kNearZero ? tanh_near_zero(x) : copysignf(far, x);
  });
}

// The online softmax moves a row's max only when a score passes it by more than this, in base 2.
constexpr float kMaxSlack = 8.0f;

// A smaller scale does not count as positive.
[[maybe_unused]] constexpr float kLeastScale = 1e-30f;

// A large call runs at the card's power limit, and products with zeros take less energy. So a
// padding row gets this max, which turns all its probabilities to 0.
constexpr float kSilencingMax = 1e30f;

// The mask is first needed at the end of a request's keys, where a cache miss would delay the CTA.
__device__ inline void prefetch_mask(const AttentionParams& p, const Segment& segment,
                                     int tile_row) {
  const int node = p.node(segment.first_row + tile_row);
  const i64 row = i64(segment.request.index) * p.slots + node;
  if (node < segment.request.nodes) prefetch_l2(p.visibility + row * ceil_div(p.slots, 32));
}

// Multiplies each of a lane's two rows by its own factor.
template <int kFragments>
__device__ inline void scale_rows(Fragment (&fragments)[kFragments], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kFragments * 4; ++i) fragments[i / 4][i % 4] *= factor[i % 4 / 2];
}

// Given a row's max and its whole sum, returns the factor that normalises its output, which is 0 in
// a padding row. It also writes the lse, if `write_lse`.
__device__ inline float finish_row(const AttentionParams& p, const StreamK& sk,
                                   const Segment& segment, int tile_row, float row_max,
                                   float row_sum, bool write_lse) {
  const int row = segment.first_row + tile_row;
  const bool real = row < segment.request.nodes * p.group;
  float rescale = 1.0f;
  if (p.sinks && segment.starts_unit)
    rescale = add_sink(p.sinks[p.head(segment.kv_head, row)], row_max, row_sum);
  const float factor = real ? rescale * p.value_scale * reciprocal_or_zero(row_sum) : 0.0f;
  if (write_lse && row < p.rows()) {
    const Segment::Destination to = segment.destination(p, sk, tile_row);
    *to.lse = real ? (row_max + log2f(row_sum)) * to.lse_factor : -infinity();
  }
  return factor;
}

// A transpose among kCount lanes that lie kStride apart: the i-th ends with every one's i-th word.
template <int kStride, int kCount>
__device__ inline void transpose(u32 (&words)[kCount]) {
#pragma unroll
  for (int bit = 1; bit < kCount; bit *= 2) {
    const bool upper = lane_index() & bit * kStride;
#pragma unroll
    for (int low = 0; low < kCount; ++low) {
      if (low & bit) continue;
      const u32 mine = upper ? words[low] : words[low + bit];
      const u32 other = __shfl_xor_sync(kAllLanes, mine, bit * kStride);
      words[low] = upper ? other : words[low];
      words[low + bit] = upper ? words[low + bit] : other;
    }
  }
}
