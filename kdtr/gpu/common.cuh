// Types and constants for every kernel. NVRTC has no standard headers, and none is needed.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

[[maybe_unused]] constexpr int kWarpSize = 32;
[[maybe_unused]] constexpr u32 kAllLanes = 0xffffffffu;

template <typename T>
__device__ inline T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

// Whether 0 <= index < count.
__device__ inline bool in_range(int index, int count) { return u32(index) < u32(count); }
