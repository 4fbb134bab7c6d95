// MLA tree attention for sm_90a. A block takes 64 rows through its share of the keys (see
// schedule.cuh).
//
// The queries fill the registers of four warps, which leaves shared memory three whole tiles of
// keys. Those warps score a tile and hand its weights to eight others, which hold the sums, half
// the channels to each four. They multiply one tile's values during the next tile's softmax, and
// then copy a new tile into its place.

#include "attention/hopper_copies.cuh"

constexpr int kSummingWarps = 2 * kGroupWarps;
constexpr int kGroupChannels = VALUE_SIZE / 2;
static_assert(kSummingWarps * WARP_COPIES == TILE_KEYS);

using Sums = Fragment[kGroupChannels / 8];

// The last panel of a tile is not part of the values. Once scored, it is reused for the weights.
constexpr int kLastPanel = kTileBytes - kPanelBytes;

// Each tile of the ring, that of the queries too, passes these barriers in turn.
struct Shared {
  Barriers<STAGES> filled, scored, weighed, shrunk, summed;
  float kept[TILE_ROWS];
};

// Beside the scores, the registers that products can use hold 31 steps of 16 channels. The queries'
// last panel stays in shared memory, and so does the step before it, as two columns of vectors.
constexpr int kRegisterSteps = VALUE_SIZE / 16 - 1;
using Queries = u32[kRegisterSteps][4];

__device__ inline u32 query_panel() { return tile_memory() + STAGES * kTileBytes; }
__device__ inline u32 query_step() { return query_panel() + kPanelBytes; }

// What normalises each row's sums. By then the queries are done with.
__device__ inline float* factors() { return &shared_at<float>(query_panel()); }

__device__ inline void keep_last_queries(u32 tile) {
  const int mine = threadIdx.x * 16;
#pragma unroll
  for (int at = 0; at < kPanelBytes; at += kGroupThreads * 16) {
    shared_at<uint4>(query_panel() + at + mine) = shared_at<uint4>(tile + kLastPanel + at + mine);
  }
  const u32 vector = swizzled(threadIdx.x % TILE_ROWS, 6 + threadIdx.x / TILE_ROWS);
  shared_at<uint4>(query_step() + mine) =
      shared_at<uint4>(tile + kLastPanel - kPanelBytes + vector);
}

__device__ inline void compute_scores(const Queries& queries, u32 tile, Scores& scores) {
  const auto multiply = [&](const auto& left, int step) {
    product<TILE_KEYS, false>(scores, left, operand(tile, step_offset(step)), step > 0);
  };
  fence_for_tensor_cores();
  begin_products();
#pragma unroll
  for (int step = 0; step < kRegisterSteps; ++step) multiply(queries[step], step);
  multiply(describe(query_step(), TILE_ROWS * 16, 8 * 16), kRegisterSteps);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    multiply(operand(query_panel(), step_offset(i)), kRegisterSteps + 1 + i);
  end_products();
  wait_for_products<0>();
}

__device__ inline void write_weights(const Scores& weights, u32 tile, int tile_row) {
  const u32 first = tile + kLastPanel + swizzled(tile_row + fragment_row(0), 0) +
                    fragment_column() * sizeof(Element);
#pragma unroll
  for (int i = 0; i < 2 * TILE_KEYS / 8; ++i) {
    const int half = i % 2, vector = i / 2;
    shared_at<u32>((first ^ vector * 16) + half * 8 * kPanelRowBytes) =
        pack(Element{}, weights[vector][2 * half], weights[vector][2 * half + 1]);
  }
  fence_for_tensor_cores();
}

__device__ inline void write_rows(const float (&values)[2], float* rows) {
  if (fragment_column() == 0) rows[fragment_row(0)] = values[0], rows[fragment_row(1)] = values[1];
}

__device__ inline void score(const Problem& p, const Teams& teams, Shared& shared) {
  const int tile_row = warp_index() * kWarpRows;
  Cursor cursor;
  for_each_segment(p, teams, [&](const Segment& segment) {
    Queries queries;
    shared.filled.wait(cursor);
    keep_last_queries(cursor.tile());
    load_queries(cursor.tile(), tile_row, queries);
    fence_for_tensor_cores();
    shared.scored.arrive(cursor);
    shared.scored.wait(cursor);
    shared.weighed.arrive(cursor.advance());

    Softmax softmax;
    const Bounds bounds(p, segment);
    for (int key = segment.begin; key < bounds.end; key += TILE_KEYS) {
      Scores scores;
      float kept[2];
      shared.filled.wait(cursor);
      compute_scores(queries, cursor.tile(), scores);
      shared.scored.arrive(cursor);
      weigh_scores(p, segment, bounds, tile_row, key, softmax, scores, kept);
      shared.scored.wait(cursor);
      write_weights(scores, cursor.tile(), tile_row);
      shared.shrunk.wait(cursor.previous());
      write_rows(kept, shared.kept + tile_row);
      if (key + TILE_KEYS >= bounds.end) {
        float factor[2];
        softmax.finish(p, teams, segment, tile_row, true, factor);
        write_rows(factor, factors() + tile_row);
      }
      shared.weighed.arrive(cursor.advance());
    }
  });
}

