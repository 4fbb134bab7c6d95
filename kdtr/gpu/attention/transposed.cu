// Tree attention for sm_80 and later, with the cache as the tensor cores' left operand. One
// persistent CTA runs on each SM, and takes TILE_ROWS rows through its range of the keys (see
// stream_k.cuh).
//
// The left operand has 16 or 64 rows, but the right one's columns come in eights. So with the query
// rows on the right, a tile of 72 rows costs 72. And only one warp reads each key or value, so a
// float8 cache is widened in registers, and never stored again. The price is that a row's scores
// lie in several warps, so this pays most for wide heads, which have few scores for their work.
//
// The warps form teams of four, which mbarriers connect:
//
//   loader -- tiles --> scores -- scores --> softmax -- probabilities --> values
//
// Each team goes on to the next segment by itself, so one segment's loads overlap the end of the
// one before. Hopper multiplies with wgmma, and any other card with mma.sync. The softmax has its
// own team only with mma.sync, and only where `setmaxnreg` can leave the others enough registers.
// Defined by the launcher: LOADER_REGISTERS, SCORE_REGISTERS, SOFTMAX_REGISTERS, VALUE_REGISTERS.

#include "attention/transposed_scores.cuh"
#include "attention/transposed_values.cuh"

// Small tiles pass sooner than the page table answers. So a warp's lanes look up the pages of
// several tiles together, and a whole such span ahead.
__device__ inline void loader_warp(const TileLoader& loader, const Segment& segment, Position& at) {
  constexpr int kSpanTiles = kWarpSize / kLoaderRows;
  const Request request = segment.request;
  const int end = end_of_keys(loader.p, segment), kv_head = segment.kv_head;
  const auto span_pages = [&](int key) {
    return loader.page(request, key + lane_index() / kLoaderRows * TILE_KEYS);
  };
  const auto await_room = [&] { shared().empty.wait(at.stage.advance().previous_lap()); };
  PageTable::Entry next_pages = span_pages(segment.begin);
  for (int key = segment.begin; key < end;) {
    const int pages = next_pages;
    next_pages = span_pages(key + kSpanTiles * TILE_KEYS);
#pragma unroll 1
    for (int tile = 0; tile < kSpanTiles && key < end; ++tile, key += TILE_KEYS) {
      const int page =
          __shfl_sync(kAllLanes, pages, tile * kLoaderRows + lane_index() % kLoaderRows);
      loader.load<false>(shared().full, at.stage, request, kv_head, key, page, await_room);
      if (!VALUES_IN_KEYS)
        loader.load<true>(shared().full, at.stage, request, kv_head, key, page, await_room);
    }
  }
}

template <int kRegisters>
__device__ inline void take_registers() {
  constexpr int kAtLaunch = (64 << 10) / THREADS / 8 * 8;
  if constexpr (kRegisters < kAtLaunch) setmaxnreg_dec<kRegisters>();
  if constexpr (kRegisters > kAtLaunch) setmaxnreg_inc<kRegisters>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_transposed(const AttentionParams p, const StreamK sk,
                         const __grid_constant__ TensorMaps maps) {
  Shared& s = shared();
  const bool holds_values = VALUES_IN_KEYS || threadIdx.x % 2,
             holds_keys = VALUES_IN_KEYS || !holds_values;
  s.full.init(LOADER_WARPS), s.empty.init(holds_keys * kScoreWarps + holds_values * VALUE_WARPS);
  s.scores_full.init(kScoreWarps), s.scores_empty.init(kScoreWarps);
  s.handover_full.init(kScoreWarps), s.handover_empty.init(VALUE_WARPS);
  if constexpr (TMA) fence_proxy_async();
  maps.prefetch();
  pdl_wait();
  start_schedulers(p, sk);

  // In the CTA come the score, value, softmax and loader warps, which is the quickest order.
  constexpr int kFirstSoftmaxWarp = kScoreWarps + VALUE_WARPS;
  const int warp = warp_index(), of_loader = warp - kFirstSoftmaxWarp - SOFTMAX_WARPS;
  Position at;
  if (of_loader >= 0) {
    take_registers<LOADER_REGISTERS>();
    const TileLoader loader{p, maps, of_loader};
    for_each_segment(p, sk, [&](const Segment& segment) { loader_warp(loader, segment, at); });
    cp_async_wait_all();
  } else if (warp < kScoreWarps) {
    take_registers<SCORE_REGISTERS>();
    for_each_segment(p, sk, [&](const Segment& segment) { score_warp(p, sk, segment, at); });
  } else if (SOFTMAX_WARPS && warp >= kFirstSoftmaxWarp) {
    take_registers<SOFTMAX_REGISTERS>();
    for_each_segment(p, sk, [&](const Segment& segment) { softmax_warp(p, sk, segment, at); });
  } else {
    take_registers<VALUE_REGISTERS>();
    for_each_segment(p, sk, [&](const Segment& segment) { value_warp(p, segment, at); });
  }
}
