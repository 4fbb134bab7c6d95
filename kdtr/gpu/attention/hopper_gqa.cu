// GQA tree attention for sm_90a, with warp specialization. One persistent CTA runs on each SM, and
// takes 128 rows through its range of the keys (see stream_k.cuh).
//
// Warpgroup 0 is the producer. It loads queries, keys and values into one pipeline of tiles, so the
// next segment's loads overlap the end of this one. Warpgroups 1 and 2 are the consumers, with 64
// rows each, and take over most of the producer's registers.
//
// Two overlaps keep the tensor cores busy during the softmax. A consumer runs one tile's softmax
// while the previous tile's P V wgmma is in flight. And the consumers take turns to issue wgmmas
// (ping-pong), so that one's softmax runs during the other's wgmmas.

#include "attention/tma_loader.cuh"

using Queries = u32[KEY_SIZE / 16][4];
using OutputAcc = Fragment[VALUE_SIZE / 8];
using Probs = u32[TILE_KEYS / 16][4];

struct Pipeline {
  Mbarriers<STAGES> full, empty;
  Mbarriers<2> ping_pong;  // one for each consumer: lets that warpgroup issue its next wgmmas
};

__device__ inline void producer(const AttentionParams& p, const StreamK& sk, const TensorMaps& maps,
                                const Pipeline& pipe) {
  static_assert(kWarpgroupWarps * WARP_COPIES == TILE_KEYS);
  const TileLoader loader{p, maps, pipe.full, warp_index() * WARP_COPIES};
  PipeState state;
  const auto acquire = [&] {
    pipe.empty.wait({state.stage, state.phase ^ 1});  // passes at once on a stage's first use
    return state.advance();
  };
  for_each_segment(p, sk, [&](const Segment& segment) {
    const Request request = segment.request;
    const int end = segment.end, kv_head = segment.kv_head;
    int next_page = loader.page(request, segment.begin);
    loader.queries(acquire(), segment);
    for (int key = segment.begin; key < end; key += TILE_KEYS) {
      const int page = next_page;
      next_page = loader.page(request, key + TILE_KEYS);
      loader.keys(acquire(), key, page, kv_head);
      loader.values(acquire(), key, page, kv_head);
    }
  });
  cp_async_wait_all();
}

__device__ inline void issue_qk(const Queries& queries, u32 keys, Scores& scores) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < KEY_SIZE / 16; ++i)
    wgmma<TILE_KEYS, false>(scores, queries[i], tile_descriptor(keys, step_offset(i)), i > 0);
  wgmma_commit();
}

__device__ inline void issue_pv(const Probs& probs, u32 values, OutputAcc& acc) {
  wgmma_fence_operand(acc);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k)
    wgmma<VALUE_SIZE, true>(acc, probs[k], tile_descriptor(values, k * 16 * kPanelRowBytes), true);
  wgmma_commit();
}

__device__ inline void consumer(const AttentionParams& p, const StreamK& sk, const Segment& segment,
                                const Pipeline& pipe, PipeState& state, PipeState& turn) {
  const int tile_row = (warp_index() - kWarpgroupWarps) * kWarpRows;

  Queries queries;
  pipe.full.wait(state);
  load_queries(state.tile(), tile_row, queries);
  fence_proxy_async();
  pipe.empty.arrive(state.advance());

  const KeyBounds bounds(p, segment);
  OnlineSoftmax softmax;
  Scores scores;
  Probs probs;
  OutputAcc acc = {};
  float rescale[2];
  const auto pack_probs = [&] {
#pragma unroll
    for (int k = 0; k < TILE_KEYS / 16; ++k)
      pack_operand(scores[2 * k], scores[2 * k + 1], probs[k]);
  };

  pipe.full.wait(state);
  fence_proxy_async();
  issue_qk(queries, state.tile(), scores);
  wgmma_wait<0>();
  pipe.empty.arrive(state.advance());
  mask_and_softmax(p, segment, bounds, tile_row, segment.begin, softmax, scores, rescale);
  pack_probs();
  pipe.full.wait(state);
  for (int key = segment.begin + TILE_KEYS; key < bounds.end; key += TILE_KEYS) {
    const PipeState values = state.advance(), keys = state.advance();
    pipe.full.wait(keys);
    fence_proxy_async();
    pipe.ping_pong.wait(turn);
    issue_qk(queries, keys.tile(), scores);
    issue_pv(probs, values.tile(), acc);
    pipe.ping_pong.arrive({1 - turn.stage, 0});
    turn.phase ^= 1;
    wgmma_wait<1>();
    pipe.empty.arrive(keys);
    mask_and_softmax(p, segment, bounds, tile_row, key, softmax, scores, rescale);
    // Waiting for this tile's values here also keeps the compiler from moving the softmax below the
    // wgmma wait, where it would overlap nothing.
    pipe.full.wait(state);
    wgmma_wait<0>();
    wgmma_fence_operand(acc);
    pipe.empty.arrive(values);
    rescale_output(acc, rescale);
    pack_probs();
  }
  fence_proxy_async();
  issue_pv(probs, state.tile(), acc);
  float factor[2];
  softmax.finish(p, sk, segment, tile_row, true, factor);
  wgmma_wait<0>();
  wgmma_fence_operand(acc);
  pipe.empty.arrive(state.advance());
  store_rows(p, sk, segment, tile_row, 0, acc, factor);
}

extern "C" __global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    attention_hopper_gqa(const AttentionParams p, const StreamK sk,
                         const __grid_constant__ TensorMaps maps) {
  __shared__ Pipeline pipe;
  pipe.full.init(kWarpgroupThreads);
  pipe.empty.init(2 * kWarpgroupThreads);
  pipe.ping_pong.init(kWarpgroupThreads);
  fence_proxy_async();
  __syncthreads();
  maps.prefetch();
  pdl_wait();

  if (warp_index() < kWarpgroupWarps) {
    setmaxnreg_dec<56>();
    producer(p, sk, maps, pipe);
  } else {
    setmaxnreg_inc<224>();
    const u32 warpgroup = warp_index() / kWarpgroupWarps - 1;
    PipeState state, turn{warpgroup, warpgroup == 0};  // consumer 0 has the first turn
    for_each_segment(p, sk,
                     [&](const Segment& segment) { consumer(p, sk, segment, pipe, state, turn); });
  }
}
