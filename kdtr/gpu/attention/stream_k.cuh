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

// Rows move in pieces of 16 bytes, or of 8 if their size is no multiple of 16, as with heads of
// 100.
__device__ constexpr int piece_bytes(int row_bytes) { return row_bytes % 16 ? 8 : 16; }

constexpr int kPieceChannels = piece_bytes(VALUE_SIZE * sizeof(Element)) / sizeof(Element);

struct alignas(kPieceChannels * sizeof(Element)) OutputPiece {
  u32 pairs[kPieceChannels / 2];
};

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
  // Every CTA waits for its schedule, so the launcher works out all that the shapes decide. If all
  // units were cut alike, each would have `parts`, and a group would take up to `turns` of those.
  int parts, turns;
  Divider by_parts, by_groups, by_passes;

  __device__ int kv_head(int unit) const { return by_passes(unit); }
  __device__ int first_row(int unit, int cta_rank) const {
    return ((unit - kv_head(unit) * passes) * group_size + cta_rank) * TILE_ROWS;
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

// The requests from `first` on, one for each lane. Lanes past the batch repeat its last.
__device__ inline Request lane_request(const AttentionParams& p, int first) {
  return Request::read(p, min(first + lane_index(), p.batch - 1));
}

// How the sequence of tiles is divided among the groups.
struct Partition {
  int total_tiles, group_tiles;  // in the whole sequence, and in each group's range
  int unit_tiles;  // if not 0, every unit is padded to this length, a multiple of group_tiles

  // `mine` is `lane_request(p, 0)`, here and below.
  __device__ static Partition of(const AttentionParams& p, const StreamK& sk, Request mine) {
    int sum = 0, longest = 0;
#pragma unroll 1
    for (int first = 0;; mine = lane_request(p, first)) {
      const int tiles = WorkUnit::count_tiles(p, mine) + sk.overhead_tiles;
      if (first + lane_index() < p.batch) sum += tiles, longest = max(longest, tiles);
      if ((first += kWarpSize) >= p.batch) break;
    }
    const int units_each = p.kv_heads * sk.passes, units = p.batch * units_each, parts = sk.parts;
    const int total = __reduce_add_sync(kAllLanes, sum) * units_each - sk.overhead_tiles;
    const int share = max(sk.by_groups(total + sk.group_count - 1), sk.overhead_tiles);
    const int part_tiles = sk.by_parts(__reduce_max_sync(kAllLanes, longest) + parts - 1);
    const int slack = parts == 1 ? share / 10 : sk.overhead_tiles;
    if (sk.may_split && sk.turns * part_tiles > share + slack) return {total, share, 0};
    return {units * parts * part_tiles, part_tiles, parts * part_tiles};
  }
};

// The work unit whose tiles or overhead hold `position`, which must be less than the total. Called
// by a whole warp, which scans 32 requests at a time.
__device__ inline WorkUnit unit_at(const AttentionParams& p, const StreamK& sk, Request mine,
                                   int unit_tiles, int position) {
  const auto extent = [&](int tiles) { return max(tiles + sk.overhead_tiles, unit_tiles); };
#pragma unroll 1
  for (int first = 0, start = 0;; mine = lane_request(p, first += kWarpSize)) {
    const int tiles = WorkUnit::count_tiles(p, mine);
    const int cost = first + lane_index() < p.batch ? p.kv_heads * sk.passes * extent(tiles) : 0;
    const int end = start + warp_inclusive_sum(cost);
    const int passed = __popc(__ballot_sync(kAllLanes, end <= position));
    if (passed < kWarpSize) {
      const auto its = [&](int value) { return __shfl_sync(kAllLanes, value, passed); };
      const Request request{first + passed, its(mine.nodes), its(mine.prefix), its(mine.table_row)};
      const int request_start = its(end - cost), its_tiles = its(tiles);
      const int unit = u32(position - request_start) / extent(its_tiles);
      return {request, unit, request_start + unit * extent(its_tiles), its_tiles};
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
  Segment segment;  // `end` is 0 if there is no more

  // The scheduler at its next segment. All lanes call this together. One lane of each group gives
  // its first call the partition's `group_tiles`, and so records the group's boundary.
  __device__ TileScheduler next(const AttentionParams& p, const StreamK& sk, Request mine,
                                u32 group_tiles) const {
    const int cta_rank = blockIdx.x, cta_group = blockIdx.y;
    for (int at = position; at < stop; group_tiles = 0) {
      const WorkUnit unit = unit_at(p, sk, mine, unit_tiles, at);
      const int first = at - unit.start, last = min(stop - unit.start, unit.tiles);
      if (group_tiles && 0 < first && first < unit.tiles) {
        sk.boundaries[cta_group] = {unit.request.index, unit.index, int(unit.start / group_tiles),
                                    int((unit.start + unit.tiles - 1) / group_tiles)};
      }
      const int first_row = sk.first_row(unit.index, cta_rank);
      at = unit_tiles ? min(unit.start + i64(sk.group_count) * unit_tiles, i64(stop))
                      : unit.start + unit.tiles + sk.overhead_tiles;
      if (first >= last || first_row >= p.rows()) continue;
      const bool whole = last - first == unit.tiles;
      const Segment found{unit.request,
                          sk.kv_head(unit.index),
                          first_row,
                          unit.first_key(p, first),
                          unit.first_key(p, last),
                          whole ? -1 : sk.partial_row(cta_group, first == 0, cta_rank, 0),
                          first == 0};
      return {unit_tiles, at, stop, found};
    }
    return {};
  }
};

__device__ inline TileScheduler& scheduler_of(int warp) {
  __shared__ TileScheduler schedulers[THREADS / kWarpSize];
  return schedulers[warp];
}

// Finds the CTA's first segment, and ends at a barrier. One warp does so for all, since they would
// slow each other down.
__device__ inline void start_schedulers(const AttentionParams& p, const StreamK& sk) {
  if (warp_index() == THREADS / kWarpSize - 1) {
    const Request mine = lane_request(p, 0);
    const auto [total_tiles, group_tiles, unit_tiles] = Partition::of(p, sk, mine);
    const int position = blockIdx.y * group_tiles;
    const int stop = min(unit_tiles == group_tiles ? kIntMax : position + group_tiles, total_tiles);
    const bool records_boundary = blockIdx.x == 0 && lane_index() == 0;
    if (records_boundary) sk.boundaries[blockIdx.y] = {};
    const TileScheduler first =
        TileScheduler{unit_tiles, position, stop}.next(p, sk, mine, records_boundary * group_tiles);
    if (lane_index() < THREADS / kWarpSize) scheduler_of(lane_index()) = first;
  }
  __syncthreads();
}

// Calls `work` with each of this CTA's segments. All lanes of a warp must call it together. The
// loop is marked as uniform, or `work` could not use the uniform registers.
template <typename Work>
__device__ inline void for_each_segment(const AttentionParams& p, const StreamK& sk, Work work) {
  TileScheduler& scheduler = scheduler_of(warp_index());
  while (warp_uniform(scheduler.segment.end)) {
    work(scheduler.segment);
    if (warp_uniform(scheduler.position >= scheduler.stop)) break;
    const TileScheduler next = scheduler.next(p, sk, lane_request(p, 0), 0);
    __syncwarp();
    if (lane_index() == 0) scheduler = next;
    __syncwarp();
  }
}
