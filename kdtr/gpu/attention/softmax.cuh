// The online softmax and the epilogue of the kernels in which each warp holds 16 rows.
#pragma once

#include "attention/rows.cuh"

constexpr int kWarpRows = 16;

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

template <int kFragments>
__device__ inline void rescale_output(Fragment (&acc)[kFragments], const float (&rescale)[2]) {
  if (__ballot_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f)) scale_rows(acc, rescale);
}

// An online softmax with conditional rescaling: the row max moves only when a score passes it by
// more than kMaxSlack. After a segment's first tile that is rare, so a tile seldom needs any
// shuffle, or any multiplication of the output.
struct OnlineSoftmax {
  float row_max[2] = {-infinity(), -infinity()};
  float row_sum[2] = {};  // over this lane's columns only, until `finish`

  __device__ void silence_padding(const AttentionParams& p, const Segment& segment, int tile_row) {
    for (int half = 0; half < 2; ++half) {
      const int row = segment.first_row + tile_row + fragment_row(half);
      if (row >= segment.request.nodes * p.group) row_max[half] = kSilencingMax;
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
  __device__ void exponentiate(Fragment* scores, float scale) {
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

// The epilogue: normalises the warp's rows and stores them from `column` on. The transpose gives
// each lane a fragment's 8 columns, so that a store is up to 16 bytes.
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
      transpose<1>(words);
      const int channel = 8 * (first + lane_index() % kRowLanes);
#pragma unroll
      for (int c = 0; c < 8; c += kPieceChannels) {
        OutputPiece piece;
        memcpy(&piece, words + c / 2, sizeof piece);
        if (exists && (VALUE_SIZE % 64 == 0 || column + channel + c < VALUE_SIZE))
          *reinterpret_cast<OutputPiece*>(output + channel + c) = piece;
      }
    }
  }
}
