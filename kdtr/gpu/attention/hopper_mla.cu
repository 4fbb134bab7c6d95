// MLA tree attention for sm_90a and a 16-bit cache, with warp specialization. One persistent CTA
// runs on each SM, and takes 64 rows through its range of the keys (see stream_k.cuh).
//
// Warpgroup 0 computes Q K^T and the softmax. It holds most of Q in registers, which leaves room in
// shared memory for three whole tiles of keys. It passes the probabilities P through shared memory
// to warpgroups 1 and 2, which each accumulate P V for half of the output channels, during the next
// tile's softmax.
//
// There is no separate producer: the P V warpgroups are a tile's last consumers, so they load the
// next tile into its stage. Warpgroup 0 loads a segment's queries, while the others still store the
// previous segment's output.
//
// Without VALUES_IN_KEYS it serves GQA with heads of 512. A tile's values then replace its keys in
// their stage, while the next tile's Q K^T runs.

#include "attention/hopper.cuh"

constexpr int kWarpgroupChannels = VALUE_SIZE / 2;
static_assert(TILE_ROWS == TILE_KEYS, "the query tile takes one stage of the pipeline");

using OutputAcc = Fragment[kWarpgroupChannels / 8];

// In MLA, a tile has one more panel, of key channels that are not values.
constexpr int kValueBytes = kValuePanels * kPanelBytes;

struct SharedStorage {
  Mbarriers<STAGES> full, values_full;
  Mbarriers<1> factors_ready;  // `rescale`, or at a segment's end the inverse row sums
  // kHandOver already orders a read of those before the next write, but racecheck can lose that
  // order when a thread goes on to another named barrier.
  Mbarriers<1> factors_read;
  float rescale[TILE_ROWS];
};

// All warps meet here after each Q K^T. The P V warps then take the tile before it: issued any
// earlier, P V would compete with Q K^T, and leave the tensor cores idle during the softmax. They
// have read its row factors by then, so the next ones may be written.
constexpr NamedBarrier<3> kHandOver{1};
constexpr NamedBarrier<1> kQkWarps{2};
constexpr NamedBarrier<2> kPvWarps{3};

// Next to the scores, the registers that wgmma can use hold 31 of Q's steps of 16 channels. The
// next stays in shared memory, unswizzled, as two columns of 16-byte vectors. MLA's last panel
// stays there too, as it is.
constexpr int kRegisterSteps = VALUE_SIZE / 16 - 1;
using Queries = u32[kRegisterSteps][4];

__device__ inline u32 spare_panel(u32 index = 0) {
  return tile_memory() + kRingBytes + index * kPanelBytes;
}
__device__ inline u32 query_step() { return spare_panel(VALUES_IN_KEYS ? 1 : 2); }

// After Q K^T, MLA's last panel of keys is free for P. In GQA, two spare panels take turns.
__device__ inline u32 probs_panel(u32 tile, u32 key) {
  return VALUES_IN_KEYS ? tile + kValueBytes : spare_panel(key / TILE_KEYS % 2);
}

// 1 / row sum, for the epilogue. It overwrites a step of Q after the segment's last Q K^T.
__device__ inline float* inverse_row_sums() { return &shared_at<float>(query_step()); }

__device__ inline void stash_last_queries(u32 tile) {
  const int mine = threadIdx.x * 16;
#pragma unroll
  for (int at = 0; at < kTileBytes - kValueBytes; at += kWarpgroupThreads * 16)
    shared_at<uint4>(spare_panel() + at + mine) = shared_at<uint4>(tile + kValueBytes + at + mine);
  const u32 vector = swizzled(threadIdx.x % TILE_ROWS, 6 + threadIdx.x / TILE_ROWS);
  shared_at<uint4>(query_step() + mine) =
      shared_at<uint4>(tile + kValueBytes - kPanelBytes + vector);
}

__device__ inline void issue_qk(const Queries& queries, u32 tile, Scores& scores) {
  const auto multiply = [&](const auto& left, int step) {
    wgmma<false>(Element{}, scores, left, tile_descriptor(tile, step_offset(step)), step > 0);
  };
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRegisterSteps; ++step) multiply(queries[step], step);
  multiply(wgmma_descriptor(query_step(), TILE_ROWS * 16, 8 * 16), kRegisterSteps);
#pragma unroll
  for (int i = 0; i < (KEY_SIZE - VALUE_SIZE) / 16; ++i)
    multiply(tile_descriptor(spare_panel(), step_offset(i)), kRegisterSteps + 1 + i);
  wgmma_commit();
}

__device__ inline void write_probs(const Scores& probs, u32 panel, int tile_row) {
  const u32 first = panel + swizzled(tile_row + lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    u32 operand[4];
    pack_operand(probs[2 * k], probs[2 * k + 1], operand);
    stmatrix(first ^ k * 32, operand);
  }
}

__device__ inline void write_rows(const float (&values)[2], float* rows) {
  if (fragment_column() == 0) rows[fragment_row(0)] = values[0], rows[fragment_row(1)] = values[1];
}

