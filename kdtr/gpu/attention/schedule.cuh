// Shares the work evenly among a fixed grid, from lengths that only the device knows.
//
// Blocks form teams. A team's members take neighbouring row tiles over the same keys at the same
// time, so that memory is read once and the L2 cache serves the rest. A unit is one team's worth of
// row tiles of one request and KV head. The key tiles of all units lie end to end, and each team
// takes an equal stretch of that line, whether the batch is one long request or many ragged ones.
//
// A team thus has at most two units that it covers only in part. Their results go to the workspace,
// and `merge.cu` combines them in a fixed order, so a call's result is the same on every run.
// Defined by the launcher: TILE_ROWS, TILE_KEYS and VALUE_SIZE.
#pragma once

#include "attention/problem.cuh"

// The unit that the start of a team's stretch cuts in two, if any.
struct alignas(16) Border {
  int request, unit;
  int first_team, last_team;  // that share the unit; equal if nothing is cut here
};

// Mirrors TEAMS in teams.py. The grid is [size, count].
struct Teams {
  Element* partial_output;  // [2 * count, size, TILE_ROWS, VALUE_SIZE]
  float* partial_lse;       // [2 * count, size, TILE_ROWS], in base 2
  Border* borders;          // [count], left for the merge
  int size, count;
  int passes;  // units for each request and KV head
  int gap;     // the cost of starting and ending a unit, in tiles: the line has it after each

  __device__ int kv_head(int unit) const { return unit / passes; }
  __device__ int first_row(int unit, int member) const {
    return (unit % passes * size + member) * TILE_ROWS;
  }

  // A team's first partial result is the end of a unit, and its second the start of another.
  __device__ int partial_row(int team, bool starts_unit, int member, int row) const {
    return ((2 * team + starts_unit) * size + member) * TILE_ROWS + row;
  }
};

struct Unit {
  Request request;
  int index;  // among the request's units
  int start;  // on the line
  int tiles;

  // Even an empty request has a tile, all hidden, so that someone writes its padding.
  __device__ static int count_tiles(const Problem& p, Request request) {
    return max(divide_up(request.end_key(), TILE_KEYS) - request.first_key(p) / TILE_KEYS, 1);
  }

  __device__ int first_key(const Problem& p, int tile) const {
    return (request.first_key(p) / TILE_KEYS + tile) * TILE_KEYS;
  }
};

// The length of a request's part of the line.
__device__ inline int span(const Problem& p, const Teams& teams, int request) {
  return p.kv_heads * teams.passes * (Unit::count_tiles(p, Request::read(p, request)) + teams.gap);
}

// Every warp works this out for itself, which is quicker than waiting for another.
struct Line {
  int length;
  int stretch;  // each team's

  __device__ Line(const Problem& p, const Teams& teams) {
    int sum = 0;
#pragma unroll 1
    for (int index = lane_index(); index < p.batch; index += kWarpSize)
      sum += span(p, teams, index);
    length = __reduce_add_sync(kAllLanes, sum) - teams.gap;
    stretch = max(divide_up(length, teams.count), teams.gap);
  }
};

// The unit whose tiles or gap hold `position`, which must be on the line. For a whole warp.
__device__ inline Unit unit_at(const Problem& p, const Teams& teams, int position) {
  int start = 0;
  for (int first = 0;; first += kWarpSize) {
    const int index = first + lane_index();
    const int mine = index < p.batch ? span(p, teams, index) : 0;
    const int end = start + warp_running_sum(mine);
    const int passed = __popc(__ballot_sync(kAllLanes, end <= position));
    if (passed < kWarpSize) {
      start = __shfl_sync(kAllLanes, end - mine, passed);
      const Request request = Request::read(p, first + passed);
      const int tiles = Unit::count_tiles(p, request);
      const int unit = (position - start) / (tiles + teams.gap);
      return {request, unit, start + unit * (tiles + teams.gap), tiles};
    }
    start = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
}

// One block's part of one unit: a row tile over the keys [begin, end), in whole tiles.
struct Segment {
  Request request;
  int kv_head, first_row, begin, end;
  int partial_row;  // where the result goes in the workspace, or -1 if it is final

  // Where a row's result goes, and the factor that takes its lse there from base 2.
  struct Destination {
    Element* output;
    float* lse;
    float lse_factor;
  };

  __device__ Destination destination(const Problem& p, const Teams& teams, int tile_row) const {
    if (partial_row >= 0) {
      const i64 row = partial_row + tile_row;
      return {teams.partial_output + row * VALUE_SIZE, teams.partial_lse + row, 1.0f};
    }
    const i64 row = p.output_row(request.index, kv_head, first_row + tile_row);
    return {p.output + row * VALUE_SIZE, p.lse + row, kLn2};
  }
};

// A warp's way through its block's segments. It lives in shared memory, because the kernels need
// every register that they can get.
struct Walk {
  int position, stop;
  Segment segment;

  // Moves on to the next segment, if there is one. All lanes call this together.
  __device__ bool next(const Problem& p, const Teams& teams) {
    const int member = blockIdx.x, team = blockIdx.y;
    for (int at = position; at < stop;) {
      const Unit unit = unit_at(p, teams, at);
      const int first = at - unit.start, last = min(stop - unit.start, unit.tiles);
      const int first_row = teams.first_row(unit.index, member);
      at = unit.start + unit.tiles + teams.gap;
      if (first >= last || first_row >= p.rows()) continue;
      const bool whole = last - first == unit.tiles;
      __syncwarp();
      if (lane_index() == 0) {
        position = at;
        segment = {unit.request,
                   teams.kv_head(unit.index),
                   first_row,
                   unit.first_key(p, first),
                   unit.first_key(p, last),
                   whole ? -1 : teams.partial_row(team, first == 0, member, 0)};
      }
      __syncwarp();
      return true;
    }
    return false;
  }
};

__device__ inline Walk& own_walk() {
  constexpr int kMostWarps = 12;
  __shared__ Walk walks[kMostWarps];
  return walks[warp_index()];
}

__device__ inline void describe_border(const Problem& p, const Teams& teams) {
  const Line line(p, teams);
  const int position = blockIdx.y * line.stretch;
  Border border = {};
  if (position < line.length) {
    const Unit unit = unit_at(p, teams, position);
    const int last = unit.start + unit.tiles - 1;
    if (unit.start < position && position <= last) {
      border = {unit.request.index, unit.index, unit.start / line.stretch, last / line.stretch};
    }
  }
  if (lane_index() == 0) teams.borders[blockIdx.y] = border;
}

// Calls `work` with each of this block's segments. All threads of a warp must call it together.
template <typename Work>
__device__ inline void for_each_segment(const Problem& p, const Teams& teams, Work work) {
  Walk& walk = own_walk();
  const Line line(p, teams);
  if (lane_index() == 0) {
    walk.position = blockIdx.y * line.stretch;
    walk.stop = min(walk.position + line.stretch, line.length);
  }
  __syncwarp();
  while (walk.next(p, teams)) work(walk.segment);
  if (blockIdx.x == 0 && warp_index() == 0) describe_border(p, teams);
}
