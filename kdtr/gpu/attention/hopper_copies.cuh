// How the Hopper kernels' tiles get from global memory into the ring.
//
// Runs of slots arrive by the tensor copy engine. Queries, small pages and a request's edges arrive
// by 16-byte asynchronous copies, which take any stride and put zeros where a slot must not be
// read. Defined by the launcher: WARP_COPIES.
#pragma once

#include "attention/hopper.cuh"

// Copies a warp's rows of a tile. Lane i brings the address of the i-th, or null for zeros.
__device__ inline void copy_rows(u32 tile, int first_row, const Element* my_row) {
  const int lane = lane_index(), vector = lane % 8;
#pragma unroll
  for (int i = 0; i < WARP_COPIES; i += 4) {
    const u64 row = __shfl_sync(kAllLanes, reinterpret_cast<u64>(my_row), i + lane / 8);
    const u32 to = tile + swizzled(first_row + i + lane / 8, vector);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const u64 from = row + vector * 16 + panel * kPanelRowBytes;
      copy_async(to + panel * kPanelBytes, reinterpret_cast<const void*>(from), row != 0);
    }
  }
}

// Mirrors TENSOR_MAPS in tensor_maps.py. A box is one panel of `box_rows` slots of a page.
struct TensorMaps {
  TensorMap keys, values;
  int box_rows;  // a power of two, or 0 if there are no maps

  __device__ void prefetch() const {
    if (threadIdx.x == 0 && box_rows) prefetch_map(keys), prefetch_map(values);
  }
};

// A warp's part in filling the ring: WARP_COPIES rows of each tile, a lane standing for each.
struct Copier {
  const Problem& p;
  const TensorMaps& maps;
  const Barriers<STAGES>& filled;
  int first_row;

  __device__ int row() const { return first_row + lane_index() % WARP_COPIES; }

  // For the tile that starts at `key`. It is read ahead of the copy, to hide its latency.
  __device__ int page(Request request, int key) const { return request.page(p, key + row()); }

  __device__ void queries(Cursor place, const Segment& segment) const {
    const int mine = segment.first_row + row();
    const bool real = mine < segment.request.nodes * p.group;
    copy_rows(place.tile(), first_row,
              real ? p.query(segment.request.index, segment.kv_head, mine) : nullptr);
    barrier_arrive_after_copies(filled.at(place.stage));
  }

  __device__ void keys(Cursor place, int key, int page, int kv_head) const {
    copy(p.keys, maps.keys, place, key, page, kv_head);
  }

  __device__ void values(Cursor place, int key, int page, int kv_head) const {
    copy(p.values, maps.values, place, key, page, kv_head);
  }

 private:
  __device__ void copy(const Cache& cache, const TensorMap& map, Cursor place, int key, int page,
                       int kv_head) const {
    const int lane = lane_index(), slot = p.slot(key + row());
    const bool readable = in_range(page, p.pages);
    const u32 barrier = filled.at(place.stage);
    if (!maps.box_rows || __ballot_sync(kAllLanes, !readable)) {
      copy_rows(place.tile(), first_row, readable ? cache.row(page, slot, kv_head) : nullptr);
    } else if (lane < WARP_COPIES && (lane & (maps.box_rows - 1)) == 0) {
      barrier_expect(barrier, maps.box_rows * kPanels * kPanelRowBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const u32 to = place.tile() + panel * kPanelBytes + row() * kPanelRowBytes;
        copy_box(to, map, panel * kPanelChannels, kv_head, slot, page, barrier);
      }
    }
    barrier_arrive_after_copies(barrier);
  }
};
