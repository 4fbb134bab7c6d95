// The value warps of transposed.cu: O^T = V^T P^T, and the epilogue.
//
// The warps share the blocks of 16 channels, and each has all rows. In a block of a 16-bit cache, a
// lane has the channels lane / 4 and 8 more. ldmatrix moves float8 values in pairs, so there it has
// 2 * (lane / 4) and the next.
// Defined by the launcher: VALUE_BATCH and VALUE_AHEAD, for `multiply_all`.
#pragma once

#include "attention/transposed.cuh"

constexpr int kChannelBlocks = VALUE_SIZE / 16;
constexpr int kOwnBlocks = ceil_div(kChannelBlocks, VALUE_WARPS);

// Where it can, a warp takes runs of four blocks, so that it stores whole 128-byte lines.
constexpr int kRunBlocks = kOwnBlocks % 4 ? 1 : 4;

// Of the first warp. Each further warp's lies kRunBlocks later.
__device__ constexpr int channel_block(int own) {
  return own / kRunBlocks * kRunBlocks * VALUE_WARPS + own % kRunBlocks;
}

using OutputAcc = RowFragments[kOwnBlocks];

#if WGMMA
struct Probs {
  static constexpr int kOctetBytes = kFragments * kMatrixBytes;  // of 8 keys

  u64 start;

  __device__ void read(const Handover& from) {
    start = wgmma_descriptor(shared_address(from.probs), kOctetBytes, kMatrixBytes);
  }

  __device__ void multiply(RowFragments& acc, const Operand& values, int block) const {
    wgmma<true>(Wide{}, acc, values, moved_descriptor(start, 2 * block * kOctetBytes), true);
  }
};
#else
struct Probs {
  u32 words[kKeyBlocks][kFragments][2];

  __device__ void read(const Handover& from) {
    const u32 mine = shared_address(&from.probs[lane_index() / 8 % 2][0][lane_index() % 8 * 4]);
#pragma unroll
    for (int i = 0; i < kKeyBlocks * kFragments; ++i) {
      const int block = i / kFragments, fragment = i % kFragments;
      ldmatrix_trans(words[block][fragment],
                     mine + (2 * block * kFragments + fragment) * kMatrixBytes);
    }
  }

  __device__ void multiply(RowFragments& acc, const Operand& values, int block) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      mma(Wide{}, acc[i], values, words[block][i][0], words[block][i][1]);
  }
};
#endif

__device__ inline void rescale(OutputAcc& acc, float* factors) {
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    const RowPair<float> factor = row_pair(factors, fragment);
#pragma unroll
    for (int i = 0; i < 4 * kOwnBlocks; ++i) acc[i / 4][fragment][i % 4] *= factor.at[i % 2];
  }
}

__device__ inline Handover& next_handover(const Position& at) {
  shared().handover_full.wait(at.handover);
  return shared().handovers[at.handover.stage];
}

__device__ inline void free_handover(Position& at) {
  shared().handover_empty.arrive(at.handover.advance());
}

// Adds the next tile. The values are read ahead of the probabilities, which frees their stage
// sooner. A warp whose last block lies past the channels reads the tile's padding.
__device__ inline void multiply_values(int warp, Position& at, OutputAcc& acc) {
  constexpr int kBlockBytes = 16 * sizeof(CacheElement);
  static_assert(kOwnBlocks * VALUE_WARPS * kBlockBytes * TILE_KEYS <= kTileBytes);
  const PipeState state = VALUES_IN_KEYS ? at.stage : at.stage.next();
  at.stage = at.stage.next(kTileStages);
  const u32 lane = lane_index(), first_byte = warp * kRunBlocks * kBlockBytes;
  const u32 vector = first_byte % kPanelRowBytes / 16;
  const u32 mine = state.tile() + first_byte / kPanelRowBytes * kPanelBytes +
                   (kFloat8 ? swizzled(lane % 16, vector)
                            : swizzled(lane % 8 + lane / 16 * 8, vector + lane / 8 % 2));
  Probs probs;
  shared().full.wait(state);
  multiply_all<kOwnBlocks * kKeyBlocks, kFloat8 ? 2 : 4, VALUE_BATCH, VALUE_AHEAD>(
      [&](int i, auto& words) {
        const int byte = channel_block(i / kKeyBlocks) * kBlockBytes, key = i % kKeyBlocks * 16;
        ldmatrix_trans(words, (mine ^ byte % kPanelRowBytes) + byte / kPanelRowBytes * kPanelBytes +
                                  key * kPanelRowBytes);
        if (i == kOwnBlocks * kKeyBlocks - 1) shared().empty.arrive(state);
      },
      [&] {
        Handover& from = next_handover(at);
        const int has_factors = from.has_factors;
        probs.read(from);
        if (__builtin_expect(warp_uniform(has_factors), false)) rescale(acc, from.factors);
        if constexpr (WGMMA) {
          for (auto& block : acc) wgmma_fence_operand(block);
        } else {
          free_handover(at);
        }
      },
      [](const auto& words, Operand& values) {
        for (int i = 0; i < 2; ++i)
          widen<Wide, CacheElement, true, !kMissingPowers>(words[i], values[2 * i],
                                                           values[2 * i + 1]);
      },
      [&](int i, const Operand& values) {
        probs.multiply(acc[i / kKeyBlocks], values, i % kKeyBlocks);
      });
  if constexpr (WGMMA) {
    wgmma_wait<0>();
    for (auto& block : acc) wgmma_fence_operand(block);
    free_handover(at);
  }
}

// A lane first gets a pair of neighbouring channels in each block. In a run, four lanes then trade
// their pairs, so that each has 16 bytes of one block.
__device__ inline void store_output(const OutputAcc& acc, int warp, Handover& from) {
  struct alignas(4 * kRunBlocks) Words {
    u32 at[kRunBlocks];
  };
  const int index = fragment_row(0), odd = index % 2, pair = kFloat8 ? index : index / 2 + 4 * odd;
  const int lane_block = warp * kRunBlocks + pair % kRunBlocks;
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    const RowPair<float> factor = row_pair(from.factors, fragment);
    const RowPair<Element*> output = row_pair(from.outputs, fragment);
#pragma unroll
    for (int i = 0; i < 2 * kOwnBlocks; i += kRunBlocks) {
      const int row = i / kOwnBlocks, own = i % kOwnBlocks, block = channel_block(own) + lane_block;
      const auto scaled = [&](float sum) { return fmaf(sum, factor.at[row], 0.0f); };  // never -0.0
      Words words;
#pragma unroll
      for (int j = 0; j < kRunBlocks; ++j) {
        const Fragment& sum = acc[own + j][fragment];
        u32& word = words.at[j] = pack(Element{}, scaled(sum[row]), scaled(sum[2 + row]));
        if (!kFloat8)
          word = prmt(word, __shfl_xor_sync(kAllLanes, word, kRowLanes), odd ? 0x3276 : 0x5410);
      }
      transpose<kFloat8 ? kRowLanes : 2 * kRowLanes>(words.at);
      if (output.at[row] && block < kChannelBlocks)
        reinterpret_cast<Words*>(output.at[row] + 16 * block)[pair / kRunBlocks] = words;
    }
  }
}

__device__ inline void value_warp(const AttentionParams& p, const Segment& segment, Position& at) {
  const int warp = warp_index() % VALUE_WARPS;
  OutputAcc acc = {};
  for (int key = warp_uniform(segment.begin), end = end_of_keys(p, segment); key < end;
       key += TILE_KEYS)
    multiply_values(warp, at, acc);
  store_output(acc, warp, next_handover(at));
  free_handover(at);
}
