// Tree attention with mma.sync, for sm_80 and later, within 99 KB of shared memory.
//
// A persistent CTA takes 64 rows through its range of the keys (see stream_k.cuh). Each warp has 16
// rows, the height of one mma, and keeps their queries and output accumulators in registers. Key
// tiles are double-buffered with cp.async. Keys that must not be read are loaded as zeros, because
// a probability of 0 would not cancel a NaN.
//
// An MLA row is too large for one warp's registers, so two warps each take half of its channels:
// they add their partial scores through shared memory, and both run the same softmax.
// Defined by the launcher: KEY_SIZE; VALUES_IN_KEYS, for MLA; WARPS_PER_ROW; MIN_BLOCKS, the CTAs
// that should fit one SM.

#include "attention/softmax.cuh"

constexpr int kThreads = TILE_ROWS / kWarpRows * WARPS_PER_ROW * kWarpSize;
constexpr int kKeyChannels = KEY_SIZE / WARPS_PER_ROW;  // for each warp
constexpr int kValueChannels = VALUE_SIZE / WARPS_PER_ROW;

// Rows are padded by 16 bytes, so that the eight rows of an ldmatrix have no bank conflicts.
constexpr int kRowBytes = KEY_SIZE * sizeof(Element) + 16;
constexpr int kValuesOffset = VALUES_IN_KEYS ? 0 : TILE_KEYS * kRowBytes;
constexpr int kStageBytes = kValuesOffset + TILE_KEYS * kRowBytes;

using Scores = Fragment[TILE_KEYS / 8];
using OutputAcc = Fragment[kValueChannels / 8];
using Queries = u32[kKeyChannels / 16][4];

// Eight threads copy a row, 128 bytes at a time. Pages are looked up a tile ahead of their use.
struct Loader {
  static constexpr int kRowThreads = 8;
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;

  int pages[TILE_KEYS / kRowsAtOnce];

  __device__ static int row(int i) { return threadIdx.x / kRowThreads + i * kRowsAtOnce; }

  __device__ void look_up(const AttentionParams& p, Request request, int key) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / kRowsAtOnce; ++i) pages[i] = request.page(p, key + row(i));
  }

  __device__ void copy(const AttentionParams& p, int kv_head, int key, u32 stage) const {
    const int column = threadIdx.x % kRowThreads * 8;
#pragma unroll
    for (int i = 0; i < TILE_KEYS / kRowsAtOnce; ++i) {
      const bool valid = in_range(pages[i], p.pages);
      const int page = valid ? pages[i] : 0, slot = p.slot(key + row(i));
      const u32 to = stage + row(i) * kRowBytes + column * sizeof(Element);
      copy_row(to, p.keys.row(page, slot, kv_head) + column, valid);
      if (!VALUES_IN_KEYS) {
        copy_row(to + kValuesOffset, p.values.row(page, slot, kv_head) + column, valid);
      }
    }
  }

  __device__ static void copy_row(u32 to, const Element* from, bool valid) {
#pragma unroll
    for (int c = 0; c < KEY_SIZE; c += kRowThreads * 8)
      cp_async(to + c * sizeof(Element), from + c, valid);
  }
};

__device__ inline void load_queries(const AttentionParams& p, const Segment& segment, int first_row,
                                    int channel, Queries& queries) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half);
    const bool real = row < segment.request.nodes * p.group;
    const int request = segment.request.index, at = real ? row : 0;
    const Element *query = p.query(p.q, request, segment.kv_head, at),
                  *rope = p.query(p.q_rope, request, segment.kv_head, at) - VALUE_SIZE;
#pragma unroll
    for (int i = 0; i < kKeyChannels / 8; ++i) {
      const int c = channel + 8 * i + fragment_column();
      const Element* from = (VALUES_IN_KEYS && c >= VALUE_SIZE ? rope : query) + c;
      queries[i / 2][i % 2 * 2 + half] = real ? *reinterpret_cast<const u32*>(from) : 0;
    }
  }
}

__device__ inline void multiply_qk(const Queries& queries, u32 keys, Scores& scores) {
  const int lane = lane_index();
  keys += (lane % 8 + lane / 16 * 8) * kRowBytes + lane / 8 % 2 * 16;
#pragma unroll
  for (int c = 0; c < kKeyChannels / 16; ++c) {
#pragma unroll
    for (int k = 0; k < TILE_KEYS / 16; ++k) {
      u32 b[4];
      ldmatrix(b, keys + k * 16 * kRowBytes + c * 32);
      mma(Element{}, scores[2 * k], queries[c], b[0], b[1]);
      mma(Element{}, scores[2 * k + 1], queries[c], b[2], b[3]);
    }
  }
}

