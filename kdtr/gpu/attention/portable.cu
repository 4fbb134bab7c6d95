// GQA tree attention with mma.sync and a 16-bit cache, for sm_80 and later, within 99 KB.
//
// A persistent CTA takes TILE_ROWS rows through its range of the keys (see stream_k.cuh). Each warp
// takes 16 rows, the height of one mma, from the scores to the output, and keeps the softmax in its
// registers. With heads of up to 256, that beats passing it between warps as transposed.cu does.
//
// One stage holds keys and the other values. While one is in use, all warps load the other.
// Defined by the launcher: SHARED_QUERY_PANELS, the queries' last panels, which have no room in
// registers; MIN_BLOCKS, the CTAs that should fit one SM.

#include "attention/softmax.cuh"
#include "attention/tile_loader.cuh"

constexpr int kKeySteps = ceil_div(KEY_SIZE, 16), kValueSteps = ceil_div(VALUE_SIZE, 16);
constexpr int kTileSteps = TILE_KEYS / 16;
static_assert(STAGES == 2 && LOADER_WARPS * kWarpRows == TILE_ROWS);

using Operand = u32[4];
using Scores = Fragment[TILE_KEYS / 8];
using OutputAcc = Fragment[(kValueSteps + 1) / 2 * 4];  // as `store_rows` needs

// The queries' panels that go to registers pass through the end of the stages.
constexpr int kQueryPanelBytes = TILE_ROWS * kPanelRowBytes;
constexpr int kRegisterPanels = kKeyPanels - SHARED_QUERY_PANELS;
constexpr int kQueryOffset = kRingBytes - kRegisterPanels * kQueryPanelBytes;
static_assert(kQueryOffset >= 0);

// Moves a lane's address, which lies in a tile's first 16 channels, by `step` times 16 channels.
template <int kTilePanelBytes = kPanelBytes>
__device__ inline u32 at_step(u32 address, int step) {
  return (address ^ step % 4 * 32) + step / 4 * kTilePanelBytes;
}

class Queries {
  u32 address;
  Operand steps[kKeySteps];

 public:
  __device__ Queries(int tile_row)
      : address(tile_memory() + kQueryOffset +
                swizzled(tile_row + lane_index() % 16, lane_index() / 16)) {
#pragma unroll
    for (int step = 0; step < kKeySteps && step / 4 < kRegisterPanels; ++step)
      ldmatrix(steps[step], at_step<kQueryPanelBytes>(address, step));
  }

  __device__ void get(int step, Operand& a) const {
    if (step / 4 >= kRegisterPanels) return ldmatrix(a, at_step<kQueryPanelBytes>(address, step));
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = steps[step][i];
  }
};

__device__ inline void multiply_qk(const Queries& queries, u32 keys, Scores& scores) {
  const int lane = lane_index();
  keys += swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
  for (int c = 0; c < kKeySteps; ++c) {
    Operand a, b;
    queries.get(c, a);
#pragma unroll
    for (int k = 0; k < kTileSteps; ++k) {
      ldmatrix(b, at_step(keys, c) + 16 * k * kPanelRowBytes);
      mma(Element{}, scores[2 * k], a, b[0], b[1]);
      mma(Element{}, scores[2 * k + 1], a, b[2], b[3]);
    }
  }
}

// The exponentials are taken 16 keys at a time, so that they overlap the mma instructions.
__device__ inline void multiply_pv(Scores& scores, OnlineSoftmax& softmax, float scale, u32 values,
                                   OutputAcc& acc) {
  values += swizzled(lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int k = 0; k < kTileSteps; ++k) {
    Operand a, b;
    softmax.exponentiate<2>(scores + 2 * k, scale);
    pack_operand(scores[2 * k], scores[2 * k + 1], a);
#pragma unroll
    for (int c = 0; c < kValueSteps; ++c) {
      ldmatrix_trans(b, at_step(values, c) + 16 * k * kPanelRowBytes);
      mma(Element{}, acc[2 * c], a, b[0], b[1]);
      mma(Element{}, acc[2 * c + 1], a, b[2], b[3]);
    }
  }
}

