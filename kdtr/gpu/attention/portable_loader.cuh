// The portable kernel's pipeline: two buffers in shared memory, filled by cp.async.
//
// The buffers take the items of a segment in turn: a tile's keys, its values (which MLA does not
// need), the next tile's keys, and so on. While one item is in use, the next is in flight. Keys
// that must not be read are loaded as zeros, because a probability of 0 would not cancel a NaN.
// Defined by the launcher: KEY_SIZE; VALUES_IN_KEYS, for MLA; LOADER_WARPS, the number of the CTA's
// first warps that do the copying.
#pragma once

#include "attention/stream_k.cuh"
#include "runtime/fp8.cuh"

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kLineBytes = 128;  // one request to the L2 cache, and all banks of shared memory
constexpr int kLineVectors = kLineBytes / 16;

// A tile of 16-bit values in shared memory. A panel holds one line, 64 channels, of every row. A
// line's vectors are swizzled by the row's index, so that an ldmatrix has no bank conflicts.
template <int kRows, int kChannels>
struct Swizzled {
  static constexpr int kPanels = (kChannels + 63) / 64;
  static constexpr int kPanelBytes = kRows * kLineBytes, kBytes = kPanels * kPanelBytes;

  __device__ static u32 offset(u32 row, u32 vector) {
    return vector / kLineVectors * kPanelBytes + row * kLineBytes + (vector ^ row) % 8 * 16;
  }

  // Moves an address by a multiple of 8 rows, and by `vectors`. Within a line, that number must
  // have no bit in common with the address's own vector.
  __device__ static u32 move(u32 address, u32 rows, u32 vectors) {
    return (address ^ vectors % 8 * 16) + vectors / kLineVectors * kPanelBytes + rows * kLineBytes;
  }
};

using Tile = Swizzled<TILE_KEYS, (KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE)>;

__device__ inline u32 tile_memory() {
  return (shared_address(dynamic_shared()) + kLineBytes - 1) / kLineBytes * kLineBytes;
}

template <typename T>
__device__ inline T* shared_pointer(u32 address) {
  return reinterpret_cast<T*>(dynamic_shared() + (address - shared_address(dynamic_shared())));
}

// Eight lanes copy a row, so a warp copies four rows in each pass. Each of the eight works out the
// row's address for one pass, and they exchange the addresses by shuffles. That is done an item
// ahead and without branches, so that the compiler can place it between the mma instructions.
class Pipeline {
  static constexpr int kItems = VALUES_IN_KEYS ? 1 : 2;  // for each tile
  static constexpr int kPassRows = LOADER_WARPS * kWarpSize / kLineVectors;
  static constexpr int kPasses = (TILE_KEYS + kPassRows - 1) / kPassRows;
  static constexpr int kWidening = sizeof(Element) / sizeof(CacheElement);
  static_assert(kPasses <= kLineVectors);

  template <int kItem>
  static constexpr int kVectors = (kItem % kItems ? VALUE_SIZE : KEY_SIZE) / 8 / kWidening;
  template <int kItem>
  static constexpr int kLines = (kVectors<kItem> + kLineVectors - 1) / kLineVectors;

  const AttentionParams& p;
  const int table_row, kv_head, first, last;  // the keys that may be read, inclusive
  PageTable::Entry entry;
  u64 source;  // of this lane's row in the next item to copy
  bool valid;
  u32 filling = 0;  // the offset of the buffer that is not in use

  __device__ static u32 column() { return threadIdx.x % kLineVectors; }
  __device__ static u32 row(int pass) { return threadIdx.x / kLineVectors + pass * kPassRows; }
  __device__ static int own_row() { return min(row(column() % kPasses), TILE_KEYS - 1u); }

  template <int kItem>
  __device__ static bool exists(int pass, int line) {
    return ((pass + 1) * kPassRows <= TILE_KEYS || row(pass) < TILE_KEYS) &&
           ((line + 1) * kLineVectors <= kVectors<kItem> ||
            line * kLineVectors + column() < kVectors<kItem>);
  }

