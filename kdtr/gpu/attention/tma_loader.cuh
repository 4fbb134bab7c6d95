// The producer's side of the Hopper pipeline: loads tiles from global into shared memory.
//
// Runs of consecutive cache slots are loaded by TMA. Queries, small pages and the edges of a
// request are loaded by cp.async, which takes any stride and can write zeros for a slot that must
// not be read.
// Defined by the launcher: WARP_COPIES, the rows of a tile that one warp loads.
#pragma once

#include "attention/hopper.cuh"

// Loads a warp's rows of a tile by cp.async. Lane i passes the i-th row's address, or null for
// zeros.
__device__ inline void copy_rows(u32 tile, int first_row, const Element* my_row) {
  const int lane = lane_index(), vector = lane % 8;
#pragma unroll
  for (int i = 0; i < WARP_COPIES; i += 4) {
    const u64 row = __shfl_sync(kAllLanes, reinterpret_cast<u64>(my_row), i + lane / 8);
    const u32 to = tile + swizzled(first_row + i + lane / 8, vector);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const u64 from = row + vector * 16 + panel * kPanelRowBytes;
      cp_async(to + panel * kPanelBytes, reinterpret_cast<const void*>(from), row != 0);
    }
  }
}

// The TMA descriptors of the caches. A box is one panel of `box_rows` slots of a page. Filled by
// the launcher, so the layout must match its declaration in Python.
struct TensorMaps {
  TensorMap keys, values;
  int box_rows;  // a power of two, or 0 if TMA can't be used

  __device__ void prefetch() const {
    if (threadIdx.x == 0 && box_rows) prefetch_tensormap(keys), prefetch_tensormap(values);
  }
};

// Loads one warp's WARP_COPIES rows of each tile, and signals the stage's `full` mbarrier. Each
// lane computes the address of one row.
struct TileLoader {
  const AttentionParams& p;
  const TensorMaps& maps;
  const Mbarriers<STAGES>& full;
  int first_row;

  __device__ int row() const { return first_row + lane_index() % WARP_COPIES; }

  // The page of this lane's row in the tile at `key`. Callers read it ahead of the load, to hide
  // the page table's latency.
  __device__ int page(Request request, int key) const { return request.page(p, key + row()); }

  __device__ void queries(PipeState state, const Segment& segment) const {
    const int query_row = segment.first_row + row();
    const bool real = query_row < segment.request.nodes * p.group;
    copy_rows(state.tile(), first_row,
              real ? p.query(segment.request.index, segment.kv_head, query_row) : nullptr);
    cp_async_mbarrier_arrive(full.at(state.stage));
  }

  __device__ void keys(PipeState state, int key, int page, int kv_head) const {
    copy(p.keys, maps.keys, state, key, page, kv_head);
  }

  __device__ void values(PipeState state, int key, int page, int kv_head) const {
    copy(p.values, maps.values, state, key, page, kv_head);
  }

 private:
  __device__ void copy(const Cache& cache, const TensorMap& map, PipeState state, int key, int page,
                       int kv_head) const {
    const int lane = lane_index(), slot = p.slot(key + row());
    const bool readable = in_range(page, p.pages);
    const u32 mbarrier = full.at(state.stage);
    if (!maps.box_rows || __ballot_sync(kAllLanes, !readable)) {
      copy_rows(state.tile(), first_row, readable ? cache.row(page, slot, kv_head) : nullptr);
    } else if (lane < WARP_COPIES && (lane & (maps.box_rows - 1)) == 0) {
      mbarrier_expect_tx(mbarrier, maps.box_rows * kPanels * kPanelRowBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const u32 to = state.tile() + panel * kPanelBytes + row() * kPanelRowBytes;
        tma_load(to, map, panel * kPanelChannels, kv_head, slot, page, mbarrier);
      }
    }
    cp_async_mbarrier_arrive(mbarrier);
  }
};
