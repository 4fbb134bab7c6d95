// MLA tree attention for sm_90a, with warp specialization. One persistent CTA runs on each SM, and
// takes 64 rows through its range of the keys (see stream_k.cuh).
//
// Warpgroup 0 computes Q K^T and the softmax. It holds most of Q in registers, which leaves room in
// shared memory for three whole tiles of keys. It passes the probabilities P through shared memory
// to warpgroups 1 and 2, which each accumulate P V for half of the output channels, during the next
// tile's softmax.
//
// There is no separate producer: the P V warpgroups are a tile's last consumers, so they load the
// next tile into its stage.

#include "attention/tile_loader.cuh"

constexpr int kWarpgroupChannels = VALUE_SIZE / 2;
static_assert(TILE_ROWS == TILE_KEYS, "the query tile takes one stage of the pipeline");

using OutputAcc = Fragment[kWarpgroupChannels / 8];

// A tile's last panel holds key channels that are not values. After Q K^T, it is reused for P.
constexpr int kLastPanel = kTileBytes - kPanelBytes;

// Every stage, the query tile's too, passes these mbarriers in order: the tile is loaded; Q K^T has
// read it; P and `rescale` are written; `rescale` has been read; P V has read the tile.
struct SharedStorage {
  Mbarriers<STAGES> full, qk_done, probs_ready, rescale_done, pv_done;
  Mbarriers<STAGES> float8_full;
  float rescale[TILE_ROWS];
};

// Next to the scores, the registers that wgmma can use hold 31 of Q's steps of 16 channels. Q's
// last panel stays in shared memory, and so does the step before it, unswizzled, as two columns of
// 16-byte vectors.
constexpr int kRegisterSteps = VALUE_SIZE / 16 - 1;
using Queries = u32[kRegisterSteps][4];

__device__ inline u32 query_panel() { return tile_memory() + STAGES * kTileBytes; }
__device__ inline u32 query_step() { return query_panel() + kPanelBytes; }

// 1 / row sum, for the epilogue. It overwrites Q's last panel after the segment's last Q K^T.
__device__ inline float* inverse_row_sums() { return &shared_at<float>(query_panel()); }

__device__ inline void stash_last_queries(u32 tile) {
  const int mine = threadIdx.x * 16;
#pragma unroll
  for (int at = 0; at < kPanelBytes; at += kWarpgroupThreads * 16)
    shared_at<uint4>(query_panel() + at + mine) = shared_at<uint4>(tile + kLastPanel + at + mine);
  const u32 vector = swizzled(threadIdx.x % TILE_ROWS, 6 + threadIdx.x / TILE_ROWS);
  shared_at<uint4>(query_step() + mine) =
      shared_at<uint4>(tile + kLastPanel - kPanelBytes + vector);
}

__device__ inline void multiply_qk(const Queries& queries, u32 tile, Scores& scores) {
  const auto multiply = [&](const auto& left, int step) {
    wgmma<TILE_KEYS, false>(scores, left, tile_descriptor(tile, step_offset(step)), step > 0);
  };
  fence_proxy_async();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRegisterSteps; ++step) multiply(queries[step], step);
  multiply(wgmma_descriptor(query_step(), TILE_ROWS * 16, 8 * 16), kRegisterSteps);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    multiply(tile_descriptor(query_panel(), step_offset(i)), kRegisterSteps + 1 + i);
  wgmma_commit();
  wgmma_wait<0>();
}

__device__ inline void write_probs(const Scores& probs, u32 tile, int tile_row) {
  const u32 first = tile + kLastPanel + swizzled(tile_row + fragment_row(0), 0) +
                    fragment_column() * sizeof(Element);
#pragma unroll
  for (int i = 0; i < 2 * TILE_KEYS / 8; ++i) {
    const int half = i % 2, vector = i / 2;
    shared_at<u32>((first ^ vector * 16) + half * 8 * kPanelRowBytes) =
        pack(Element{}, probs[vector][2 * half], probs[vector][2 * half + 1]);
  }
  fence_proxy_async();
}

__device__ inline void write_rows(const float (&values)[2], float* rows) {
  if (fragment_column() == 0) rows[fragment_row(0)] = values[0], rows[fragment_row(1)] = values[1];
}

__device__ inline void qk_warpgroup(const AttentionParams& p, const StreamK& sk,
                                    SharedStorage& shared) {
  const int tile_row = warp_index() * kWarpRows;
  PipeState state;
  for_each_segment(p, sk, [&](const Segment& segment) {
    Queries queries;
    prefetch_mask(p, segment, tile_row);
    shared.full.wait(state);
    stash_last_queries(state.tile());
    load_queries(state.tile(), tile_row, queries);
    fence_proxy_async();
    shared.qk_done.arrive(state);
    shared.qk_done.wait(state);
    shared.probs_ready.arrive(state.advance());

    OnlineSoftmax softmax;
    const KeyBounds bounds(p, segment);
    for (int key = segment.begin; key < bounds.end; key += TILE_KEYS) {
      Scores scores;
      float rescale[2];
      shared.full.wait(state);
      multiply_qk(queries, state.tile(), scores);
      shared.qk_done.arrive(state);
      mask_and_softmax(p, segment, bounds, tile_row, key, softmax, scores, rescale);
      shared.qk_done.wait(state);
      write_probs(scores, state.tile(), tile_row);
      shared.rescale_done.wait(state.previous());
      write_rows(rescale, shared.rescale + tile_row);
      if (key + TILE_KEYS >= bounds.end) {
        float factor[2];
        softmax.finish(p, sk, segment, tile_row, factor);
        write_rows(factor, inverse_row_sums() + tile_row);
      }
      shared.probs_ready.arrive(state.advance());
    }
  });
}

