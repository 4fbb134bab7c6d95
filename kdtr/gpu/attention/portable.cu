// Tree attention on the tensor cores of sm_80 and later, within 99 KB of shared memory.
//
// A block takes 64 rows through its share of the keys (see schedule.cuh), 16 rows to a warp, with
// queries and sums in registers. While one tile of keys is used, the next is copied in. Keys that
// must not be read arrive as zeros, because a weight of 0 would not cancel a NaN.
//
// An MLA row is too large for one warp's registers, so two warps each take half of its channels:
// they add their halves of the scores through shared memory, and both run the same softmax.
// Defined by the launcher: KEY_SIZE; VALUES_IN_KEYS, for MLA; WARPS_PER_ROW; MIN_BLOCKS.

#include "attention/softmax.cuh"

constexpr int kThreads = TILE_ROWS / kWarpRows * WARPS_PER_ROW * kWarpSize;
constexpr int kKeyChannels = KEY_SIZE / WARPS_PER_ROW;  // a warp's
constexpr int kValueChannels = VALUE_SIZE / WARPS_PER_ROW;

// Rows are padded by 16 bytes, which spreads the eight that ldmatrix reads over all banks.
constexpr int kRowBytes = KEY_SIZE * sizeof(Element) + 16;
constexpr int kValuesOffset = VALUES_IN_KEYS ? 0 : TILE_KEYS * kRowBytes;
constexpr int kStageBytes = kValuesOffset + TILE_KEYS * kRowBytes;

using Scores = Fragment[TILE_KEYS / 8];
using Sums = Fragment[kValueChannels / 8];
using Queries = u32[kKeyChannels / 16][4];

// Eight threads copy a row, 128 bytes at a time. Pages are looked up a tile ahead of their use.
struct Loader {
  static constexpr int kRowThreads = 8;
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;

  int pages[TILE_KEYS / kRowsAtOnce];

  __device__ static int row(int i) { return threadIdx.x / kRowThreads + i * kRowsAtOnce; }

  __device__ void look_up(const Problem& p, Request request, int key) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / kRowsAtOnce; ++i) pages[i] = request.page(p, key + row(i));
  }

  __device__ void copy(const Problem& p, int kv_head, int key, u32 stage) const {
    const int column = threadIdx.x % kRowThreads * 8;
#pragma unroll
    for (int i = 0; i < TILE_KEYS / kRowsAtOnce; ++i) {
      const bool wanted = in_range(pages[i], p.pages);
      const int page = wanted ? pages[i] : 0, slot = p.slot(key + row(i));
      const u32 to = stage + row(i) * kRowBytes + column * sizeof(Element);
      copy_row(to, p.keys.row(page, slot, kv_head) + column, wanted);
      if (!VALUES_IN_KEYS) {
        copy_row(to + kValuesOffset, p.values.row(page, slot, kv_head) + column, wanted);
      }
    }
  }

  __device__ static void copy_row(u32 to, const Element* from, bool wanted) {
#pragma unroll
    for (int c = 0; c < KEY_SIZE; c += kRowThreads * 8) {
      copy_async(to + c * sizeof(Element), from + c, wanted);
    }
  }
};

__device__ inline void load_queries(const Problem& p, const Segment& segment, int first_row,
                                    int channel, Queries& queries) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half);
    const bool real = row < segment.request.nodes * p.group;
    const Element* query = p.query(segment.request.index, segment.kv_head, real ? row : 0);
    const u32* pairs = reinterpret_cast<const u32*>(query + channel + fragment_column());
#pragma unroll
    for (int i = 0; i < kKeyChannels / 8; ++i) {
      queries[i / 2][i % 2 * 2 + half] = real ? pairs[i * kRowLanes] : 0;
    }
  }
}

__device__ inline void multiply_keys(const Queries& queries, u32 keys, Scores& scores) {
  const int lane = lane_index();
  keys += (lane % 8 + lane / 16 * 8) * kRowBytes + lane / 8 % 2 * 16;
#pragma unroll
  for (int c = 0; c < kKeyChannels / 16; ++c) {
#pragma unroll
    for (int k = 0; k < TILE_KEYS / 16; ++k) {
      u32 b[4];
      load_matrices(b, keys + k * 16 * kRowBytes + c * 32);
      mma(Element{}, scores[2 * k], queries[c], b[0], b[1]);
      mma(Element{}, scores[2 * k + 1], queries[c], b[2], b[3]);
    }
  }
}

