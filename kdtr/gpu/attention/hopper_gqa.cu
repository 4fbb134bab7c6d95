// GQA tree attention for sm_90a. A block takes 128 rows through its share of the keys (see
// schedule.cuh).
//
// Four warps only copy: queries, keys and values pass through one ring of tiles, so the next
// segment's arrive while this one ends. Two groups of four warps take 64 rows each. A group runs
// one tile's softmax while the tensor cores multiply the previous tile's values. The groups take
// turns to start products, so that one's softmax also falls within the other's.

#include "attention/hopper_copies.cuh"

using Queries = u32[KEY_SIZE / 16][4];
using Sums = Fragment[VALUE_SIZE / 8];
using Weights = u32[TILE_KEYS / 16][4];

struct Ring {
  Barriers<STAGES> filled, emptied;
  Barriers<2> turns;  // for each group, its leave to start products
};

__device__ inline void copy_tiles(const Problem& p, const Teams& teams, const TensorMaps& maps,
                                  const Ring& ring) {
  static_assert(kGroupWarps * WARP_COPIES == TILE_KEYS);
  const Copier copier{p, maps, ring.filled, warp_index() * WARP_COPIES};
  Cursor cursor;
  const auto emptied = [&] {
    ring.emptied.wait({cursor.stage, cursor.parity ^ 1});  // passes at once the first time round
    return cursor.advance();
  };
  for_each_segment(p, teams, [&](const Segment& segment) {
    const Request request = segment.request;
    const int end = segment.end, kv_head = segment.kv_head;
    int next_page = copier.page(request, segment.begin);
    copier.queries(emptied(), segment);
    for (int key = segment.begin; key < end; key += TILE_KEYS) {
      const int page = next_page;
      next_page = copier.page(request, key + TILE_KEYS);
      copier.keys(emptied(), key, page, kv_head);
      copier.values(emptied(), key, page, kv_head);
    }
  });
  wait_for_copies();
}

__device__ inline void start_scores(const Queries& queries, u32 keys, Scores& scores) {
  begin_products();
#pragma unroll
  for (int i = 0; i < KEY_SIZE / 16; ++i) {
    product<TILE_KEYS, false>(scores, queries[i], operand(keys, step_offset(i)), i > 0);
  }
  end_products();
}

__device__ inline void start_values(const Weights& weights, u32 values, Sums& sums) {
  pin(sums);
  begin_products();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    product<VALUE_SIZE, true>(sums, weights[k], operand(values, k * 16 * kPanelRowBytes), true);
  }
  end_products();
}

__device__ inline void attend(const Problem& p, const Teams& teams, const Segment& segment,
                              const Ring& ring, Cursor& cursor, Cursor& turn) {
  const int tile_row = (warp_index() - kGroupWarps) * kWarpRows;

  Queries queries;
  ring.filled.wait(cursor);
  load_queries(cursor.tile(), tile_row, queries);
  fence_for_tensor_cores();
  ring.emptied.arrive(cursor.advance());

  const Bounds bounds(p, segment);
  Softmax softmax;
  Scores scores;
  Weights weights;
  Sums sums = {};
  float kept[2];
  const auto pack_weights = [&] {
#pragma unroll
    for (int k = 0; k < TILE_KEYS / 16; ++k)
      pack_operand(scores[2 * k], scores[2 * k + 1], weights[k]);
  };

  ring.filled.wait(cursor);
  fence_for_tensor_cores();
  start_scores(queries, cursor.tile(), scores);
  wait_for_products<0>();
  ring.emptied.arrive(cursor.advance());
  weigh_scores(p, segment, bounds, tile_row, segment.begin, softmax, scores, kept);
  pack_weights();
  ring.filled.wait(cursor);
  for (int key = segment.begin + TILE_KEYS; key < bounds.end; key += TILE_KEYS) {
    const Cursor values = cursor.advance(), keys = cursor.advance();
    ring.filled.wait(keys);
    fence_for_tensor_cores();
    ring.turns.wait(turn);
    start_scores(queries, keys.tile(), scores);
    start_values(weights, values.tile(), sums);
    ring.turns.arrive({1 - turn.stage, 0});
    turn.parity ^= 1;
    wait_for_products<1>();
    ring.emptied.arrive(keys);
    weigh_scores(p, segment, bounds, tile_row, key, softmax, scores, kept);
    // Waiting here for this tile's values also stops the compiler from putting the softmax after
    // the wait below.
    ring.filled.wait(cursor);
    wait_for_products<0>();
    pin(sums);
    ring.emptied.arrive(values);
    shrink_sums(sums, kept);
    pack_weights();
  }
  fence_for_tensor_cores();
  start_values(weights, cursor.tile(), sums);
  float factor[2];
  softmax.finish(p, teams, segment, tile_row, true, factor);
  wait_for_products<0>();
  pin(sums);
  ring.emptied.arrive(cursor.advance());
  store_rows(p, teams, segment, tile_row, 0, sums, factor);
}

extern "C" __global__ void __launch_bounds__(3 * kGroupThreads, 1)
    attention_hopper_gqa(const Problem p, const Teams teams,
                         const __grid_constant__ TensorMaps maps) {
  __shared__ Ring ring;
  ring.filled.init(kGroupThreads);
  ring.emptied.init(2 * kGroupThreads);
  ring.turns.init(kGroupThreads);
  fence_for_tensor_cores();
  __syncthreads();
  maps.prefetch();
  wait_for_earlier_kernels();

  if (warp_index() < kGroupWarps) {
    give_up_registers<56>();
    copy_tiles(p, teams, maps, ring);
  } else {
    claim_registers<224>();
    const u32 group = warp_index() / kGroupWarps - 1;
    Cursor cursor, turn{group, group == 0};  // the first group's first wait passes at once
    for_each_segment(
        p, teams, [&](const Segment& segment) { attend(p, teams, segment, ring, cursor, turn); });
  }
}
