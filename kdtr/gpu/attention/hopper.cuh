// What the two Hopper kernels share: swizzled tiles, their wgmma descriptors, and a pipeline of
// STAGES tiles in shared memory that mbarriers synchronise.
// Defined by the launcher: KEY_SIZE and STAGES.
#pragma once

#include "attention/softmax.cuh"
#include "runtime/ptx/hopper_ptx.cuh"

constexpr int kWarpgroupWarps = 4;  // the warps that issue a wgmma together
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
constexpr int kWarpgroupRows = kWarpgroupWarps * kWarpRows;

// A tile is cut into panels of 64 channels, so a panel's row is 128 bytes. The 128-byte swizzle
// XORs the index of each 16-byte vector with its row number, which avoids bank conflicts.
constexpr int kPanelChannels = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = TILE_KEYS * kPanelRowBytes;
__device__ constexpr int panels(int channels) { return (channels - 1) / kPanelChannels + 1; }
constexpr int kTileBytes = panels(KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE) * kPanelBytes;

__device__ inline u32 swizzled(int row, int vector) {
  return row * kPanelRowBytes + (vector ^ row % 8) * 16;
}

// A wgmma shared-memory descriptor without swizzle. `leading_bytes` is the offset to the next group
// of columns, and `stride_bytes` to the next eight rows.
__device__ inline u64 wgmma_descriptor(u32 start, u32 leading_bytes, u32 stride_bytes) {
  return u64(stride_bytes / 16) << 32 | (leading_bytes / 16 << 16) + start / 16;
}

// The descriptor of the operand that starts `offset` bytes into a swizzled tile. The offset is
// added to the low word alone, because a carry would put three more instructions between two
// wgmmas.
__device__ inline u64 tile_descriptor(u32 tile, int offset) {
  constexpr u64 kSwizzle128B = 1ull << 62;
  const u64 start = kSwizzle128B | wgmma_descriptor(tile, kPanelBytes, 8 * kPanelRowBytes);
  return start >> 32 << 32 | (u32(start) + offset / 16);
}

__device__ inline u32 tile_memory() { return shared_address(aligned_shared()); }

template <typename T>
__device__ inline T& shared_at(u32 address) {
  return *reinterpret_cast<T*>(aligned_shared() + (address - tile_memory()));
}

// A stage of the circular pipeline, and the mbarrier phase, which flips at each wrap-around.
struct PipeState {
  u32 stage = 0, phase = 0;

  __device__ u32 tile() const { return tile_memory() + stage * kTileBytes; }

  __device__ PipeState next() const {
    return stage + 1 < STAGES ? PipeState{stage + 1, phase} : PipeState{0, phase ^ 1};
  }

  // Moves to the next stage, and returns the state before the move.
  __device__ PipeState advance() {
    const PipeState old = *this;
    *this = next();
    return old;
  }
};

// One mbarrier for each stage. Every thread arrives, since racecheck does not see that one lane
// can arrive for its warp.
template <int kCount>
struct Mbarriers {
  u64 storage[kCount];

  __device__ u32 at(int index) const { return shared_address(storage) + index * sizeof(u64); }
  __device__ void init(int warpgroups) const {
    if (threadIdx.x < kCount) mbarrier_init(at(threadIdx.x), warpgroups * kWarpgroupThreads);
  }

  // Shared memory answers slowly while wgmmas run. So a main loop tests a stage early, does other
  // work, and then gives the answer to `wait`.
  __device__ bool test(PipeState state) const {
    return mbarrier_test(at(state.stage), state.phase);
  }
  __device__ void wait(PipeState state, bool tested = false) const {
    if (!tested) mbarrier_wait(at(state.stage), state.phase);
  }

  __device__ void arrive(PipeState state) const { mbarrier_arrive(at(state.stage)); }

  __device__ void arrive_after_copies(PipeState state) const {
    cp_async_mbarrier_arrive(at(state.stage));
    arrive(state);
  }
};

// Among warpgroups, a named barrier is quicker than an mbarrier, and its waiters do not poll.
template <int kWarpgroups>
struct NamedBarrier {
  int index;

  __device__ void sync() const { named_barrier(index, kWarpgroups * kWarpgroupThreads); }
  __device__ void arrive() const { named_barrier_arrive(index, kWarpgroups * kWarpgroupThreads); }
};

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

// The byte offset of a tile's `step`-th 16 channels. One wgmma consumes one such step.
__device__ inline int step_offset(int step, int tile_rows = TILE_KEYS) {
  return step / 4 * tile_rows * kPanelRowBytes + step % 4 * 32;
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
  soft_cap(p, scores);
  if (key + TILE_KEYS > bounds.unmasked_end && !segment.request.unmasked(p, key, key + TILE_KEYS)) {
    apply_mask(p, segment.request, segment.first_row + tile_row, key, scores);
  }
  softmax.raise_max(scores, p.scale, rescale);
  softmax.exponentiate(scores, p.scale);
}
