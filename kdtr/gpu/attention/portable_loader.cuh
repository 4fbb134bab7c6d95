// The portable kernel's pipeline: a ring of STAGES buffers in shared memory, filled by cp.async.
//
// The buffers take the items of a segment in turn: a tile's keys, its values (which MLA does not
// need), the next tile's keys, and so on. While one item is in use, the next STAGES - 1 are in
// flight. Keys that must not be read are loaded as zeros, because a probability of 0 would not
// cancel a NaN.
// Defined by the launcher: KEY_SIZE; VALUES_IN_KEYS, for MLA; STAGES.
#pragma once

#include "attention/stream_k.cuh"
#include "runtime/fp8.cuh"

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kLineBytes = 128;  // one request to the L2 cache, and all banks of shared memory
constexpr int kLineLanes = kLineBytes / 16, kRowsAtOnce = kWarpSize / kLineLanes;

// Rows of 16-bit values in shared memory. The eight vectors of each line are swizzled by the row's
// index, so that the eight rows of an ldmatrix have no bank conflicts.
template <int kChannels>
struct Swizzled {
#if SWIZZLE
  static constexpr int kRowBytes = (2 * kChannels + kLineBytes - 1) / kLineBytes * kLineBytes;

  __device__ static u32 offset(int row, int vector) {
    return row * kRowBytes + (vector ^ row % 8) * 16;
  }

  // The address `vectors` further along the row. That number and the first vector's index must
  // have no bit in common.
  __device__ static u32 along(u32 address, int vectors) {
    return (address ^ vectors % 8 * 16) + vectors / 8 * kLineBytes;
  }
#else
  static constexpr int kRowBytes = 2 * kChannels + 16;
  __device__ static u32 offset(int row, int vector) { return row * kRowBytes + vector * 16; }
  __device__ static u32 along(u32 address, int vectors) { return address + vectors * 16; }
#endif
};

using Tile = Swizzled<(KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE)>;
constexpr int kStageBytes = TILE_KEYS * Tile::kRowBytes;

__device__ inline u32 tile_memory() {
  return (shared_address(dynamic_shared()) + kLineBytes - 1) / kLineBytes * kLineBytes;
}

template <typename T>
__device__ inline T* shared_pointer(u32 address) {
  return reinterpret_cast<T*>(dynamic_shared() + (address - shared_address(dynamic_shared())));
}

// A warp copies four rows in each pass, with eight lanes to a row. Each of those eight looks up the
// page of one pass, an item ahead of its use, and they exchange the rows' addresses by shuffles.
class Pipeline {
  static constexpr int kItems = VALUES_IN_KEYS ? 1 : 2;  // for each tile
  static constexpr int kPassRows = kWarps * kRowsAtOnce;
  static constexpr int kPasses = (TILE_KEYS + kPassRows - 1) / kPassRows;
  static constexpr int kWidening = sizeof(Element) / sizeof(CacheElement);
  static_assert(kPasses <= kLineLanes);

  template <int kItem>
  static constexpr int kVectors = (kItem % kItems ? VALUE_SIZE : KEY_SIZE) / 8 / kWidening;
  template <int kItem>
  static constexpr int kLines = (kVectors<kItem> + kLineLanes - 1) / kLineLanes;

  const AttentionParams& p;
  const Request request;
  const int kv_head, end;
  int page;
  u32 in_use = (STAGES - 1) * kStageBytes, released = 0;  // offsets of buffers

  __device__ static int column() { return threadIdx.x % kLineLanes; }
  __device__ static int row(int pass) { return threadIdx.x / kLineLanes + pass * kPassRows; }
  __device__ static int own_row() { return row(kPasses == 1 ? 0 : column()); }

  template <int kItem>
  __device__ static bool exists(int pass, int line) {
    return ((pass + 1) * kPassRows <= TILE_KEYS || row(pass) < TILE_KEYS) &&
           ((line + 1) * kLineLanes <= kVectors<kItem> ||
            line * kLineLanes + column() < kVectors<kItem>);
  }

