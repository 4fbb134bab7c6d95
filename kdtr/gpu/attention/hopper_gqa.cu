// GQA tree attention for sm_90a, with warp specialization. One persistent CTA runs on each SM, and
// takes TILE_ROWS rows through its range of the keys (see stream_k.cuh). With VALUES_IN_KEYS it
// serves MLA with values of 256: a tile of keys then stays in its stage, to be the values too.
//
// The first warpgroup is the producer; a float8 cache may have two, to widen it sooner. They load
// keys and values into one pipeline of tiles, so the next segment's loads overlap the end of this
// one. The other one to three warpgroups are the consumers, with 64 rows each, and take over most
// of the producers' registers. If TILE_ROWS is 8 more than that, a narrow consumer comes last.
// Float8 queries meet the keys as they are, and only the values are widened.
//
// Two overlaps keep the tensor cores busy during the softmax. The consumers take turns to issue
// wgmmas (ping-pong), so that one's softmax runs during another's wgmmas. And with OVERLAP, which
// takes more registers, a consumer runs one tile's softmax while the previous tile's P V wgmma is
// in flight.
// Defined by the launcher: OVERLAP; QUERIES_IN_REGISTERS; PRODUCER_REGISTERS; CONSUMER_REGISTERS;
// NARROW_REGISTERS, 0 without that consumer.

#include "attention/narrow_consumer.cuh"
#include "attention/widen_tile.cuh"

constexpr int kProducers = LOADER_WARPS / kWarpgroupWarps;
constexpr int kConsumers = TILE_ROWS / kWarpgroupRows;
constexpr bool kNarrow = NARROW_REGISTERS > 0;
constexpr int kKeySteps = ceil_div(KEY_SIZE * sizeof(QueryElement), 32);
constexpr int kValueColumns = kValuePanels * kPanelChannels;
constexpr int kQueryPanelBytes = kWarpgroupRows * kPanelRowBytes;

// A consumer frees a tile's values once the next tile's are widened, and the producer widens those
// only after it has found room for the tile after that.
static_assert(!kFloat8 || !OVERLAP || STAGES > 4);

using OutputAcc = Fragment[kValueColumns / 8];
using Probs = u32[TILE_KEYS / 16][4];

struct Pipeline {
  Mbarriers<STAGES> full, empty;
  Mbarriers<STAGES> float8_full;
  Mbarriers<1> queries_full, queries_empty;
};

// Each consumer's queries lie after the pipeline's stages.
__device__ inline u32 query_tile(int consumer) {
  return tile_memory() + kRingBytes + consumer * kKeyPanels * kQueryPanelBytes;
}

__device__ inline void producer(const AttentionParams& p, const StreamK& sk, const TensorMaps& maps,
                                const Pipeline& pipe) {
  const TileLoader loader{p, maps, warp_index()};
  PipeState state;
  u32 query_phase = 1;
  const auto acquire = [&] {
    pipe.empty.wait(state.previous_lap());
    return state.advance();
  };
  const auto& keys_arrived = KEY_SPREAD > 1 ? pipe.float8_full : pipe.full;
  const auto& values_arrived = VALUE_SPREAD > 1 ? pipe.float8_full : pipe.full;
  for_each_segment(p, sk, [&](const Segment& segment) {
    const Request request = segment.request;
    const int end = segment.end, kv_head = segment.kv_head;
    PageTable::Entry next_page = loader.page(request, segment.begin);
    pipe.queries_empty.wait({0, query_phase});
    query_phase ^= 1;
#pragma unroll 1
    for (int i = 0; i < kConsumers; ++i) {
      constexpr int kRows = kWarpgroupRows / LOADER_WARPS;
      const int row = i * kWarpgroupRows + loader.warp * kRows;
      copy_queries<kWarpgroupRows, kRows>(p, segment, row, query_tile(i));
    }
    if (kNarrow && loader.warp < 2) {
      const int row = kConsumers * kWarpgroupRows + loader.warp * kNarrowRows / 2;
      copy_queries<kNarrowRows, kNarrowRows / 2>(p, segment, row, query_tile(kConsumers));
    }
    pipe.queries_full.arrive_after_copies({});

    // A float8 tile is widened two tiles after its load began.
    PipeState behind = state;
    const auto widen_next = [&](bool values) {
      const PipeState stage = behind.advance();
      if (!values && KEY_SPREAD == 1) return;
      pipe.float8_full.wait(stage);
      values ? widen_tile<VALUE_SIZE>(stage, loader.warp)
             : widen_tile<KEY_SIZE>(stage, loader.warp);
      pipe.full.arrive(stage);
    };
    for (int key = segment.begin; key < end + kFloat8 * TILE_KEYS; key += TILE_KEYS) {
      const auto page = next_page;
      const bool loads = !kFloat8 || key < end, widens = kFloat8 && key > segment.begin;
      next_page = loader.page(request, key + TILE_KEYS);
      if (loads) loader.load<false>(keys_arrived, acquire(), request, kv_head, key, page, [] {});
      if (widens) widen_next(false);
      if (VALUES_IN_KEYS) continue;
      if (loads) loader.load<true>(values_arrived, acquire(), request, kv_head, key, page, [] {});
      if (widens) widen_next(true);
    }
  });
  cp_async_wait_all();
}

