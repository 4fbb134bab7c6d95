// Online softmax on tensor-core accumulators, 16 rows to a warp.
//
// An accumulator is an array of fragments, each 8 columns wide. Of every fragment, a lane holds
// columns 2 * (lane % 4) and the next, in row lane / 4 ([0] and [1]) and 8 rows on ([2] and [3]).
#pragma once

#include "attention/schedule.cuh"

using Fragment = float[4];

constexpr int kWarpRows = 16;
constexpr int kRowLanes = 4;

__device__ inline int fragment_row(int half) { return lane_index() / kRowLanes + 8 * half; }
__device__ inline int fragment_column() { return 2 * (lane_index() % kRowLanes); }

// Sets the scores of hidden keys to -inf. The warp's rows start at `first_row`, its keys at `key`.
template <int kFragments>
__device__ inline void hide_keys(const Problem& p, Request request, int first_row, int key,
                                 Fragment (&scores)[kFragments]) {
  // Four lanes hold the same two rows, so each looks up 32 keys of one, and they share.
  constexpr int kWords = kFragments / 4;
  const int lane = lane_index(), node = (first_row + fragment_row(lane % 2)) / p.group;
  u32 found = 0;
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    if (word % 2 == 0) found = request.visible(p, node, key + 32 * (word + lane / 2 % 2));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int finder = lane - lane % kRowLanes + word % 2 * 2 + half;
      const u32 visible = __shfl_sync(kAllLanes, found, finder) >> fragment_column();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool seen = visible >> (i / 2 * 8 + i % 2) & 1;
        if (!seen) scores[4 * word + i / 2][2 * half + i % 2] = -infinity();
      }
    }
  }
}

// Two fragments as the left operand of a product.
__device__ inline void pack_operand(const Fragment& left, const Fragment& right,
                                    u32 (&operand)[4]) {
  operand[0] = pack(Element{}, left[0], left[1]);
  operand[1] = pack(Element{}, left[2], left[3]);
  operand[2] = pack(Element{}, right[0], right[1]);
  operand[3] = pack(Element{}, right[2], right[3]);
}

// Multiplies each of a lane's two rows by its own factor.
template <int kFragments>
__device__ inline void scale_rows(Fragment (&fragments)[kFragments], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kFragments * 4; ++i) fragments[i / 4][i % 4] *= factor[i % 4 / 2];
}

// After the first few tiles a row's maximum seldom moves, and then there is nothing to do.
template <int kFragments>
__device__ inline void shrink_sums(Fragment (&sums)[kFragments], const float (&kept)[2]) {
  if (__ballot_sync(kAllLanes, kept[0] != 1.0f || kept[1] != 1.0f)) scale_rows(sums, kept);
}

struct Softmax {
  float top[2] = {-infinity(), -infinity()};
  float weight[2] = {};  // over this lane's columns alone

  // Turns scores into weights, and gives the factor that earlier sums must shrink by. `scale` must
  // be positive.
  template <int kFragments>
  __device__ void weigh(Fragment (&scores)[kFragments], float scale, float (&kept)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tops[2] = {-infinity(), -infinity()}, sums[2] = {};  // two chains hide the latency
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        tops[i % 2] = max(tops[i % 2], scores[i / 2][2 * half + i % 2]);
      const float new_top = max(top[half], warp_max<kRowLanes>(max(tops[0], tops[1])) * scale);
      const float shift = softmax_shift(new_top);
      kept[half] = new_top == top[half] ? 1.0f : fast_exp2(top[half] - shift);
      top[half] = new_top;
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(fmaf(score, scale, -shift));
        sums[i % 2] += score;
      }
      weight[half] = weight[half] * kept[half] + (sums[0] + sums[1]);
    }
  }

  // Gives the factors that normalise the sums of the warp's rows, which start at `tile_row`, and
  // writes their lse if asked to.
  __device__ void finish(const Problem& p, const Teams& teams, const Segment& segment, int tile_row,
                         bool write_lse, float (&factor)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_weight = warp_sum<kRowLanes>(weight[half]);
      const int row = tile_row + fragment_row(half);
      const bool real = segment.first_row + row < segment.request.nodes * p.group;
      factor[half] = real ? reciprocal_or_zero(row_weight) : 0.0f;
      if (write_lse && fragment_column() == 0 && segment.first_row + row < p.rows()) {
        const Segment::Destination to = segment.destination(p, teams, row);
        *to.lse = real ? (top[half] + log2f(row_weight)) * to.lse_factor : -infinity();
      }
    }
  }
};

// Among the four lanes of a row, lane i ends with every lane's i-th word.
__device__ inline void transpose(u32 (&words)[kRowLanes]) {
#pragma unroll
  for (int bit = 1; bit < kRowLanes; bit *= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int low = 0; low < kRowLanes; ++low) {
      if (low & bit) continue;
      const u32 other = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? other : words[low];
      words[low + bit] = upper ? words[low + bit] : other;
    }
  }
}

// Writes the warp's rows in the columns from `column` on, a whole fragment's width to each lane.
template <int kFragments>
__device__ inline void store_rows(const Problem& p, const Teams& teams, const Segment& segment,
                                  int tile_row, int column, const Fragment (&sums)[kFragments],
                                  const float (&factor)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile_row + fragment_row(half);
    const bool exists = segment.first_row + row < p.rows();
    Element* output = segment.destination(p, teams, exists ? row : 0).output + column;
    const auto scaled = [&](float sum) { return fmaf(sum, factor[half], 0.0f); };  // never -0.0
#pragma unroll
    for (int first = 0; first < kFragments; first += kRowLanes) {
      u32 words[kRowLanes];
#pragma unroll
      for (int i = 0; i < kRowLanes; ++i) {
        const Fragment& sum = sums[first + i];
        words[i] = pack(Element{}, scaled(sum[2 * half]), scaled(sum[2 * half + 1]));
      }
      transpose(words);
      uint4* to = reinterpret_cast<uint4*>(output) + first + lane_index() % kRowLanes;
      if (exists) *to = {words[0], words[1], words[2], words[3]};
    }
  }
}