  // A float8 vector lands in one of the two places that it will fill once widened: in the second
  // for a line's upper lanes, which avoids bank conflicts.
  __device__ static bool lands_second() { return kFloat8 && column() >= kLineLanes / 2; }

  __device__ static u32 destination(u32 buffer, int pass, int line, bool second) {
    const u32 first = tile_memory() + buffer + Tile::offset(row(0), column() * kWidening + second);
    return Tile::along(first, pass * kPassRows % 8 * SWIZZLE + line * kLineLanes * kWidening) +
           pass * kPassRows * Tile::kRowBytes;
  }

  __device__ void look_up(int key) {
    page = key < end && own_row() < TILE_KEYS ? request.page(p, key + own_row()) : -1;
  }

  // Each thread widens the vectors that it copied itself, so this needs no barrier of its own.
  template <int kItem>
  __device__ void widen() const {
#pragma unroll
    for (int i = 0; i < kPasses * kLines<kItem>; ++i) {
      const int pass = i / kLines<kItem>, line = i % kLines<kItem>;
      if (!exists<kItem>(pass, line)) continue;
      const bool second = lands_second();
      uint4* here = shared_pointer<uint4>(destination(in_use, pass, line, second));
      uint4* other = shared_pointer<uint4>(destination(in_use, pass, line, !second));
      const uint4 raw = *here;
      *here = widen_eight<Element, CacheElement>(second ? raw.z : raw.x, second ? raw.w : raw.y);
      *other = widen_eight<Element, CacheElement>(second ? raw.x : raw.z, second ? raw.y : raw.w);
    }
  }

  // Returns a function that issues the `step`-th of `steps` shares of an item's copies. Items are
  // counted from the keys of the tile at `key`.
  template <int kItem>
  __device__ auto load(int key, u32 buffer) {
    key += kItem / kItems * TILE_KEYS;
    const bool valid = in_range(page, p.pages);
    const Rows<CacheElement>& cache = kItem % kItems ? p.values : p.keys;
    const u64 own = u64(cache.row(valid ? page : 0, p.slot(key + own_row()), kv_head));
    const int first_lane = lane_index() - column();
    const u32 valid_passes = kPasses == 1 ? valid : __ballot_sync(kAllLanes, valid) >> first_lane;
    if (kItem % kItems == kItems - 1) look_up(key + TILE_KEYS);
    return [=, from = own](int step, int steps) mutable {
      constexpr int kCopies = kPasses * kLines<kItem>;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i * steps / kCopies != step) continue;
        const int pass = i / kLines<kItem>, line = i % kLines<kItem>;
        if (kPasses > 1 && line == 0) from = __shfl_sync(kAllLanes, own, first_lane + pass);
        if (exists<kItem>(pass, line)) {
          cp_async(destination(buffer, pass, line, lands_second()),
                   reinterpret_cast<const uint4*>(from) + column() + line * kLineLanes,
                   valid_passes >> pass & 1);
        }
        if (i == kCopies - 1) cp_async_commit();
      }
    };
  }

 public:
  __device__ Pipeline(const AttentionParams& p, Request request, const Segment& segment)
      : p(p),
        request(request),
        kv_head(warp_uniform(segment.kv_head)),
        end(warp_uniform(segment.end)) {
    look_up(segment.begin);
  }

  // Starts to load the first STAGES - 1 items. No warp may still be using the buffers.
  template <int kItem = 0>
  __device__ void start(int key) {
    load<kItem>(key, kItem * kStageBytes)(0, 1);
    if constexpr (kItem + 2 < STAGES) start<kItem + 1>(key);
  }

  // Releases the item in use, waits for the next one, and returns its address. This is a barrier.
  template <int kItem>
  __device__ u32 acquire() {
    released = in_use;
    in_use = in_use == (STAGES - 1) * kStageBytes ? 0 : in_use + kStageBytes;
    cp_async_wait<STAGES - 2>();
    if constexpr (kFloat8) widen<kItem>();
    __syncthreads();
    return tile_memory() + in_use;
  }

  // The copies, as `load` returns them, into the buffer that `acquire<kItem>` released.
  template <int kItem>
  __device__ auto refill(int key) {
    return load<kItem + STAGES - 1>(key, released);
  }
};
