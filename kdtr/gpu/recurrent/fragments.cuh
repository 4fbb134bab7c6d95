// The operands of verify_delta_mma.cu, as the lanes of a warp hold them.
// Defined by the launcher: KEY_SIZE; CHANNEL_G and SHARED_TREE, each 0 or 1; those of delta.cuh.
#pragma once

#include "recurrent/delta.cuh"

constexpr int kParts = KEY_SIZE / 32;  // a lane holds 8 neighbouring channels of each part
constexpr int kLaneChannels = 8 * kParts;

// The type in which the state meets keys and queries. Once decayed, they need bfloat16's range.
#if CHANNEL_G
using Operand = bfloat16;
#else
using Operand = T;
#endif
// Whether the state may have more bits than one such operand.
constexpr bool kStateHasLow =
    sizeof(State) > 2 || Operand::kMantissaBits != bfloat16::kMantissaBits || SHARED_TREE;

// A lane's place in an accumulator: rows `lane_row()` and 8 further, columns `lane_column()` and 1
// further.
__device__ inline int lane_row() { return lane_index() / 4; }
__device__ inline int lane_column() { return lane_index() % 4 * 2; }

// Two neighbouring float32 values, each the sum of two 16-bit ones.
struct Split {
  u32 high, low;
};

// A tile of keys or queries, in the order in which lanes read it. A dot product may take the
// channels in any order, so a lane's operands are one 16-byte load and need no ldmatrix.
using Tile = uint4[kParts][kWarpSize];

template <typename Element>
__device__ inline void copy_row(Tile& to, const Element* row) {
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    cp_async(shared_address(&to[part][lane_index()]), row + 32 * part + 4 * lane_column(), true);
}

template <typename Half>
__device__ inline float unpack(u32 pair, int which) {
  return to_float(Half{u16(pair >> 16 * which)});
}

template <typename Half>
__device__ inline Split split(float first, float second) {
  const u32 high = pack(Half{}, first, second);
  return {high, pack(Half{}, first - unpack<Half>(high, 0), second - unpack<Half>(high, 1))};
}

// A warp's [16 channels x 8 nodes] as an A operand: the high parts, then the low ones. These are
// bfloat16 whatever the inputs are, for its range.
struct SplitTile {
  u32 at[4];

  __device__ void set(const float (&values)[4]) {
    const Split top = split<bfloat16>(values[0], values[1]);
    const Split bottom = split<bfloat16>(values[2], values[3]);
    at[0] = top.high, at[1] = bottom.high, at[2] = top.low, at[3] = bottom.low;
  }
};

// Two accumulators, for an operand's high and low parts, so that their mma don't wait for each
// other.
struct Sum {
  float high[4] = {}, low[4] = {};

  __device__ float operator[](int i) const { return high[i] + low[i]; }

  __device__ void add(const SplitTile& tile, Split coefficients) {
    mma(bfloat16{}, high, tile.at, coefficients.high, coefficients.high);
    mma(bfloat16{}, low, tile.at, coefficients.low, coefficients.low);
  }
};

// A lane's channels of one row: 8 neighbouring ones of each part.
template <typename Element>
struct Channels {
  static constexpr int kSize = Vector<Element>::kSize;
  Vector<Element> at[kLaneChannels / kSize];

  __device__ void load(const Element* row) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; i += kSize)
      at[i / kSize] = load_vector(row + i / 8 * 32 + 4 * lane_column() + i % 8);
  }

  // Those of `lane`, from as many tiles as 8 elements need vectors.
  __device__ void read(const Tile* tiles, int lane) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; i += kSize)
      at[i / kSize] =
          load_vector(reinterpret_cast<const Element*>(&tiles[i % 8 / kSize][i / 8][lane]));
  }

  __device__ float operator[](int i) const { return to_float(at[i / kSize].at[i % kSize]); }
};

// A warp's 16 rows of the state, as A operands. A lane holds two neighbouring rows, so that its
// values of v and of the output are pairs in memory.
struct StateRows {
  u32 high[2 * kParts][4], low[2 * kParts][4];
  float unscale[2] = {1, 1};

  template <typename Row>
  __device__ void set(const Row (&rows)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float scale = fit_range(Operand{}, rows[row], unscale[row]);
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) {
        const Split parts = split<Operand>(scale * rows[row][2 * i], scale * rows[row][2 * i + 1]);
        high[i / 2][i % 2 * 2 + row] = parts.high, low[i / 2][i % 2 * 2 + row] = parts.low;
      }
    }
  }

  __device__ void get(float (&rows)[2][kLaneChannels]) const {
#pragma unroll
    for (int i = 0; i < 2 * kLaneChannels; ++i) {
      const int row = i % 2, channel = i / 2, step = channel / 4, at = channel / 2 % 2 * 2 + row;
      rows[row][channel] = unscale[row] * (unpack<Operand>(high[step][at], channel % 2) +
                                           unpack<Operand>(low[step][at], channel % 2));
    }
  }

  __device__ Sum times(const Tile& tile) const {
    Sum sum;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint4 b = tile[part][lane_index()];
      mma(Operand{}, sum.high, high[2 * part], b.x, b.y);
      if (kStateHasLow) mma(Operand{}, sum.low, low[2 * part], b.x, b.y);
      mma(Operand{}, sum.high, high[2 * part + 1], b.z, b.w);
      if (kStateHasLow) mma(Operand{}, sum.low, low[2 * part + 1], b.z, b.w);
    }
    return sum;
  }

  // For a tile that was split too. The product of the two low parts is too small to count.
  __device__ void add_low_part(Sum& sum, const Tile& tile) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint4 b = tile[part][lane_index()];
      mma(Operand{}, sum.high, high[2 * part], b.x, b.y);
      mma(Operand{}, sum.low, high[2 * part + 1], b.z, b.w);
    }
  }

  // The power of two that puts a row's largest entry just under 2^15, the top of float16's range.
  template <typename Row>
  __device__ static float fit_range(float16, const Row& row, float& undo) {
    float largest = 0x1p-100f;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) largest = fmaxf(largest, fabsf(row[i]));
    const u32 exponent = (__float_as_uint(warp_max<4>(largest)) >> 23) - 14;
    undo = __uint_as_float(exponent << 23);
    return __uint_as_float((254 - exponent) << 23);
  }
  template <typename Row>
  __device__ static float fit_range(bfloat16, const Row&, float&) {
    return 1;
  }
};
