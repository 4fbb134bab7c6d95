// Widens float8 values to a 16-bit type, exactly.
#pragma once

#include "runtime/ptx/ptx.cuh"

// Two of a word's four values, with instructions that sm_80 has. `prmt` sign-extends each to 16
// bits. Shifting lines up the two formats' exponent fields, which gives the right value up to a
// power of two. If kCorrected, one multiplication undoes that, subnormals included.
template <typename Wide, typename Float8, bool kCorrected>
__device__ inline u32 widen_pair(u32 word, u32 low_byte, u32 high_byte) {
  constexpr int kShift = Wide::kMantissaBits - Float8::kMantissaBits;
  constexpr u32 kBothHalves = 0x10001;
  const u32 extended = prmt(word, 0, 0x8080 | low_byte * 0x11 | high_byte * 0x1100);
  const u32 pair = extended << kShift & (0x8000 | 0x7f << kShift) * kBothHalves;
  if constexpr (Wide::kBias == Float8::kBias || !kCorrected) return pair;
  constexpr u32 kFactor = (2 * Wide::kBias - Float8::kBias) << Wide::kMantissaBits;
  return multiply_pairs(Wide{}, pair, kFactor * kBothHalves);
}

// A word's four values as two pairs: its halves, or with kAlternate its even and its odd bytes.
template <typename Wide, typename Float8, bool kAlternate = false, bool kCorrected = true>
__device__ inline void widen(u32 word, u32& first, u32& second) {
#if __CUDA_ARCH__ >= 890
  if constexpr (Wide::kBias == float16::kBias && Float8::kBias == float8_e4m3fn::kBias) {
    if (kAlternate) word = prmt(word, 0, 0x3120);
    first = e4m3_pair_to_float16(word), second = e4m3_pair_to_float16(word >> 16);
    return;
  }
#endif
  first = widen_pair<Wide, Float8, kCorrected>(word, 0, kAlternate ? 2 : 1);
  second = widen_pair<Wide, Float8, kCorrected>(word, kAlternate ? 1 : 2, 3);
}
