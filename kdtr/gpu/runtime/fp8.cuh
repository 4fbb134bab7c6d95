// Widens float8 values to a 16-bit type, exactly, with instructions that sm_80 has.
#pragma once

#include "runtime/ptx/ptx.cuh"

// Two of a word's four values, chosen by a `prmt` selector that also sign-extends each to 16 bits.
// Shifting lines up the two formats' exponent fields, which gives the right value up to a power of
// two. One multiplication corrects that, subnormals included.
template <typename Wide, typename Float8>
__device__ inline u32 widen_pair(u32 word, u32 selector) {
  constexpr int kShift = Wide::kMantissaBits - Float8::kMantissaBits;
  constexpr u32 kBothHalves = 0x10001;
  const u32 pair = prmt(word, selector) << kShift & (0x8000 | 0x7f << kShift) * kBothHalves;
  if constexpr (Wide::kBias == Float8::kBias) return pair;
  constexpr u32 kFactor = (2 * Wide::kBias - Float8::kBias) << Wide::kMantissaBits;
  return multiply_pairs(Wide{}, pair, kFactor * kBothHalves);
}

// Eight float8 values, from two words.
template <typename Wide, typename Float8>
__device__ inline uint4 widen_eight(u32 low, u32 high) {
  return {widen_pair<Wide, Float8>(low, 0x9180), widen_pair<Wide, Float8>(low, 0xb3a2),
          widen_pair<Wide, Float8>(high, 0x9180), widen_pair<Wide, Float8>(high, 0xb3a2)};
}