__device__ inline void qk_warpgroup(const AttentionParams& p, const StreamK& sk,
                                    SharedStorage& shared) {
  const int tile_row = warp_index() * kWarpRows;
  PipeState state;
  RingState<1> factors;
  const auto await_readers = [&] { shared.factors_read.wait(factors.previous_lap()); };
  for_each_segment(p, sk, [&](const Segment& segment) {
    Queries queries;
    copy_queries<TILE_ROWS, kWarpRows>(p, segment, tile_row, state.tile());
    prefetch_mask(p, segment, tile_row + lane_index() % kWarpRows);
    OnlineSoftmax softmax;
    softmax.silence_padding(p, segment, tile_row);
    const KeyBounds bounds(p, segment);
    cp_async_wait_all();
    __syncwarp();
    load_queries(state.tile(), tile_row, queries);
    await_readers();  // of the previous segment's row sums
    kHandOver.sync();
    stash_last_queries(state.advance().tile());
    fence_proxy_async();
    kQkWarps.sync();

    bool keys_ready = false;
    for (int key = segment.begin; key < bounds.end; key += TILE_KEYS) {
      Scores scores;
      float rescale[2];
      shared.full.wait(state, keys_ready);
      fence_proxy_async();  // for these keys, and for the previous tile's P
      issue_qk(queries, state.tile(), scores);
      await_readers();
      wgmma_wait<0>();
      kHandOver.sync();
      mask_and_softmax(p, segment, bounds, tile_row, key, softmax, scores, rescale);
      keys_ready = shared.full.test(state.next());
      write_probs(scores, probs_panel(state.advance().tile(), key), tile_row);
      write_rows(rescale, shared.rescale + tile_row);
      shared.factors_ready.arrive(factors.advance());
    }
    fence_proxy_async();
    kHandOver.sync();
    float factor[2];
    softmax.finish(p, sk, segment, tile_row, factor);
    write_rows(factor, inverse_row_sums() + tile_row);
    shared.factors_ready.arrive(factors.advance());
  });
}

__device__ inline void issue_pv(u32 probs, u32 tile, int channel, OutputAcc& acc) {
  const u32 values = tile + channel / kPanelChannels * kPanelBytes;
  wgmma_fence_operand(acc);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    wgmma_values<kWarpgroupChannels>(acc, tile_descriptor(probs, k * 32),
                                     tile_descriptor(values, k * 16 * kPanelRowBytes));
  }
  wgmma_commit();
}

__device__ inline void pv_warpgroups(const AttentionParams& p, const StreamK& sk,
                                     const TensorMaps& maps, const SharedStorage& shared) {
  const int warp = warp_index() - kWarpgroupWarps;
  const int tile_row = warp % kWarpgroupWarps * kWarpRows;
  const int channel = warp / kWarpgroupWarps * kWarpgroupChannels;
  const TileLoader loader{p, maps, warp};
  PipeState state;
  RingState<1> factors;
  const auto read_rows = [&](const float* rows, float (&values)[2]) {
    shared.factors_ready.wait(factors);
    for (int half = 0; half < 2; ++half) values[half] = rows[tile_row + fragment_row(half)];
    shared.factors_read.arrive(factors.advance());
  };

  for_each_segment(p, sk, [&](const Segment& segment) {
    const Request request = segment.request;
    const int end = segment.end, kv_head = VALUES_IN_KEYS ? 0 : segment.kv_head;
    const auto load_keys = [&](PipeState into, PageTable::Entry page, int key) {
      if (key < end) loader.load<false>(shared.full, into, request, kv_head, key, page, [] {});
    };
    const auto load_values = [&](PipeState into, PageTable::Entry page, int key) {
      if (!VALUES_IN_KEYS && key < end)
        loader.load<true>(shared.values_full, into, request, kv_head, key, page, [] {});
    };

    const int begin = segment.begin;
    PageTable::Entry pages[STAGES];
#pragma unroll
    for (int i = 0; i < STAGES; ++i) pages[i] = loader.page(request, begin + i * TILE_KEYS);
    // The queries' stage needs no mbarrier, but the phases must keep in step.
    if (!VALUES_IN_KEYS) shared.values_full.arrive(state);
    shared.full.arrive(state.advance());
    PipeState ahead = state;
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i)
      load_keys(ahead.advance(), pages[i], begin + i * TILE_KEYS);
    kHandOver.sync();
    kHandOver.sync();  // after the first Q K^T, the queries' stage is free
    load_values(state, pages[0], begin);
    load_keys(ahead, pages[STAGES - 1], begin + (STAGES - 1) * TILE_KEYS);

    OutputAcc acc = {};
    float factor[2];
    for (int key = begin; key < end; key += TILE_KEYS) {
      const int next_key = key + STAGES * TILE_KEYS;
      const auto page = loader.page(request, next_key);
      const auto value_page = loader.page(request, key + TILE_KEYS);
      read_rows(shared.rescale, factor);
      rescale_output(acc, factor);
      kHandOver.sync();
      if (!VALUES_IN_KEYS) shared.values_full.wait(state), fence_proxy_async();
      issue_pv(probs_panel(state.tile(), key), state.tile(), channel, acc);
      load_values(state.next(), value_page, key + TILE_KEYS);
      wgmma_wait<0>();
      wgmma_fence_operand(acc);
      kPvWarps.sync();
      load_keys(state.advance(), page, next_key);
    }
    read_rows(inverse_row_sums(), factor);
    store_rows(p, sk, segment, tile_row, channel, acc, factor);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_hopper_mla(const AttentionParams p, const StreamK sk,
                         const __grid_constant__ TensorMaps maps) {
  __shared__ SharedStorage shared;
  shared.full.init(LOADER_WARPS), shared.factors_read.init(LOADER_WARPS);
  if (!VALUES_IN_KEYS) shared.values_full.init(LOADER_WARPS);
  shared.factors_ready.init(kWarpgroupWarps);
  fence_proxy_async();
  maps.prefetch();
  pdl_wait();
  start_schedulers(p, sk);

  if (warp_index() < kWarpgroupWarps) {
    setmaxnreg_inc<184>();
    qk_warpgroup(p, sk, shared);
  } else {
    setmaxnreg_dec<160>();
    pv_warpgroups(p, sk, maps, shared);
  }
}