__device__ inline void multiply_values(const Scores& weights, u32 values, Sums& sums) {
  const int lane = lane_index();
  values += lane % 16 * kRowBytes + lane / 16 * 16;
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    u32 a[4];
    pack_operand(weights[2 * k], weights[2 * k + 1], a);
#pragma unroll
    for (int c = 0; c < kValueChannels / 16; ++c) {
      u32 b[4];
      load_transposed_matrices(b, values + k * 16 * kRowBytes + c * 32);
      mma(Element{}, sums[2 * c], a, b[0], b[1]);
      mma(Element{}, sums[2 * c + 1], a, b[2], b[3]);
    }
  }
}

// Adds the scores of the other warp that has these rows.
__device__ inline void add_partner(Scores& scores) {
  auto* board = reinterpret_cast<Vector<float>*>(dynamic_shared() + 2 * kStageBytes);
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 8; ++i) {
    board[i * kThreads + threadIdx.x] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 8; ++i) {
    const Vector<float> other = board[i * kThreads + (threadIdx.x ^ kWarpSize)];
#pragma unroll
    for (int j = 0; j < 4; ++j) scores[i][j] += other.at[j];
  }
}

__device__ inline void attend(const Problem& p, const Teams& teams, const Segment& segment) {
  const Request request = {uniform(segment.request.index), uniform(segment.request.nodes),
                           uniform(segment.request.prefix)};
  const int end = uniform(segment.end);
  const int warp = warp_index(), part = warp % WARPS_PER_ROW;
  const int tile_row = warp / WARPS_PER_ROW * kWarpRows,
            first_row = uniform(segment.first_row) + tile_row;
  const u32 stages = shared_address(dynamic_shared());

  Loader loader;
  loader.look_up(p, request, segment.begin);
  Queries queries;
  load_queries(p, segment, first_row, part * kKeyChannels, queries);
  __syncthreads();  // the previous segment's last tile is no longer in use
  loader.copy(p, segment.kv_head, segment.begin, stages);
  loader.look_up(p, request, segment.begin + TILE_KEYS);

  Softmax softmax;
  Sums sums = {};
  u32 offset = 0;
  for (int key = uniform(segment.begin); key < end; key += TILE_KEYS) {
    const u32 stage = stages + offset;
    offset ^= kStageBytes;
    wait_for_copies();
    __syncthreads();
    const auto copy_next = [&] {
      if (key + TILE_KEYS >= end) return;
      loader.copy(p, segment.kv_head, key + TILE_KEYS, stages + offset);
      loader.look_up(p, request, key + 2 * TILE_KEYS);
    };
    const bool busy = first_row < request.nodes * p.group;
    Scores scores = {};
    if (WARPS_PER_ROW == 1) copy_next();
    if (busy) multiply_keys(queries, stage + part * kKeyChannels * sizeof(Element), scores);
    if (WARPS_PER_ROW == 2) {
      copy_next();  // shared memory limits the products, but has little to do during the softmax
      add_partner(scores);
    }
    if (!busy) continue;

    scale_rows(scores, {p.scale, p.scale});
    if (!request.unmasked(p, key, key + TILE_KEYS)) hide_keys(p, request, first_row, key, scores);
    float kept[2];
    softmax.weigh(scores, 1.0f, kept);
    shrink_sums(sums, kept);
    multiply_values(scores, stage + kValuesOffset + part * kValueChannels * sizeof(Element), sums);
  }
  float factor[2];
  softmax.finish(p, teams, segment, tile_row, part == 0, factor);
  store_rows(p, teams, segment, tile_row, part * kValueChannels, sums, factor);
}

extern "C" __global__ void __launch_bounds__(kThreads, MIN_BLOCKS)
    attention_portable(const Problem p, const Teams teams) {
  for_each_segment(p, teams, [&](const Segment& segment) { attend(p, teams, segment); });
}