// The left operand of Q K^T. In registers, it leaves more of shared memory's bandwidth to the keys.
struct Queries {
#if QUERIES_IN_REGISTERS
  u32 steps[kKeySteps][4];
  __device__ Queries(u32 tile, int row) { load_queries(tile, row, steps); }
  __device__ const auto& step(int i) const { return steps[i]; }
#else
  u32 tile;
  __device__ Queries(u32 tile, int) : tile(tile) {}
  __device__ u64 step(int i) const { return tile_descriptor(tile, step_offset(i, kWarpgroupRows)); }
#endif
};

__device__ inline void issue_qk(const Queries& queries, u32 keys, Scores& scores) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kKeySteps; ++i)
    wgmma<false>(QueryElement{}, scores, queries.step(i), tile_descriptor(keys, step_offset(i)),
                 i > 0);
  wgmma_commit();
}

__device__ inline void issue_pv(const Probs& probs, u32 values, OutputAcc& acc) {
  constexpr int kColumns = kValueColumns % 128 ? 64 : 128;
  wgmma_fence_operand(acc);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
#pragma unroll
    for (int c = 0; c < kValueColumns; c += kColumns) {
      const int offset = c / kPanelChannels * kPanelBytes + k * 16 * kPanelRowBytes;
      wgmma_values<kColumns>(acc + c / 8, probs[k], tile_descriptor(values, offset));
    }
  }
  wgmma_commit();
}

struct Consumer {
  const AttentionParams& p;
  const StreamK& sk;
  const Pipeline& pipe;
  u32 index;
  PipeState state;
  u32 query_phase = 0;

  // Consumer 0 has the first turn, and takes up the one that is left at the end.
  __device__ void run_all() {
    if (index == kConsumers - 1) pass_turn();
    for_each_segment(p, sk, [&](const Segment& segment) { run(segment); });
    if (index == 0) await_turn();
  }

 private:
  __device__ void run(const Segment& segment) {
    const int tile_row = (warp_index() - LOADER_WARPS) * kWarpRows;
    const int real_rows = segment.request.nodes * p.group - segment.first_row;
    OnlineSoftmax softmax;
    softmax.silence_padding(p, segment, tile_row);
    OutputAcc acc = {};
    prefetch_mask(p, segment, tile_row + lane_index() % kWarpRows);
    pipe.queries_full.wait({0, query_phase});
    query_phase ^= 1;
    if (warp_uniform(real_rows) > int(index) * kWarpgroupRows) {
      attend(segment, tile_row, softmax, acc);
    } else {
      skip(segment);
    }
    float factor[2];
    softmax.finish(p, sk, segment, tile_row, factor);
    store_rows(p, sk, segment, tile_row, 0, acc, factor);
  }

  __device__ static NamedBarrier<2> turn(int consumer) { return {2 + consumer}; }

  __device__ void await_turn() const {
    if (kConsumers > 1) turn(index).sync();
  }

  __device__ void pass_turn() const {
    if (kConsumers > 1) turn(index + 1 < kConsumers ? index + 1 : 0).arrive();
  }

  // A consumer whose rows are all padding only keeps step with the others.
  __device__ void skip(const Segment& segment) {
    pipe.queries_empty.arrive({});
    for (int key = segment.begin; key < segment.end; key += TILE_KEYS) {
      if (key > segment.begin || !OVERLAP) await_turn(), pass_turn();
      for (int i = VALUES_IN_KEYS; i < 2; ++i)
        pipe.full.wait(state), pipe.empty.arrive(state.advance());
    }
  }

