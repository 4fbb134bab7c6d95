// Widens a float8 tile in shared memory, for a wgmma that reads it there. It was loaded into every
// other panel, and fills the gaps.
// Defined by the launcher: WIDEN_BATCH, the 16-byte loads that a thread has room for.
#pragma once

#include "attention/tile_loader.cuh"
#include "runtime/fp8.cuh"

__device__ inline uint4 widen_eight(u32 low, u32 high) {
  uint4 wide;
  widen<Element, CacheElement>(low, wide.x, wide.y);
  widen<Element, CacheElement>(high, wide.z, wide.w);
  return wide;
}

// Widens a loader warp's rows of a tile.
template <int kChannels>
__device__ inline void widen_tile(PipeState state, int warp) {
  constexpr int kPairs = panels(kChannels), kSteps = kLoaderRows / 4 * kPairs;
  // A step takes four rows of a pair of panels. With this order of lanes, neither the loads nor
  // the stores have bank conflicts.
  const int lane = lane_index(), panel = (lane / 4 ^ lane / 8) % 2;
  const int row = warp * kLoaderRows + lane / 4 % 2 + lane / 16 * 2;
  const auto at = [&](int step, int vector) {
    const u32 pair = state.tile() + step % kPairs * 2 * kPanelBytes;
    return pair + swizzled(row + step / kPairs * 4, vector);
  };
  // Shared memory answers slowly while wgmmas run, so several steps' loads go out together.
#pragma unroll
  for (int first = 0; first < kSteps; first += WIDEN_BATCH) {
    uint4 raw[WIDEN_BATCH];
#pragma unroll
    for (int i = 0; i < WIDEN_BATCH && first + i < kSteps; ++i)
      raw[i] = shared_at<uint4>(at(first + i, panel * 4 + lane % 4));
    __syncwarp();  // every lane has read its bytes of these rows
#pragma unroll
    for (int i = 0; i < WIDEN_BATCH && first + i < kSteps; ++i) {
      if ((first + i) % kPairs * 2 + 1 == panels(2 * kChannels) && panel) continue;
      const u32 to = at(first + i, lane % 4 * 2) + panel * kPanelBytes;
      shared_at<uint4>(to) = widen_eight(raw[i].x, raw[i].y);
      shared_at<uint4>(to ^ 16) = widen_eight(raw[i].z, raw[i].w);
    }
  }
}