  // A float8 vector lands in one of the two places that it will fill once widened: in the second
  // for a line's upper lanes, which avoids bank conflicts.
  __device__ static bool lands_second() { return kFloat8 && column() >= kLineVectors / 2; }

  __device__ u32 destination(int pass, int line, bool second) const {
    const int shared_rows = pass * kPassRows / 8 * 8;  // which leave the swizzle as it is
    const u32 start = Tile::offset(row(pass) - shared_rows, column() * kWidening + second);
    return Tile::move(tile_memory() + filling + start, shared_rows,
                      line * kLineVectors * kWidening);
  }

  __device__ void look_up(int key) {
    entry = p.page_table.page(table_row, p.page_index(clamp(key + own_row(), first, last)));
  }

  // Items are counted from the keys of the tile at `key`.
  template <int kItem>
  __device__ void prepare(int key) {
    key += kItem / kItems * TILE_KEYS;
    const int own = key + own_row(), page = entry;
    const Rows<CacheElement>& cache = kItem % kItems ? p.values : p.keys;
    valid = in_range(page, p.pages) & (own >= first) & (own <= last);
    source = u64(cache.data + u32(valid ? page : 0) * cache.outer_stride +
                 u32(p.slot(own)) * cache.inner_stride + u32(kv_head) * cache.head_stride);
    if (kItem % kItems == kItems - 1) look_up(key + TILE_KEYS);
  }

  // Each thread widens the vectors that it copied itself, so this needs no barrier of its own.
  template <int kItem>
  __device__ void widen() const {
    static_assert(!kFloat8 || LOADER_WARPS == kWarps);
    constexpr int kCount = kPasses * kLines<kItem>, kAtOnce = 5;
    const bool second = lands_second();
    const auto has = [](int i) {
      return i < kCount && exists<kItem>(i / kLines<kItem>, i % kLines<kItem>);
    };
    const auto place = [&](int i, bool which) -> uint4& {
      return *shared_pointer<uint4>(destination(i / kLines<kItem>, i % kLines<kItem>, which));
    };
#pragma unroll
    for (int start = 0; start < kCount; start += kAtOnce) {
      uint4 raw[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (has(start + i)) raw[i] = place(start + i, second);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (!has(start + i)) continue;
        const auto [x, y, z, w] = raw[i];
        place(start + i, second) =
            widen_eight<Element, CacheElement>(second ? z : x, second ? w : y);
        place(start + i, !second) =
            widen_eight<Element, CacheElement>(second ? x : z, second ? y : w);
      }
    }
  }

 public:
  // The segment must have a key to read.
  __device__ Pipeline(const AttentionParams& p, Request request, int kv_head, int begin, int end)
      : p(p),
        table_row(request.table_row),
        kv_head(kv_head),
        first(request.first_key(p)),
        last(min(end, request.end_key()) - 1) {
    look_up(begin);
  }

  // Prepares the first item's load.
  __device__ void start(int key) { prepare<0>(key); }

  // For the loader warps: starts to load an item, counted from the keys of the tile at `key`. No
  // warp may still be using the item before the previous one.
  template <int kItem>
  __device__ void load(int key) {
    const int first_lane = lane_index() - column();
    const u32 valid_passes = kPasses == 1 ? valid : __ballot_sync(kAllLanes, valid) >> first_lane;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u64 from = kPasses == 1 ? source : __shfl_sync(kAllLanes, source, first_lane + pass);
#pragma unroll
      for (int line = 0; line < kLines<kItem>; ++line) {
        if (!exists<kItem>(pass, line)) continue;
        cp_async(destination(pass, line, lands_second()),
                 reinterpret_cast<const uint4*>(from) + column() + line * kLineVectors,
                 valid_passes >> pass & 1);
      }
    }
    cp_async_commit();
    prepare<kItem + 1>(key);
  }

  // Waits for this thread's share of an item, and returns the item's address. A barrier must
  // follow.
  template <int kItem>
  __device__ u32 wait() {
    cp_async_wait<0>();
    if constexpr (kFloat8) widen<kItem>();
    const u32 full = filling;
    filling = Tile::kBytes - full;
    return tile_memory() + full;
  }
};