__device__ inline void multiply_pv(const Scores& probs, u32 values, OutputAcc& acc) {
  const int lane = lane_index();
  values += lane % 16 * kRowBytes + lane / 16 * 16;
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    u32 a[4];
    pack_operand(probs[2 * k], probs[2 * k + 1], a);
#pragma unroll
    for (int c = 0; c < kValueChannels / 16; ++c) {
      u32 b[4];
      ldmatrix_trans(b, values + k * 16 * kRowBytes + c * 32);
      mma(Element{}, acc[2 * c], a, b[0], b[1]);
      mma(Element{}, acc[2 * c + 1], a, b[2], b[3]);
    }
  }
}

// Adds the partial scores of the warp that has the other half of these rows' channels.
__device__ inline void add_partner_scores(Scores& scores) {
  auto* exchange = reinterpret_cast<Vector<float>*>(dynamic_shared() + 2 * kStageBytes);
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 8; ++i)
    exchange[i * kThreads + threadIdx.x] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 8; ++i) {
    const Vector<float> other = exchange[i * kThreads + (threadIdx.x ^ kWarpSize)];
#pragma unroll
    for (int j = 0; j < 4; ++j) scores[i][j] += other.at[j];
  }
}

__device__ inline void attend(const AttentionParams& p, const StreamK& sk, const Segment& segment) {
  const Request request = {warp_uniform(segment.request.index), warp_uniform(segment.request.nodes),
                           warp_uniform(segment.request.prefix)};
  const int end = warp_uniform(segment.end);
  const int warp = warp_index(), part = warp % WARPS_PER_ROW;
  const int tile_row = warp / WARPS_PER_ROW * kWarpRows,
            first_row = warp_uniform(segment.first_row) + tile_row;
  const u32 stages = shared_address(dynamic_shared());

  Loader loader;
  loader.look_up(p, request, segment.begin);
  Queries queries;
  load_queries(p, segment, first_row, part * kKeyChannels, queries);
  __syncthreads();  // the previous segment's last tile is no longer in use
  loader.copy(p, segment.kv_head, segment.begin, stages);
  loader.look_up(p, request, segment.begin + TILE_KEYS);

  OnlineSoftmax softmax;
  OutputAcc acc = {};
  u32 offset = 0;
  for (int key = warp_uniform(segment.begin); key < end; key += TILE_KEYS) {
    const u32 stage = stages + offset;
    offset ^= kStageBytes;
    cp_async_wait_all();
    __syncthreads();
    const auto copy_next = [&] {
      if (key + TILE_KEYS >= end) return;
      loader.copy(p, segment.kv_head, key + TILE_KEYS, stages + offset);
      loader.look_up(p, request, key + 2 * TILE_KEYS);
    };
    const bool has_rows = first_row < request.nodes * p.group;
    Scores scores = {};
    if (WARPS_PER_ROW == 1) copy_next();
    if (has_rows) multiply_qk(queries, stage + part * kKeyChannels * sizeof(Element), scores);
    if (WARPS_PER_ROW == 2) {
      copy_next();  // after Q K^T, which is bound by shared-memory bandwidth; the softmax is not
      add_partner_scores(scores);
    }
    if (!has_rows) continue;

    scale_rows(scores, {p.scale, p.scale});
    if (!request.unmasked(p, key, key + TILE_KEYS)) apply_mask(p, request, first_row, key, scores);
    float rescale[2];
    softmax.update(scores, 1.0f, rescale);
    rescale_output(acc, rescale);
    multiply_pv(scores, stage + kValuesOffset + part * kValueChannels * sizeof(Element), acc);
  }
  float factor[2];
  softmax.finish(p, sk, segment, tile_row, part == 0, factor);
  store_rows(p, sk, segment, tile_row, part * kValueChannels, acc, factor);
}

extern "C" __global__ void __launch_bounds__(kThreads, MIN_BLOCKS)
    attention_portable(const AttentionParams p, const StreamK sk) {
  for_each_segment(p, sk, [&](const Segment& segment) { attend(p, sk, segment); });
}