  __device__ void attend(const Segment& segment, int tile_row, OnlineSoftmax& softmax,
                         OutputAcc& acc) {
    const Queries queries(query_tile(index), tile_row % kWarpgroupRows);
    if (QUERIES_IN_REGISTERS) pipe.queries_empty.arrive({});
    const KeyBounds bounds(p, segment);
    Scores scores;
    Probs probs;
    float rescale[2];
    const auto pack_probs = [&] {
#pragma unroll
      for (int k = 0; k < TILE_KEYS / 16; ++k)
        pack_operand(scores[2 * k], scores[2 * k + 1], probs[k]);
    };
    // From the keys in the next stage to probabilities, with no wgmma left in flight.
    const auto score = [&](int key) {
      pipe.full.wait(state);
      fence_proxy_async();
      if (!OVERLAP) await_turn();
      issue_qk(queries, state.tile(), scores);
      if (!OVERLAP) pass_turn();
      wgmma_wait<0>();
      if (!VALUES_IN_KEYS) pipe.empty.arrive(state.advance());
      mask_and_softmax(p, segment, bounds, tile_row, key, softmax, scores, rescale);
      pack_probs();
    };
    const auto accumulate = [&] {
      pipe.full.wait(state);
      fence_proxy_async();
      issue_pv(probs, state.tile(), acc);
      wgmma_wait<0>();
      wgmma_fence_operand(acc);
      pipe.empty.arrive(state.advance());
    };

    score(segment.begin);
    if (OVERLAP) pipe.full.wait(state);
    bool keys_ready = false;
    for (int key = segment.begin + TILE_KEYS; key < bounds.end; key += TILE_KEYS) {
      if constexpr (OVERLAP) {
        const PipeState values = state.advance(), keys = VALUES_IN_KEYS ? state : state.advance();
        pipe.full.wait(keys, keys_ready);
        fence_proxy_async();
        await_turn();
        issue_qk(queries, keys.tile(), scores);
        issue_pv(probs, values.tile(), acc);
        pass_turn();
        wgmma_wait<1>();
        if (!VALUES_IN_KEYS) pipe.empty.arrive(keys);
        const bool values_ready = pipe.full.test(state);
        mask_and_softmax(p, segment, bounds, tile_row, key, softmax, scores, rescale);
        // A branch on the row sums keeps the compiler from moving the softmax below the wgmma wait,
        // where it would overlap nothing.
        pipe.full.wait(state, values_ready && softmax.row_sum[0] + softmax.row_sum[1] >= 0.0f);
        keys_ready = pipe.full.test(state.next());
        wgmma_wait<0>();
        wgmma_fence_operand(acc);
        pipe.empty.arrive(values);
        pack_probs();
      } else {
        accumulate();
        score(key);
      }
      rescale_output(acc, rescale);
    }
    if (!QUERIES_IN_REGISTERS) pipe.queries_empty.arrive({});
    accumulate();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_hopper_gqa(const AttentionParams p, const StreamK sk,
                         const __grid_constant__ TensorMaps maps) {
  __shared__ Pipeline pipe;
  constexpr int kConsumerWarps = THREADS / kWarpSize - LOADER_WARPS;
  pipe.full.init(LOADER_WARPS), pipe.float8_full.init(LOADER_WARPS);
  pipe.queries_full.init(LOADER_WARPS);
  pipe.empty.init(kConsumerWarps), pipe.queries_empty.init(kConsumerWarps);
  fence_proxy_async();
  maps.prefetch();
  pdl_wait();
  start_schedulers(p, sk);

  if (warp_index() < LOADER_WARPS) {
    if constexpr (PRODUCER_REGISTERS > 0) setmaxnreg_dec<PRODUCER_REGISTERS>();
    producer(p, sk, maps, pipe);
  } else if (kNarrow && warp_index() >= LOADER_WARPS + kConsumers * kWarpgroupWarps) {
    if constexpr (kNarrow) {
      setmaxnreg_dec<NARROW_REGISTERS>();
      NarrowConsumer consumer(p, sk, pipe, query_tile(kConsumers));
      for_each_segment(p, sk, [&](const Segment& segment) { consumer.run(segment); });
    }
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer consumer{p, sk, pipe, u32(warp_index() / kWarpgroupWarps - kProducers)};
    consumer.run_all();
  }
}
