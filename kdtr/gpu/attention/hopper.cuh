// What the two Hopper kernels share: tiles in the tensor cores' layout, and a ring of them.
// Defined by the launcher: KEY_SIZE and STAGES.
#pragma once

#include "attention/softmax.cuh"
#include "runtime/ptx/hopper_ptx.cuh"

constexpr int kGroupWarps = 4;  // that run a product together
constexpr int kGroupThreads = kGroupWarps * kWarpSize;

// A tile is cut into panels of 64 channels. Within a panel, a row is 128 bytes, whose eight vectors
// are permuted by the row's number so that they spread over the banks.
constexpr int kPanelChannels = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = TILE_KEYS * kPanelRowBytes;
constexpr int kPanels = KEY_SIZE / kPanelChannels;
constexpr int kTileBytes = kPanels * kPanelBytes;
static_assert(TILE_ROWS == TILE_KEYS, "queries pass through the ring as one more tile");

__device__ inline u32 swizzled(int row, int vector) {
  return row * kPanelRowBytes + (vector ^ row % 8) * 16;
}

// A product's operand in shared memory, by the bytes to its next columns and its next eight rows.
__device__ inline u64 describe(u32 start, u32 column_step, u32 row_step) {
  return u64(row_step / 16) << 32 | (column_step / 16 << 16) + start / 16;
}

// The operand that starts `offset` bytes into a tile.
__device__ inline u64 operand(u32 tile, int offset) {
  constexpr u64 kSwizzled = 1ull << 62;
  return kSwizzled | describe(tile, kPanelBytes, 8 * kPanelRowBytes) + offset / 16;
}

__device__ inline u32 tile_memory() { return shared_address(aligned_shared()); }

template <typename T>
__device__ inline T& shared_at(u32 address) {
  return *reinterpret_cast<T*>(aligned_shared() + (address - tile_memory()));
}

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, parity = 0;

  __device__ u32 tile() const { return tile_memory() + stage * kTileBytes; }

  __device__ Cursor previous() const {
    return stage ? Cursor{stage - 1, parity} : Cursor{STAGES - 1, parity ^ 1};
  }

  __device__ Cursor next() const {
    return stage + 1 < STAGES ? Cursor{stage + 1, parity} : Cursor{0, parity ^ 1};
  }

  // Returns the place that it leaves.
  __device__ Cursor advance() {
    const Cursor old = *this;
    *this = next();
    return old;
  }
};

template <int kCount>
struct Barriers {
  u64 state[kCount];

  __device__ u32 at(int index) const { return shared_address(state) + index * sizeof(u64); }
  __device__ void init(int arrivals) const {
    if (threadIdx.x < kCount) barrier_init(at(threadIdx.x), arrivals);
  }
  __device__ void wait(Cursor cursor) const { barrier_wait(at(cursor.stage), cursor.parity); }

  __device__ void arrive(Cursor cursor) const { barrier_arrive(at(cursor.stage)); }
};

using Scores = Fragment[TILE_KEYS / 8];

// Takes a warp's 16 rows into registers, which halves what a product reads from shared memory.
template <int kSteps>
__device__ inline void load_queries(u32 tile, int first_row, u32 (&queries)[kSteps][4]) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    load_matrices(queries[i], tile + i / 4 * kPanelBytes +
                                  swizzled(first_row + lane % 16, i % 4 * 2 + lane / 16));
  }
}

// Where a tile's `step`-th 16 channels start.
__device__ inline int step_offset(int step) { return step / 4 * kPanelBytes + step % 4 * 32; }

// What a segment's loop needs for every tile, kept in registers: while products run, a read of
// shared memory is slow.
struct Bounds {
  int end, unmasked_end;

  __device__ Bounds(const Problem& p, const Segment& segment) : end(segment.end) {
    const Request& request = segment.request;
    unmasked_end = request.unmasked(p, segment.begin, request.prefix) ? request.prefix : 0;
  }
};

// From finished scores to weights. The scale must be positive.
__device__ inline void weigh_scores(const Problem& p, const Segment& segment, Bounds bounds,
                                    int tile_row, int key, Softmax& softmax, Scores& scores,
                                    float (&kept)[2]) {
  pin(scores);
  if (key + TILE_KEYS > bounds.unmasked_end && !segment.request.unmasked(p, key, key + TILE_KEYS)) {
    hide_keys(p, segment.request, segment.first_row + tile_row, key, scores);
  }
  softmax.weigh(scores, p.scale, kept);
}