__device__ inline void issue_pv(u32 tile, int channel, OutputAcc& acc) {
  const u32 values = tile + channel / kPanelChannels * kPanelBytes;
  wgmma_fence_operand(acc);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    wgmma<kWarpgroupChannels, true>(acc, tile_descriptor(tile, kLastPanel + k * 32),
                                    tile_descriptor(values, k * 16 * kPanelRowBytes), true);
  }
  wgmma_commit();
}

__device__ inline void pv_warpgroups(const AttentionParams& p, const StreamK& sk,
                                     const TensorMaps& maps, const SharedStorage& shared) {
  const int warp = warp_index() - kWarpgroupWarps;
  const int tile_row = warp % kWarpgroupWarps * kWarpRows;
  const int channel = warp / kWarpgroupWarps * kWarpgroupChannels;
  const TileLoader loader{p, maps, kFloat8 ? shared.float8_full : shared.full, warp};
  PipeState state;
  const auto read_rows = [&](const float* rows, float (&values)[2]) {
    for (int half = 0; half < 2; ++half) values[half] = rows[tile_row + fragment_row(half)];
  };

  for_each_segment(p, sk, [&](const Segment& segment) {
    const Request request = segment.request;
    const int end = segment.end;
    const auto load_keys = [&](PipeState into, int page, int key) {
      if (key < end) loader.keys(into, request, 0, key, page);
    };
    // Consumes the tile at `key`, and refills its stage once all P V warps have finished with it.
    const auto consume = [&](int key, auto use) {
      const int next_key = key + STAGES * TILE_KEYS, page = loader.page(request, next_key);
      shared.probs_ready.wait(state);
      use();
      shared.pv_done.arrive(state);
      shared.pv_done.wait(state);
      load_keys(state.advance(), page, next_key);
    };

    int pages[STAGES - 1];
    for (int i = 0; i < STAGES - 1; ++i)
      pages[i] = loader.page(request, segment.begin + i * TILE_KEYS);
    PipeState ahead = state;
    const int query_row = warp * kLoaderRows;
    copy_queries<kLoaderRows, VALUE_SIZE>(p, p.q, segment, query_row, ahead.tile());
    copy_queries<kLoaderRows, KEY_SIZE - VALUE_SIZE>(p, p.q_rope, segment, query_row,
                                                     ahead.tile() + kLastPanel);
    if (kFloat8) shared.float8_full.arrive(ahead);  // keeps its phases in step
    shared.full.arrive_after_copies(ahead.advance());
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i)
      load_keys(ahead.advance(), pages[i], segment.begin + i * TILE_KEYS);
    // Float8 keys are widened two tiles ahead, while P V runs.
    const auto widen = [&](PipeState stage, int key) {
      if (kFloat8 && key < end) loader.widen<KEY_SIZE>(stage, shared.full);
    };
    widen(state.next(), segment.begin);
    consume(segment.begin - TILE_KEYS, [&] { shared.rescale_done.arrive(state); });
    widen(state.next(), segment.begin + TILE_KEYS);

    OutputAcc acc = {};
    float factor[2];
    for (int key = segment.begin; key < end; key += TILE_KEYS) {
      consume(key, [&] {
        read_rows(shared.rescale, factor);
        rescale_output(acc, factor);
        shared.rescale_done.arrive(state);
        // Issued any earlier, P V would compete with the next tile's Q K^T, and then leave the
        // tensor cores idle during that tile's softmax.
        if (key + TILE_KEYS < end) shared.qk_done.wait(state.next());
        issue_pv(state.tile(), channel, acc);
        widen(state.next().next(), key + 2 * TILE_KEYS);
        wgmma_wait<0>();
        wgmma_fence_operand(acc);
        if (key + TILE_KEYS >= end) read_rows(inverse_row_sums(), factor);
      });
    }
    store_rows(p, sk, segment, tile_row, channel, acc, factor);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_hopper_mla(const AttentionParams p, const StreamK sk,
                         const __grid_constant__ TensorMaps maps) {
  __shared__ SharedStorage shared;
  shared.qk_done.init(1), shared.probs_ready.init(1);
  shared.full.init(2), shared.float8_full.init(2);
  shared.rescale_done.init(2), shared.pv_done.init(2);
  fence_proxy_async();
  __syncthreads();
  maps.prefetch();
  pdl_wait();

  if (warp_index() < kWarpgroupWarps) {
    setmaxnreg_inc<184>();
    qk_warpgroup(p, sk, shared);
  } else {
    setmaxnreg_dec<160>();
    pv_warpgroups(p, sk, maps, shared);
  }
}
