// Online softmax and the epilogue, on tensor-core accumulators. Each warp holds 16 rows.
//
// An accumulator is an array of fragments, each 8 columns wide. In every fragment, a lane holds
// columns 2 * (lane % 4) and the next, of row lane / 4 ([0] and [1]) and of the row 8 below ([2]
// and [3]). `half` selects one of those two rows.
#pragma once

#include "attention/stream_k.cuh"

using Fragment = float[4];

constexpr int kWarpRows = 16;
constexpr int kRowLanes = 4;

__device__ inline int fragment_row(int half) { return lane_index() / kRowLanes + 8 * half; }
__device__ inline int fragment_column() { return 2 * (lane_index() % kRowLanes); }

template <int kFragments>
__device__ inline void soft_cap(const AttentionParams& p, Fragment (&scores)[kFragments]) {
#pragma unroll
  for (int i = 0; i < SOFTCAP * kFragments * 4; ++i)
    scores[i / 4][i % 4] = tanhf(scores[i / 4][i % 4] * p.cap_scale);
}

// The mask is first needed at the end of a request's keys, where a cache miss would delay the CTA.
__device__ inline void prefetch_mask(const AttentionParams& p, const Segment& segment,
                                     int tile_row) {
  const int node = p.node(segment.first_row + tile_row + lane_index() % kWarpRows);
  const i64 row = i64(segment.request.index) * p.slots + node;
  if (node < segment.request.nodes) prefetch_l2(p.visibility + row * ceil_div(p.slots, 32));
}

// Sets masked scores to -inf. The warp's rows start at `first_row`, and its keys at `key`.
template <int kFragments>
__device__ inline void apply_mask(const AttentionParams& p, Request request, int first_row, int key,
                                  Fragment (&scores)[kFragments]) {
  // Four lanes hold the same two rows, so each looks up one 32-key mask word of one row, and they
  // exchange the words by shuffles.
  constexpr int kWords = kFragments / 4;
  const int lane = lane_index(), node = p.node(first_row + fragment_row(lane % 2));
  u32 mask_word = 0;
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    if (word % 2 == 0) mask_word = request.visible(p, node, key + 32 * (word + lane / 2 % 2));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int source_lane = lane - lane % kRowLanes + word % 2 * 2 + half;
      const u32 visible = __shfl_sync(kAllLanes, mask_word, source_lane) >> fragment_column();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool seen = visible >> (i / 2 * 8 + i % 2) & 1;
        if (!seen) scores[4 * word + i / 2][2 * half + i % 2] = -infinity();
      }
    }
  }
}

// Converts two accumulator fragments to the A operand of an mma or wgmma.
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

template <int kFragments>
__device__ inline void rescale_output(Fragment (&acc)[kFragments], const float (&rescale)[2]) {
  if (__ballot_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f)) scale_rows(acc, rescale);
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

// An online softmax with conditional rescaling: the row max moves only when a score passes it by
// more than kMaxSlack. After a segment's first tile that is rare, so a tile seldom needs any
// shuffle, or any multiplication of the output.
struct OnlineSoftmax {
  static constexpr float kMaxSlack = 8.0f;  // in base 2

  float row_max[2] = {-infinity(), -infinity()};
  float row_sum[2] = {};  // over this lane's columns only, until `finish`

  // A large call runs at the card's power limit, and products with zeros take less energy. So a
  // padding row gets a max that turns all its probabilities to 0.
  __device__ void silence_padding(const AttentionParams& p, const Segment& segment, int tile_row) {
    for (int half = 0; half < 2; ++half) {
      const int row = segment.first_row + tile_row + fragment_row(half);
      if (row >= segment.request.nodes * p.group) row_max[half] = 1e30f;
    }
  }

  // Returns whether any of the warp's row maxes has moved. `rescale` gets the factors for the
  // output so far. `scale` must be positive, because it is applied after the max is taken.
  template <int kFragments>
  __device__ bool raise_max(const Fragment (&scores)[kFragments], float scale,
                            float (&rescale)[2]) {
    float lane_max[2];
    bool moves = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float maxes[2] = {scores[0][2 * half], scores[0][2 * half + 1]};  // two chains, for ILP
#pragma unroll
      for (int i = 2; i < 2 * kFragments; ++i)
        maxes[i % 2] = max(maxes[i % 2], scores[i / 2][2 * half + i % 2]);
      lane_max[half] = max(maxes[0], maxes[1]) * scale;
      moves |= lane_max[half] > row_max[half] + kMaxSlack;
      rescale[half] = 1.0f;
    }
    if (!__ballot_sync(kAllLanes, moves)) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float tile_max = warp_max<kRowLanes>(lane_max[half]);
      if (tile_max > row_max[half] + kMaxSlack) {
        rescale[half] = fast_exp2(row_max[half] - tile_max);
        row_max[half] = tile_max;
      }
      row_sum[half] *= rescale[half];
    }
    return true;
  }

  // After `raise_max`, replaces the scores with unnormalised probabilities, and sums those.
  template <int kFragments>
  __device__ void exponentiate(Fragment (&scores)[kFragments], float scale) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int half = i % 2;
      float* const pair = scores[i / 2] + 2 * half;
      const float shift = softmax_shift(row_max[half]);
      for (int j = 0; j < 2; ++j) pair[j] = fast_exp2(fmaf(pair[j], scale, -shift));
      row_sum[half] += pair[0] + pair[1];
    }
  }

  // `finish_row` for the warp's rows, which start at `tile_row`.
  __device__ void finish(const AttentionParams& p, const StreamK& sk, const Segment& segment,
                         int tile_row, float (&factor)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = finish_row(p, sk, segment, tile_row + fragment_row(half), row_max[half],
                                warp_sum<kRowLanes>(row_sum[half]), fragment_column() == 0);
    }
  }
};

// A 4 x 4 transpose among the four lanes of a row: lane i ends with every lane's i-th word.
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

// The epilogue: normalises the warp's rows and stores them from `column` on. The transpose gives
// each lane a fragment's 8 columns, so that every store is 16 bytes.
template <int kFragments>
__device__ inline void store_rows(const AttentionParams& p, const StreamK& sk,
                                  const Segment& segment, int tile_row, int column,
                                  const Fragment (&acc)[kFragments], const float (&factor)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile_row + fragment_row(half);
    const bool exists = segment.first_row + row < p.rows();
    Element* output = segment.destination(p, sk, exists ? row : 0).output + column;
    const auto scaled = [&](float sum) { return fmaf(sum, factor[half], 0.0f); };  // never -0.0
#pragma unroll
    for (int first = 0; first < kFragments; first += kRowLanes) {
      u32 words[kRowLanes];
#pragma unroll
      for (int i = 0; i < kRowLanes; ++i) {
        const Fragment& sum = acc[first + i];
        words[i] = pack(Element{}, scaled(sum[2 * half]), scaled(sum[2 * half + 1]));
      }
      transpose(words);
      const int vector = first + lane_index() % kRowLanes;
      uint4* to = reinterpret_cast<uint4*>(output) + vector;
      if (exists && (VALUE_SIZE % 64 == 0 || column + 8 * vector < VALUE_SIZE))
        *to = {words[0], words[1], words[2], words[3]};
    }
  }
}
