// The stream-K tile scheduler: it balances the work over a fixed grid of persistent CTAs. The
// lengths are read on the device, so one captured graph serves any batch of the same shapes.
//
// CTAs form groups. The CTAs of a group take neighbouring row tiles over the same keys at the same
// time, so that the keys come from DRAM once and from L2 after that. A work unit is one group's row
// tiles of one request and KV head. The key tiles of all units form one sequence, and each group
// takes an equal range of it, whether the batch is one long request or many ragged ones.
//
// A group therefore covers at most two units only in part (split-KV). It writes their partial
// results to the workspace, and merge.cu combines them in a fixed order, so the result is
// deterministic. Splitting has a cost, and so has moving on to a second unit. So where it
// balances almost as well, each unit goes to the same number of groups, or the units are dealt out
// whole, in turn.
// Defined by the launcher: THREADS, TILE_ROWS, TILE_KEYS and VALUE_SIZE.
#pragma once

#include "attention/params.cuh"

// The work unit that is split where a CTA group's range begins, if any.
struct alignas(16) SplitBoundary {
  int request, unit;
  int first_group, last_group;  // the CTA groups that share it; equal if no unit is split here
};

// Filled by the launcher, so the layout must match its declaration in Python. The grid is
// [group_size, group_count]: blockIdx.x is a CTA's rank in its group, and blockIdx.y the group.
struct StreamK {
  Element* partial_output;      // [2 * group_count, group_size, TILE_ROWS, VALUE_SIZE]
  float* partial_lse;           // [2 * group_count, group_size, TILE_ROWS], in base 2
  SplitBoundary* boundaries;    // [group_count], read by the merge kernel
  int group_size, group_count;  // CTAs in a group, and groups in the grid
  int passes;                   // work units for each request and KV head
  int overhead_tiles;  // the cost of a unit's prologue and epilogue, counted after its tiles
  int may_split;       // 0 if no merge kernel follows

  __device__ int kv_head(int unit) const { return unit / passes; }
  __device__ int first_row(int unit, int cta_rank) const {
    return (unit % passes * group_size + cta_rank) * TILE_ROWS;
  }

  // A group has two workspace slots: the first for a unit that an earlier group began, and the
  // second for a unit that it begins and a later group finishes.
  __device__ int partial_row(int cta_group, bool starts_unit, int cta_rank, int row) const {
    return ((2 * cta_group + starts_unit) * group_size + cta_rank) * TILE_ROWS + row;
  }
};

struct WorkUnit {
  Request request;
  int index;  // among the request's units
  int start;  // its first tile's position in the sequence of all tiles
  int tiles;

  // An empty request still gets one fully masked tile, so that some CTA writes its padding rows.
  __device__ static int count_tiles(const AttentionParams& p, Request request) {
    return max(ceil_div(request.end_key(), TILE_KEYS) - request.first_key(p) / TILE_KEYS, 1);
  }

  __device__ int first_key(const AttentionParams& p, int tile) const {
    return (request.first_key(p) / TILE_KEYS + tile) * TILE_KEYS;
  }
};

// How the sequence of tiles is divided among the groups. Every warp computes this itself, which is
// faster than waiting for another warp's result.
struct Partition {
  int total_tiles, group_tiles;  // in the whole sequence, and in each group's range
  int unit_tiles;  // if not 0, every unit is padded to this length, a multiple of group_tiles

  __device__ static Partition of(const AttentionParams& p, const StreamK& sk) {
    int sum = 0, longest = 0;
#pragma unroll 1
    for (int index = lane_index(); index < p.batch; index += kWarpSize) {
      const int tiles = WorkUnit::count_tiles(p, Request::read(p, index)) + sk.overhead_tiles;
      sum += tiles, longest = max(longest, tiles);
    }
    const int units_each = p.kv_heads * sk.passes, units = p.batch * units_each;
    const int total = __reduce_add_sync(kAllLanes, sum) * units_each - sk.overhead_tiles;
    const int share = max(ceil_div(total, sk.group_count), sk.overhead_tiles);
    longest = __reduce_max_sync(kAllLanes, longest);
    const int parts = sk.may_split ? max(sk.group_count / units, 1) : 1;
    const int part_tiles = ceil_div(longest, parts), turns = ceil_div(units, sk.group_count);
    const int slack = parts == 1 ? share / 10 : sk.overhead_tiles;
    if (sk.may_split && turns * part_tiles > share + slack) return {total, share, 0};
    return {units * parts * part_tiles, part_tiles, parts * part_tiles};
  }
};

// How much of the sequence a unit with this many tiles takes, given the partition's `unit_tiles`.
__device__ inline int unit_extent(const StreamK& sk, int unit_tiles, int tiles) {
  return max(tiles + sk.overhead_tiles, unit_tiles);
}

