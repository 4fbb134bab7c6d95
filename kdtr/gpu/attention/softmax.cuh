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
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int node = (first_row + fragment_row(half)) / p.group;
#pragma unroll
    for (int word = 0; word < kFragments / 4; ++word) {
      const u32 visible = request.visible(p, node, key + 32 * word) >> fragment_column();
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

struct Softmax {
  float top[2] = {-infinity(), -infinity()};
  float weight[2] = {};  // over this lane's columns alone

  // Turns scaled scores into weights, and gives the factor that earlier sums must shrink by.
  template <int kFragments>
  __device__ void weigh(Fragment (&scores)[kFragments], float (&kept)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float new_top = top[half];
#pragma unroll
      for (Fragment& each : scores) new_top = max(new_top, max(each[2 * half], each[2 * half + 1]));
      new_top = warp_max<kRowLanes>(new_top);
      const float shift = softmax_shift(new_top);
      kept[half] = new_top == top[half] ? 1.0f : fast_exp2(top[half] - shift);
      top[half] = new_top;
      weight[half] *= kept[half];
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(score - shift);
        weight[half] += score;
      }
    }
  }

  // Writes the warp's rows, from `tile_row` on, in the columns from `column` on.
  template <int kFragments>
  __device__ void store(const Problem& p, const Teams& teams, const Segment& segment, int tile_row,
                        int column, const Fragment (&sums)[kFragments]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_weight = warp_sum<kRowLanes>(weight[half]);
      const int row = tile_row + fragment_row(half);
      if (segment.first_row + row >= p.rows()) continue;
      const bool real = segment.first_row + row < segment.request.nodes * p.group;
      const float factor = reciprocal_or_zero(row_weight);
      const Segment::Destination to = segment.destination(p, teams, row);
      u32* pairs = reinterpret_cast<u32*>(to.output + column + fragment_column());
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const u32 pair =
            pack(Element{}, sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor);
        pairs[i * kRowLanes] = real ? pair : 0;
      }
      if (column + fragment_column() == 0) {
        *to.lse = real ? (top[half] + log2f(row_weight)) * to.lse_factor : -infinity();
      }
    }
  }
};
