// What the two Hopper kernels share. Both have the query rows as the left operand of their wgmmas,
// and the cache as the right one, in shared memory.
#pragma once

#define WGMMA_COLUMNS TILE_KEYS

#include "attention/softmax.cuh"
#include "attention/tile_loader.cuh"

constexpr int kWarpgroupRows = kWarpgroupWarps * kWarpRows;
constexpr int kPanelChannels = kPanelRowBytes / sizeof(Element);

using Scores = Fragment[TILE_KEYS / 8];

// Loads a warp's 16 query rows into registers, which halves what Q K^T reads from shared memory.
template <int kSteps>
__device__ inline void load_queries(u32 tile, int first_row, u32 (&queries)[kSteps][4]) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    const u32 panel = tile + i / 4 * kWarpgroupRows * kPanelRowBytes;
    ldmatrix(queries[i], panel + swizzled(first_row + lane % 16, i % 4 * 2 + lane / 16));
  }
}

// What the main loop needs of its segment for every tile. It is copied to registers, because reads
// of shared memory are slow while wgmmas run.
struct KeyBounds {
  int end, unmasked_end;

  __device__ KeyBounds(const AttentionParams& p, const Segment& segment) : end(segment.end) {
    const Request& request = segment.request;
    unmasked_end = request.unmasked(p, segment.begin, request.prefix) ? request.prefix : 0;
  }
};

// Masks a tile's scores if needed, and applies the online softmax. The wgmma that computes them
// must have completed, and the scale must be positive.
__device__ inline void mask_and_softmax(const AttentionParams& p, const Segment& segment,
                                        KeyBounds bounds, int tile_row, int key,
                                        OnlineSoftmax& softmax, Scores& scores,
                                        float (&rescale)[2]) {
  wgmma_fence_operand(scores);
  soft_cap(p.cap_scale, scores);
  if (key + TILE_KEYS > bounds.unmasked_end && !segment.request.unmasked(p, key, key + TILE_KEYS)) {
    apply_mask(p, segment.request, segment.first_row + tile_row, key, scores);
  }
  softmax.raise_max(scores, p.scale, rescale);
  softmax.exponentiate<TILE_KEYS / 8>(scores, p.scale);
}
