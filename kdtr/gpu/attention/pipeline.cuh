// The tiles of the cache in shared memory, and the ring of STAGES stages that they pass through.
// Defined by the launcher: KEY_SIZE; STAGES; KEY_SPREAD and VALUE_SPREAD, which are 2 for a float8
// tile that is loaded into every other panel, to be widened in place, and otherwise 1.
#pragma once

#include "attention/stream_k.cuh"
#include "runtime/ptx/async_ptx.cuh"

constexpr int kWarpgroupWarps = 4;  // the warps that issue a wgmma together
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

// A tile is cut into panels, which hold 128 bytes of each row. The 128-byte swizzle XORs the index
// of each 16-byte vector with its row number, which avoids bank conflicts.
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = TILE_KEYS * kPanelRowBytes;

__device__ constexpr int panels(int row_bytes) { return ceil_div(row_bytes, kPanelRowBytes); }

__device__ inline u32 swizzled(int row, int vector) {
  return row * kPanelRowBytes + (vector ^ row % 8) * 16;
}

constexpr int kKeyPanels = panels(KEY_SIZE * sizeof(CacheElement) * KEY_SPREAD);
constexpr int kValuePanels = panels(VALUE_SIZE * sizeof(CacheElement) * VALUE_SPREAD);
constexpr int kTileBytes = (kKeyPanels > kValuePanels ? kKeyPanels : kValuePanels) * kPanelBytes;
constexpr int kRingBytes = STAGES * kTileBytes;  // each kernel's own shared memory follows

__device__ inline u32 tile_memory() { return shared_address(aligned_shared()); }

template <typename T>
__device__ inline T& shared_at(u32 address) {
  return *reinterpret_cast<T*>(aligned_shared() + (address - tile_memory()));
}

// A stage of a ring, and its mbarrier's phase, which flips at each wrap-around.
template <int kStages>
struct RingState {
  u32 stage = 0, phase = 0;

  __device__ u32 tile() const { return tile_memory() + stage * kTileBytes; }

  // `count` must be at most kStages.
  __device__ RingState next(u32 count = 1) const {
    const u32 later = stage + count;
    return later < kStages ? RingState{later, phase} : RingState{later - kStages, phase ^ 1};
  }

  // Moves to the next stage, and returns the state before the move.
  __device__ RingState advance() {
    const RingState old = *this;
    *this = next();
    return old;
  }

  // This stage's previous use. A wait for it passes at once on the stage's first use.
  __device__ RingState previous_lap() const { return {stage, phase ^ 1}; }
};

using PipeState = RingState<STAGES>;

// One mbarrier for each stage. Every thread arrives, since racecheck does not see that one lane
// can arrive for its warp.
template <int kStages>
struct Mbarriers {
  using State = RingState<kStages>;

  u64 storage[kStages];

  __device__ u32 at(int index) const { return shared_address(storage) + index * sizeof(u64); }
  __device__ void init(int warps) const {
    if (threadIdx.x < kStages) mbarrier_init(at(threadIdx.x), warps * kWarpSize);
  }

  // Shared memory answers slowly while wgmmas run. So a main loop tests a stage early, does other
  // work, and then gives the answer to `wait`.
  __device__ bool test(State state) const { return mbarrier_test(at(state.stage), state.phase); }
  __device__ void wait(State state, bool tested = false) const {
    if (!tested) mbarrier_wait(at(state.stage), state.phase);
  }

  __device__ void arrive(State state) const { mbarrier_arrive(at(state.stage)); }

  __device__ void arrive_after_copies(State state) const {
    cp_async_mbarrier_arrive(at(state.stage));
    arrive(state);
  }
};

// Among warpgroups, a named barrier is quicker than an mbarrier, and its waiters do not poll.
template <int kWarpgroups>
struct NamedBarrier {
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;

  int index;

  __device__ void sync() const { named_barrier(index, kThreads); }
  __device__ void arrive() const { named_barrier_arrive(index, kThreads); }
  __device__ bool any(bool vote) const { return named_barrier_any(index, kThreads, vote); }
};

// A wgmma shared-memory descriptor without swizzle. The operand is made of matrices of 8 x 16
// bytes. `leading_bytes` is the offset to the next along the sum, and `stride_bytes` across it.
__device__ inline u64 wgmma_descriptor(u32 start, u32 leading_bytes, u32 stride_bytes) {
  return u64(stride_bytes / 16) << 32 | (leading_bytes / 16 << 16) + start / 16;
}

// Adds to the low word alone, because a carry would put three more instructions between two wgmmas.
__device__ inline u64 moved_descriptor(u64 descriptor, int bytes) {
  return descriptor >> 32 << 32 | (u32(descriptor) + bytes / 16);
}

// The descriptor of the operand that starts `offset` bytes into a swizzled tile.
__device__ inline u64 tile_descriptor(u32 tile, int offset) {
  constexpr u64 kSwizzle128B = 1ull << 62;
  const u64 start = kSwizzle128B | wgmma_descriptor(tile, kPanelBytes, 8 * kPanelRowBytes);
  return moved_descriptor(start, offset);
}

// The byte offset of a tile's `step`-th 32 bytes. One wgmma consumes one such step.
__device__ inline int step_offset(int step, int tile_rows = TILE_KEYS) {
  return step / 4 * tile_rows * kPanelRowBytes + step % 4 * 32;
}
