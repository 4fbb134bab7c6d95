// The producer's side of the Hopper pipeline: loads tiles from global into shared memory.
//
// A tile whose keys may all be read is loaded by TMA, in as few boxes as the page size allows.
// Queries, small pages and the edges of a request are loaded by cp.async, which takes any stride
// and can write zeros for a slot that must not be read.
//
// A float8 tile is loaded as if it had half as many 16-bit channels, into every other panel. Once
// it has arrived, the loader's warps widen it in place. Defined by the launcher: LOADER_WARPS;
// WIDEN_BATCH, the 16-byte loads that a thread has room for.
#pragma once

#include "attention/hopper.cuh"
#include "runtime/fp8.cuh"

constexpr int kLoaderRows = TILE_KEYS / LOADER_WARPS;  // of a tile, for each warp
constexpr int kPacking = kFloat8 ? 2 : 1;              // cached values in 16 bits

// Loads kRows rows of a tile of kTileRows by cp.async. Lane i passes the i-th row's address, or
// null for zeros. Channels from kChannels to the end of their panel become zeros too.
template <int kTileRows, int kRows, int kChannels, typename T>
__device__ inline void copy_rows(u32 tile, int first_row, const T* my_row) {
  constexpr int kRowBytes = kChannels * sizeof(T), kPanelStep = 2 / sizeof(T);
  const int lane = lane_index(), vector = lane % 8;
#pragma unroll
  for (int i = 0; i < kRows; i += 4) {
    const u64 row = __shfl_sync(kAllLanes, reinterpret_cast<u64>(my_row), i + lane / 8);
    const u32 to = tile + swizzled(first_row + i + lane / 8, vector);
#pragma unroll
    for (int start = 0; start < kRowBytes; start += kPanelRowBytes) {
      const int at = start + vector * 16;
      const bool exists = start + kPanelRowBytes <= kRowBytes || at < kRowBytes;
      cp_async(to + start * kTileRows * kPanelStep, reinterpret_cast<const void*>(row + at),
               exists && row != 0);
    }
  }
}

// Loads kRows of a segment's query rows, from `segment_row` on, to a tile of kTileRows.
template <int kRows, int kChannels, int kTileRows = kWarpgroupRows>
__device__ inline void copy_queries(const AttentionParams& p, const Rows<Element>& q,
                                    const Segment& segment, int segment_row, u32 tile) {
  const int row = segment.first_row + segment_row + lane_index() % kRows;
  const bool real = row < segment.request.nodes * p.group;
  copy_rows<kTileRows, kRows, kChannels>(
      tile, segment_row % kTileRows,
      real ? p.query(q, segment.request.index, segment.kv_head, row) : nullptr);
}

// The TMA descriptors of the caches. A box is one panel of `box_rows` slots of a page. Filled by
// the launcher, so the layout must match its declaration in Python.
struct TensorMaps {
  TensorMap keys, values;
  int box_rows;  // a power of two up to TILE_KEYS, or 0 if TMA can't be used

  __device__ void prefetch() const {
    if (threadIdx.x == 0 && box_rows) prefetch_tensormap(keys), prefetch_tensormap(values);
  }
};

// One warp's share of loading each tile, and of signalling its arrival.
struct TileLoader {
  const AttentionParams& p;
  const TensorMaps& maps;
  const Mbarriers<STAGES>& arrived;  // the stages' `full` mbarriers, unless tiles need widening
  int warp;

  // The page of this lane's box, or without TMA of its row, in the tile at `key`. Callers read it
  // ahead of the load, to hide the page table's latency.
  __device__ PageTable::Entry page(Request request, int key) const {
    return request.page(p, key + (maps.box_rows ? box_row() % TILE_KEYS : row()));
  }

  __device__ void keys(PipeState state, Request request, int kv_head, int key,
                       PageTable::Entry page) const {
    load<KEY_SIZE>(p.keys, maps.keys, state, request, kv_head, key, page);
  }

  __device__ void values(PipeState state, Request request, int kv_head, int key,
                         PageTable::Entry page) const {
    load<VALUE_SIZE>(p.values, maps.values, state, request, kv_head, key, page);
  }

  // Waits for a float8 tile, widens this warp's rows of it, and signals `full`.
  template <int kChannels>
  __device__ void widen(PipeState state, const Mbarriers<STAGES>& full) const {
    constexpr int kPairs = panels(kChannels / 2), kSteps = kLoaderRows / 4 * kPairs;
    // A step takes four rows of a pair of panels. With this order of lanes, neither the loads nor
    // the stores have bank conflicts.
    const int lane = lane_index(), panel = (lane / 4 ^ lane / 8) % 2;
    const int row = warp * kLoaderRows + lane / 4 % 2 + lane / 16 * 2;
    const auto at = [&](int step, int vector) {
      const u32 pair = state.tile() + step % kPairs * 2 * kPanelBytes;
      return pair + swizzled(row + step / kPairs * 4, vector);
    };
    arrived.wait(state);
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
        if ((first + i) % kPairs * 2 + 1 == panels(kChannels) && panel) continue;
        const u32 to = at(first + i, lane % 4 * 2) + panel * kPanelBytes;
        shared_at<uint4>(to) = widen_eight<Element, CacheElement>(raw[i].x, raw[i].y);
        shared_at<uint4>(to ^ 16) = widen_eight<Element, CacheElement>(raw[i].z, raw[i].w);
      }
    }
    full.arrive(state);
  }

 private:
  __device__ int row() const { return warp * kLoaderRows + lane_index() % kLoaderRows; }
  __device__ int box_row() const { return lane_index() * maps.box_rows; }

  template <int kChannels>
  __device__ void load(const Rows<CacheElement>& cache, const TensorMap& map, PipeState state,
                       Request request, int kv_head, int key, int page) const {
    const u32 mbarrier = arrived.at(state.stage);
    if (maps.box_rows) {
      const bool pages_exist = !__ballot_sync(kAllLanes, !in_range(page, p.pages));
      if (pages_exist && key + TILE_KEYS <= request.end_key()) {
        if (box_row() < TILE_KEYS) {
          const int slot = p.slot(key + box_row());
#pragma unroll
          for (int first = 0; first < panels(kChannels / kPacking); first += LOADER_WARPS) {
            const int panel = first + warp;
            if (panel >= panels(kChannels / kPacking)) break;
            mbarrier_expect_tx(mbarrier, maps.box_rows * kPanelRowBytes);
            const u32 to =
                state.tile() + panel * kPacking * kPanelBytes + box_row() * kPanelRowBytes;
            tma_load(to, map, panel * kPanelChannels, kv_head, slot, page, mbarrier);
          }
        }
        return arrived.arrive(state);
      }
      page = request.page(p, key + row());
    }
    copy_rows<TILE_KEYS, kLoaderRows, kChannels>(
        state.tile(), warp * kLoaderRows,
        in_range(page, p.pages) ? cache.row(page, p.slot(key + row()), kv_head) : nullptr);
    arrived.arrive_after_copies(state);
  }
};
