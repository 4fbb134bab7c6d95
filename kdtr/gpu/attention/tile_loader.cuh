// The producer's side of the pipeline: loads tiles from global into shared memory.
//
// A tile whose keys may all be read is loaded by TMA, in as few boxes as the page size allows.
// Small pages and the edges of a request are loaded by cp.async, which takes any stride and can
// write zeros for a slot that must not be read. A probability of 0 would not cancel a NaN there.
// Defined by the launcher: LOADER_WARPS; TMA, 0 where the card has none; VALUES_IN_KEYS.
#pragma once

#include "attention/pipeline.cuh"

constexpr int kLoaderRows = TILE_KEYS / LOADER_WARPS;  // of a tile, for each warp

// Loads kRows rows to a tile of kTileRows, by cp.async. Lane i passes the i-th row's address, or
// null for zeros. The rest of the last panel becomes zeros too. `tile()` gives the tile's address,
// and is called as late as it can be, since it may wait.
template <int kTileRows, int kRows, int kRowBytes, int kSpread = 1, typename Tile>
__device__ inline void copy_rows(Tile tile, int first_row, const void* my_row) {
  const int lane = lane_index(), vector = lane % 8;
  u32 address = 0;
#pragma unroll
  for (int i = 0; i < kRows; i += 4) {
    const u64 row = __shfl_sync(kAllLanes, reinterpret_cast<u64>(my_row), i + lane / 8);
    if (i == 0) address = tile();
    const u32 to = address + swizzled(first_row + i + lane / 8, vector);
#pragma unroll
    for (int start = 0; start < kRowBytes; start += kPanelRowBytes) {
#pragma unroll
      for (int piece = 0; piece < 16; piece += piece_bytes(kRowBytes)) {
        const int at = start + vector * 16 + piece;
        const bool exists = start + kPanelRowBytes <= kRowBytes || at < kRowBytes;
        cp_async<piece_bytes(kRowBytes)>(to + start * kTileRows * kSpread + piece,
                                         reinterpret_cast<const void*>(row + at),
                                         exists && row != 0);
      }
    }
  }
}

// Loads kRows of a segment's query rows, from `segment_row` on, to a tile of kTileRows.
template <int kTileRows, int kRows>
__device__ inline void copy_queries(const AttentionParams& p, const Segment& segment,
                                    int segment_row, u32 tile) {
  constexpr int kFirstBytes = (VALUES_IN_KEYS ? VALUE_SIZE : KEY_SIZE) * sizeof(QueryElement);
  constexpr int kRopeBytes = KEY_SIZE * sizeof(QueryElement) - kFirstBytes;
  const int row = segment.first_row + segment_row + lane_index() % kRows;
  const auto source = [&](const Rows<QueryElement>& part) {
    const bool real = row < segment.request.nodes * p.group;
    return real ? p.query(part, segment.request.index, segment.kv_head, row) : nullptr;
  };
  const int tile_row = segment_row % kTileRows;
  copy_rows<kTileRows, kRows, kFirstBytes>([&] { return tile; }, tile_row, source(p.q));
  if constexpr (kRopeBytes > 0) {
    const auto rope_panels = [&] { return tile + kFirstBytes * kTileRows; };
    copy_rows<kTileRows, kRows, kRopeBytes>(rope_panels, tile_row, source(p.q_rope));
  }
}

// The TMA descriptors of the caches. A box is one panel of `box_rows` slots of a page. Filled by
// the launcher, so the layout must match its declaration in Python.
struct TensorMaps {
  TensorMap keys, values;
  int box_rows;  // a power of two up to TILE_KEYS, or 0 if TMA is not used

  __device__ bool usable() const { return TMA && box_rows; }

  __device__ void prefetch() const {
    if constexpr (TMA) {
      if (threadIdx.x == 0 && box_rows) prefetch_tensormap(keys), prefetch_tensormap(values);
    }
  }
};

// One warp's share of loading each tile, and of signalling its arrival.
struct TileLoader {
  const AttentionParams& p;
  const TensorMaps& maps;
  int warp;

  // The page of this lane's box, or without TMA of its row, in the tile at `key`. Lanes kLoaderRows
  // apart have the same. Callers read it ahead of the load, to hide the page table's latency.
  __device__ PageTable::Entry page(Request request, int key) const {
    return request.page(p, key + (maps.usable() ? box_row() % TILE_KEYS : row()));
  }

  // Loads a tile of keys or of values into the stage `state`, once `await_room()` has returned.
  template <bool kValues, typename Await>
  __device__ void load(const Mbarriers<STAGES>& arrived, PipeState state, Request request,
                       int kv_head, int key, int page, Await await_room) const {
    constexpr int kRowBytes = (kValues ? VALUE_SIZE : KEY_SIZE) * sizeof(CacheElement);
    constexpr int kSpread = kValues ? VALUE_SPREAD : KEY_SPREAD;
    if constexpr (TMA) {
      if (maps.box_rows) {
        const bool pages_exist = !__ballot_sync(kAllLanes, !in_range(page, p.pages));
        if (pages_exist && key + TILE_KEYS <= request.end_key()) {
          await_room();
          if (box_row() < TILE_KEYS) {
            load_box<panels(kRowBytes), kSpread>(kValues ? maps.values : maps.keys, state.tile(),
                                                 arrived.at(state.stage), kv_head, key, page);
          }
          return arrived.arrive(state);
        }
        page = request.page(p, key + row());
      }
    }
    const Rows<CacheElement>& cache = kValues ? p.values : p.keys;
    copy_rows<TILE_KEYS, kLoaderRows, kRowBytes, kSpread>(
        [&] { return await_room(), state.tile(); }, warp * kLoaderRows,
        in_range(page, p.pages) ? cache.row(page, p.slot(key + row()), kv_head) : nullptr);
    arrived.arrive_after_copies(state);
  }

 private:
  __device__ int row() const { return warp * kLoaderRows + lane_index() % kLoaderRows; }
  __device__ int box_row() const { return lane_index() * maps.box_rows; }

  // The warps share the panels of this lane's box. A map's elements have 16 bits.
  template <int kPanels, int kSpread>
  __device__ void load_box(const TensorMap& map, u32 tile, u32 mbarrier, int kv_head, int key,
                           int page) const {
    const int slot = p.slot(key + box_row());
#pragma unroll
    for (int first = 0; first < kPanels; first += LOADER_WARPS) {
      const int panel = first + warp;
      if (panel >= kPanels) break;
      mbarrier_expect_tx(mbarrier, maps.box_rows * kPanelRowBytes);
      tma_load(tile + panel * kSpread * kPanelBytes + box_row() * kPanelRowBytes, map,
               panel * kPanelRowBytes / 2, kv_head, slot, page, mbarrier);
    }
  }
};
