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
  constexpr int kPanels = panels(2 * kChannels), kSteps = kLoaderRows / 8 * kPanels;
  // A step fills 8 rows of one panel. The last panel goes first, so that no bytes are overwritten
  // before they are read. With this order of rows, neither loads nor stores have bank conflicts.
  const int lane = lane_index(), row = warp * kLoaderRows + (lane / 8 ^ lane / 4 % 2 * 5);
  const auto panel_of = [](int step) { return kPanels - 1 - step % kPanels; };
  const auto at = [&](int step, int panel, int vector) {
    return state.tile() + panel * kPanelBytes + swizzled(row + step / kPanels * 8, vector);
  };
  // Shared memory answers slowly while wgmmas run, so several steps' loads go out together.
#pragma unroll
  for (int first = 0; first < kSteps; first += WIDEN_BATCH) {
    uint4 raw[WIDEN_BATCH];
#pragma unroll
    for (int i = 0; i < WIDEN_BATCH && first + i < kSteps; ++i) {
      const int panel = panel_of(first + i);
      raw[i] = shared_at<uint4>(at(first + i, panel / 2 * 2, panel % 2 * 4 + lane % 4));
    }
    __syncwarp();  // every lane has read its bytes of these rows
#pragma unroll
    for (int i = 0; i < WIDEN_BATCH && first + i < kSteps; ++i) {
      const u32 to = at(first + i, panel_of(first + i), lane % 4 * 2);
      shared_at<uint4>(to) = widen_eight(raw[i].x, raw[i].y);
      shared_at<uint4>(to ^ 16) = widen_eight(raw[i].z, raw[i].w);
    }
  }
}