// The work unit whose tiles or overhead hold `position`, which must be less than the total. Called
// by a whole warp, which scans 32 requests at a time.
__device__ inline WorkUnit unit_at(const AttentionParams& p, const StreamK& sk, int unit_tiles,
                                   int position) {
  int start = 0;
  for (int first = 0;; first += kWarpSize) {
    const int index = first + lane_index();
    const Request mine = Request::read(p, min(index, p.batch - 1));
    const int extent = unit_extent(sk, unit_tiles, WorkUnit::count_tiles(p, mine));
    const int cost = index < p.batch ? p.kv_heads * sk.passes * extent : 0;
    const int end = start + warp_inclusive_sum(cost);
    const int passed = __popc(__ballot_sync(kAllLanes, end <= position));
    if (passed < kWarpSize) {
      start = __shfl_sync(kAllLanes, end - cost, passed);
      const Request request = Request::read(p, first + passed);
      const int tiles = WorkUnit::count_tiles(p, request);
      const int unit = (position - start) / unit_extent(sk, unit_tiles, tiles);
      return {request, unit, start + unit * unit_extent(sk, unit_tiles, tiles), tiles};
    }
    start = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
}

// One CTA's part of one work unit: a row tile over the keys [begin, end), in whole tiles.
struct Segment {
  Request request;
  int kv_head, first_row, begin, end;
  int partial_row;  // where the result goes in the workspace, or -1 if it is final
  bool starts_unit;

  // Where a row's result goes. `lse_factor` converts a final lse to base e; a partial one stays in
  // base 2.
  struct Destination {
    Element* output;
    float* lse;
    float lse_factor;
  };

  __device__ Destination destination(const AttentionParams& p, const StreamK& sk,
                                     int tile_row) const {
    if (partial_row >= 0) {
      const i64 row = partial_row + tile_row;
      return {sk.partial_output + row * VALUE_SIZE, sk.partial_lse + row, 1.0f};
    }
    const i64 row = p.output_row(request.index, kv_head, first_row + tile_row);
    return {p.output + row * VALUE_SIZE, p.lse + row, kLn2};
  }
};

// Iterates over a CTA's segments. Each warp has its own, in shared memory because the kernels have
// no registers to spare.
struct TileScheduler {
  int unit_tiles, position, stop;
  Segment segment;

  // Moves on to the next segment, if there is one. All lanes call this together.
  __device__ bool next(const AttentionParams& p, const StreamK& sk) {
    const int cta_rank = blockIdx.x, cta_group = blockIdx.y;
    for (int at = position; at < stop;) {
      const WorkUnit unit = unit_at(p, sk, unit_tiles, at);
      const int first = at - unit.start, last = min(stop - unit.start, unit.tiles);
      const int first_row = sk.first_row(unit.index, cta_rank);
      at = unit_tiles ? min(unit.start + i64(sk.group_count) * unit_tiles, i64(stop))
                      : unit.start + unit.tiles + sk.overhead_tiles;
      if (first >= last || first_row >= p.rows()) continue;
      const bool whole = last - first == unit.tiles;
      __syncwarp();
      if (lane_index() == 0) {
        position = at;
        segment = {unit.request,
                   sk.kv_head(unit.index),
                   first_row,
                   unit.first_key(p, first),
                   unit.first_key(p, last),
                   whole ? -1 : sk.partial_row(cta_group, first == 0, cta_rank, 0),
                   first == 0};
      }
      __syncwarp();
      return true;
    }
    return false;
  }
};

__device__ inline TileScheduler& this_warps_scheduler() {
  __shared__ TileScheduler schedulers[THREADS / kWarpSize];
  return schedulers[warp_index()];
}

__device__ inline void write_split_boundary(const AttentionParams& p, const StreamK& sk) {
  const Partition partition = Partition::of(p, sk);
  const int position = blockIdx.y * partition.group_tiles;
  SplitBoundary boundary = {};
  if (position < partition.total_tiles) {
    const WorkUnit unit = unit_at(p, sk, partition.unit_tiles, position);
    const int last = unit.start + unit.tiles - 1;
    if (unit.start < position && position <= last) {
      boundary = {unit.request.index, unit.index, unit.start / partition.group_tiles,
                  last / partition.group_tiles};
    }
  }
  if (lane_index() == 0) sk.boundaries[blockIdx.y] = boundary;
}

// Calls `work` with each of this CTA's segments. All lanes of a warp must call it together.
template <typename Work>
__device__ inline void for_each_segment(const AttentionParams& p, const StreamK& sk, Work work) {
  TileScheduler& scheduler = this_warps_scheduler();
  const Partition partition = Partition::of(p, sk);
  if (lane_index() == 0) {
    scheduler.unit_tiles = partition.unit_tiles;
    scheduler.position = blockIdx.y * partition.group_tiles;
    const bool whole_units = partition.unit_tiles == partition.group_tiles;
    const int stop = whole_units ? kIntMax : scheduler.position + partition.group_tiles;
    scheduler.stop = min(stop, partition.total_tiles);
  }
  __syncwarp();
  while (scheduler.next(p, sk)) work(scheduler.segment);
  if (blockIdx.x == 0 && warp_index() == 0) write_split_boundary(p, sk);
}