__device__ inline void add_values(u32 tile, int channel, Sums& sums) {
  const u32 values = tile + channel / kPanelChannels * kPanelBytes;
  constexpr int kColumns = 128;
  pin(sums);
  begin_products();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
#pragma unroll
    for (int c = 0; c < kGroupChannels; c += kColumns) {
      const int offset = c / kPanelChannels * kPanelBytes + k * 16 * kPanelRowBytes;
      product<kColumns, true>(sums + c / 8, operand(tile, kLastPanel + k * 32),
                              operand(values, offset), true);
    }
  }
  end_products();
  wait_for_products<0>();
  pin(sums);
}

__device__ inline void sum(const Problem& p, const Teams& teams, const TensorMaps& maps,
                           const Shared& shared) {
  const int warp = warp_index() - kGroupWarps;
  const int tile_row = warp % kGroupWarps * kWarpRows,
            channel = warp / kGroupWarps * kGroupChannels;
  const Copier copier{p, maps, shared.filled, warp * WARP_COPIES};
  Cursor cursor;
  const auto read_rows = [&](const float* rows, float (&values)[2]) {
    for (int half = 0; half < 2; ++half) values[half] = rows[tile_row + fragment_row(half)];
  };

  for_each_segment(p, teams, [&](const Segment& segment) {
    const Request request = segment.request;
    const int end = segment.end;
    const auto fill_keys = [&](Cursor place, int page, int key) {
      if (key < end) copier.keys(place, key, page, 0);
    };
    // Uses the tile at `key`, and refills its stage once all warps are through.
    const auto take = [&](int key, auto use) {
      const int next_key = key + STAGES * TILE_KEYS, page = copier.page(request, next_key);
      shared.weighed.wait(cursor);
      use();
      shared.summed.arrive(cursor);
      shared.summed.wait(cursor);
      fill_keys(cursor.advance(), page, next_key);
    };

    int pages[STAGES - 1];
    for (int i = 0; i < STAGES - 1; ++i)
      pages[i] = copier.page(request, segment.begin + i * TILE_KEYS);
    Cursor ahead = cursor;
    copier.queries(ahead.advance(), segment);
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i)
      fill_keys(ahead.advance(), pages[i], segment.begin + i * TILE_KEYS);
    take(segment.begin - TILE_KEYS, [&] { shared.shrunk.arrive(cursor); });

    Sums sums = {};
    float factor[2];
    for (int key = segment.begin; key < end; key += TILE_KEYS) {
      take(key, [&] {
        read_rows(shared.kept, factor);
        shrink_sums(sums, factor);
        shared.shrunk.arrive(cursor);
        // Started any earlier, these products would slow the next scores down, and then leave the
        // tensor cores idle during their softmax.
        if (key + TILE_KEYS < end) shared.scored.wait(cursor.next());
        add_values(cursor.tile(), channel, sums);
        if (key + TILE_KEYS >= end) read_rows(factors(), factor);
      });
    }
    store_rows(p, teams, segment, tile_row, channel, sums, factor);
  });
}

extern "C" __global__ void __launch_bounds__(3 * kGroupThreads, 1)
    attention_hopper_mla(const Problem p, const Teams teams,
                         const __grid_constant__ TensorMaps maps) {
  __shared__ Shared shared;
  shared.filled.init(2 * kGroupThreads);
  shared.scored.init(kGroupThreads);
  shared.weighed.init(kGroupThreads);
  shared.shrunk.init(2 * kGroupThreads);
  shared.summed.init(2 * kGroupThreads);
  fence_for_tensor_cores();
  __syncthreads();
  maps.prefetch();
  wait_for_earlier_kernels();

  if (warp_index() < kGroupWarps) {
    claim_registers<184>();
    score(p, teams, shared);
  } else {
    give_up_registers<160>();
    sum(p, teams, maps, shared);
  }
}