// The main loop, for a segment that has real rows. `phase` is that of both stages.
__device__ inline void attend(const TileLoader& loader, const Mbarriers<STAGES>& full, u32& phase,
                              const Segment& segment, OnlineSoftmax& softmax, OutputAcc& acc) {
  const AttentionParams& p = loader.p;
  const Request request = {warp_uniform(segment.request.index), warp_uniform(segment.request.nodes),
                           warp_uniform(segment.request.prefix),
                           warp_uniform(segment.request.table_row)};
  const int begin = warp_uniform(segment.begin), end = warp_uniform(segment.end);
  const int kv_head = warp_uniform(segment.kv_head), tile_row = loader.warp * kWarpRows;
  const int first_row = warp_uniform(segment.first_row) + tile_row;

  PageTable::Entry page = loader.page(request, begin);
  const auto load_keys = [&](int key) {
    loader.load<false>(full, {0}, request, kv_head, key, page, [] {});
  };
  constexpr bool kKeysAtOnce = kQueryOffset >= kTileBytes;
  copy_queries<TILE_ROWS, kWarpRows>(p, segment, tile_row, tile_memory() + kQueryOffset);
  cp_async_commit();
  prefetch_mask(p, segment, tile_row + lane_index() % kWarpRows);
  if (kKeysAtOnce) load_keys(begin);
  cp_async_wait<0>();
  __syncwarp();
  const Queries queries(tile_row);
  if (!kKeysAtOnce) __syncthreads(), load_keys(begin);

  // The row max is taken before the scale, so a scale that is not positive is applied beforehand.
  const bool positive = p.scale >= kLeastScale, has_rows = first_row < request.nodes * p.group;
  const float scale = positive ? p.scale : 1.0f;
  const int plain_end = positive && request.unmasked(p, begin, request.prefix) ? request.prefix : 0;

  for (int key = begin; key < end; key += TILE_KEYS, phase ^= 1) {
    const PipeState keys{0, phase}, values{1, phase};
    __syncthreads();
    loader.load<true>(full, values, request, kv_head, key, page, [] {});
    page = loader.page(request, key + TILE_KEYS);
    full.wait(keys);
    Scores scores = {};
    if (has_rows) {
      multiply_qk(queries, keys.tile(), scores);
      soft_cap(p.cap_scale, scores);
      if (key + TILE_KEYS > plain_end) {
        if (!positive) scale_rows(scores, {p.scale, p.scale});
        if (!request.unmasked(p, key, key + TILE_KEYS))
          apply_mask(p, segment.request, first_row, key, scores);
      }
      float rescale[2];
      if (softmax.raise_max(scores, scale, rescale)) scale_rows(acc, rescale);
    }
    __syncthreads();
    if (key + TILE_KEYS < end) load_keys(key + TILE_KEYS);
    full.wait(values);
    if (has_rows) multiply_pv(scores, softmax, scale, values.tile(), acc);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    attention_portable(const AttentionParams p, const StreamK sk,
                       const __grid_constant__ TensorMaps maps) {
  __shared__ Mbarriers<STAGES> full;
  full.init(LOADER_WARPS);
  if constexpr (TMA) fence_proxy_async();
  maps.prefetch();
  pdl_wait();
  start_schedulers(p, sk);
  u32 phase = 0;
  for_each_segment(p, sk, [&](const Segment& segment) {
    const TileLoader loader{p, maps, warp_index()};
    OnlineSoftmax softmax;
    OutputAcc acc = {};
    __syncthreads();  // the previous segment no longer uses shared memory
    if (warp_uniform(segment.first_row < segment.request.nodes * p.group))
      attend(loader, full, phase, segment, softmax, acc);
    float factor[2];
    softmax.finish(p, sk, segment, loader.warp * kWarpRows, factor);
    store_rows(p, sk, segment, loader.warp * kWarpRows, 0, acc, factor);
  });
}
