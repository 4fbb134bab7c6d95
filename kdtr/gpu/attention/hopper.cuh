// What the two Hopper kernels share: tiles in the tensor cores' layout, and a ring of them.
//
// Rows arrive by 16-byte asynchronous copies rather than by the tensor copy engine. That serves
// every page size and stride at one speed, and can put zeros where a slot must not be read.
// Defined by the launcher: KEY_SIZE and STAGES.
#pragma once

#include "attention/softmax.cuh"
#include "hopper_ptx.cuh"

constexpr int kGroupWarps = 4;  // that run a product together
constexpr int kGroupThreads = kGroupWarps * kWarpSize;

// A tile is cut into panels of 64 channels. Within a panel, a row is 128 bytes, whose eight vectors
// are permuted by the row's number so that they spread over the banks.
constexpr int kPanelChannels = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = TILE_KEYS * kPanelRowBytes;
constexpr int kTileBytes = KEY_SIZE / kPanelChannels * kPanelBytes;
static_assert(TILE_ROWS / kWarpRows * kWarpRows == TILE_KEYS,
              "queries pass through the ring as one more tile");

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

// Copies a warp's `kRows` rows of a tile. Lane i brings the address of the i-th, or null for zeros.
template <int kRows>
__device__ inline void copy_rows(u32 tile, int first_row, const Element* my_row) {
  const int lane = lane_index(), vector = lane % 8;
#pragma unroll
  for (int i = 0; i < kRows; i += 4) {
    const u64 row = __shfl_sync(kAllLanes, reinterpret_cast<u64>(my_row), i + lane / 8);
    const u32 to = tile + swizzled(first_row + i + lane / 8, vector);
#pragma unroll
    for (int panel = 0; panel < KEY_SIZE / kPanelChannels; ++panel) {
      const u64 from = row + vector * 16 + panel * kPanelRowBytes;
      copy_async(to + panel * kPanelBytes, reinterpret_cast<const void*>(from), row != 0);
    }
  }
}

__device__ inline const Element* query_row(const Problem& p, const Segment& segment, int tile_row) {
  const int row = segment.first_row + tile_row;
  const bool real = row < segment.request.nodes * p.group;
  return real ? p.query(segment.request.index, segment.kv_head, row) : nullptr;
}

__device__ inline const Element* cache_row(const Problem& p, const Cache& cache, int page, int key,
                                           int kv_head) {
  return in_range(page, p.pages) ? cache.row(page, p.slot(key), kv_head) : nullptr;
}

using Scores = Fragment[TILE_KEYS / 8];

// The `step`-th 16 channels of 16 rows, as a warp's left operand.
__device__ inline void load_step(u32 tile, int first_row, int step, u32 (&to)[4]) {
  const int lane = lane_index();
  load_matrices(to, tile + step / 4 * kPanelBytes +
                        swizzled(first_row + lane % 16, step % 4 * 2 + lane / 16));
}

// Takes a warp's 16 rows into registers, which halves what a product reads from shared memory.
template <int kSteps>
__device__ inline void load_queries(u32 tile, int first_row, u32 (&queries)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < kSteps; ++i) load_step(tile, first_row, i, queries[i]);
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

  // Whether any node misses a key of the tile that starts at `key`.
  __device__ bool masked(const Problem& p, const Segment& segment, int key) const {
    return key + TILE_KEYS > unmasked_end && !segment.request.unmasked(p, key, key + TILE_KEYS);
  }
};

// From finished scores to weights. The scale must be positive.
__device__ inline void weigh_scores(const Problem& p, const Segment& segment, Bounds bounds,
                                    int tile_row, int key, Softmax& softmax, Scores& scores,
                                    float (&kept)[2]) {
  pin(scores);
  if (bounds.masked(p, segment, key)) {
    hide_keys(p, segment.request, segment.first_row + tile_row, key, scores);
  }
  softmax.weigh(scores, p.scale, kept);
}
