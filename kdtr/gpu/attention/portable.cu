// Tree attention with mma.sync, for sm_80 and later, within 99 KB of shared memory.
//
// A persistent CTA takes TILE_ROWS rows through its range of the keys (see stream_k.cuh). Rows come
// in blocks of 16, the height of one mma. The bandwidth of shared memory sets the pace unless each
// ldmatrix feeds several blocks, so a warp takes as many as its registers hold.
//
// With small heads a warp keeps its ROW_BLOCKS blocks from the scores to the output. With large
// heads the output is instead divided by columns, into VALUE_PARTS, so that a warp has fewer
// columns of more blocks, and the probabilities pass through shared memory. The largest queries are
// divided too, by channels into KEY_PARTS, and the first part's warp adds up the partial scores.
// Defined by the launcher: those three; QUERIES_IN_REGISTERS; MIN_BLOCKS, the CTAs that should fit
// one SM.

#include "attention/portable_loader.cuh"
#include "attention/softmax.cuh"

constexpr int kBlocks = TILE_ROWS / kWarpRows;
constexpr int kSoftmaxWarps = kWarps / KEY_PARTS;
constexpr int kOutputBlocks = kBlocks * VALUE_PARTS / kWarps;  // for each warp, as are the next two
constexpr int kKeySteps = KEY_SIZE / KEY_PARTS / 16;
constexpr int kValueSteps = VALUE_SIZE / VALUE_PARTS / 16;
constexpr int kTileSteps = TILE_KEYS / 16;
constexpr bool kSharesProbs = VALUE_PARTS > 1;
constexpr float kLeastScale = 1e-30f;
static_assert(kSoftmaxWarps * ROW_BLOCKS == kBlocks && (kSharesProbs || KEY_PARTS == 1));

using Operand = u32[4];
using Scores = Fragment[ROW_BLOCKS][TILE_KEYS / 8];
using OutputAcc = Fragment[kOutputBlocks][(kValueSteps + 1) / 2 * 4];  // as `store_rows` needs
using QueryTile = Swizzled<KEY_SIZE>;

// What the warps pass to each other, if they share probabilities. Each lane's values stay with the
// same lane of another warp.
struct Exchange {
  Vector<u32> probs[kBlocks][kTileSteps][kWarpSize];
  struct alignas(8) {
    float of_half[2];
  } rescale[kBlocks][8], factor[kBlocks][8];
  Vector<float> scores[KEY_PARTS > 1 ? KEY_PARTS - 1 : 1][kBlocks][TILE_KEYS / 8][kWarpSize];
};

__device__ inline u32 query_memory() { return tile_memory() + STAGES * kStageBytes; }

__device__ inline Exchange& exchange() {
  return *shared_pointer<Exchange>(query_memory() +
                                   !QUERIES_IN_REGISTERS * TILE_ROWS * QueryTile::kRowBytes);
}

// A warp's queries. Of the steps of 16 channels, it has every KEY_PARTS-th, from `part` on.
struct Queries {
#if QUERIES_IN_REGISTERS
  Operand steps[ROW_BLOCKS][kKeySteps];

  __device__ Queries(const AttentionParams& p, const Segment& segment, int tile_row, int part) {
#pragma unroll
    for (int i = 0; i < 2 * ROW_BLOCKS; ++i) {
      const int row = segment.first_row + tile_row + fragment_row(i);
      const bool real = row < segment.request.nodes * p.group;
      const int request = segment.request.index, at = real ? row : 0;
      const int first = 16 * part + fragment_column();
      const Element *query = p.query(p.q, request, segment.kv_head, at) + first,
                    *rope = p.query(p.q_rope, request, segment.kv_head, at) + first;
#pragma unroll
      for (int j = 0; j < 2 * kKeySteps; ++j) {
        const int c = j / 2 * 16 * KEY_PARTS + j % 2 * 8;
        const Element* from = VALUES_IN_KEYS && c >= VALUE_SIZE ? rope + c - VALUE_SIZE : query + c;
        steps[i / 2][j / 2][j % 2 * 2 + i % 2] = real ? *reinterpret_cast<const u32*>(from) : 0;
      }
    }
  }

  __device__ void get(int block, int step, Operand& a) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = steps[block][step][i];
  }
#else
  static_assert(KEY_PARTS == 1 && !VALUES_IN_KEYS);
  u32 address;

  // The copies complete with the pipeline's first item.
  __device__ Queries(const AttentionParams& p, const Segment& segment, int tile_row, int) {
    const int lane = lane_index();
    address = query_memory() + QueryTile::offset(tile_row + lane % 16, lane / 16);
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS * kWarpRows; i += kRowsAtOnce) {
      const int row = tile_row + i + lane / kLineLanes;
      const bool real = segment.first_row + row < segment.request.nodes * p.group;
      const Element* query =
          p.query(p.q, segment.request.index, segment.kv_head, real ? segment.first_row + row : 0);
#pragma unroll
      for (int first = 0; first < KEY_SIZE / 8; first += kLineLanes) {
        const int vector = first + lane % kLineLanes;
        if (vector < KEY_SIZE / 8)
          cp_async(query_memory() + QueryTile::offset(row, vector), query + 8 * vector, real);
      }
    }
  }

  __device__ void get(int block, int step, Operand& a) const {
    ldmatrix(a, QueryTile::along(address, 2 * step) + block * kWarpRows * QueryTile::kRowBytes);
  }
#endif
};

// Both products issue the pipeline's next `copies` between their steps.
template <typename Copies>
__device__ inline void multiply_qk(const Queries& queries, u32 keys, int part, Scores& scores,
                                   Copies& copies) {
  const int lane = lane_index();
  keys += Tile::offset(lane % 8 + lane / 16 * 8, 2 * part + lane / 8 % 2);
#pragma unroll
  for (int c = 0; c < kKeySteps; ++c) {
    Operand a[ROW_BLOCKS], b;
#pragma unroll
    for (int block = 0; block < ROW_BLOCKS; ++block) queries.get(block, c, a[block]);
#pragma unroll
    for (int k = 0; k < kTileSteps; ++k) {
      ldmatrix(b, Tile::along(keys, 2 * KEY_PARTS * c) + k * 16 * Tile::kRowBytes);
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) {
        mma(Element{}, scores[block][2 * k], a[block], b[0], b[1]);
        mma(Element{}, scores[block][2 * k + 1], a[block], b[2], b[3]);
      }
    }
    if (COPY_AT == 1) copies(c, kKeySteps);
  }
}

template <typename Probs, typename Copies>
__device__ inline void multiply_pv(Probs probs, u32 values, int part, OutputAcc& acc,
                                   Copies& copies) {
  const int lane = lane_index();
  values += Tile::offset(lane % 16, 2 * kValueSteps * part + lane / 16);
#pragma unroll
  for (int k = 0; k < kTileSteps; ++k) {
    Operand a[kOutputBlocks], b;
#pragma unroll
    for (int block = 0; block < kOutputBlocks; ++block) probs(block, k, a[block]);
#pragma unroll
    for (int c = 0; c < kValueSteps; ++c) {
      ldmatrix_trans(b, Tile::along(values, 2 * c) + k * 16 * Tile::kRowBytes);
#pragma unroll
      for (int block = 0; block < kOutputBlocks; ++block) {
        mma(Element{}, acc[block][2 * c], a[block], b[0], b[1]);
        mma(Element{}, acc[block][2 * c + 1], a[block], b[2], b[3]);
      }
      if (COPY_AT == 1) copies(k * kValueSteps + c, kTileSteps * kValueSteps);
    }
  }
}

// Leaves the sum of all parts' scores in the first part's warp. This is a barrier.
__device__ inline void add_partial_scores(int first_block, int part, Scores& scores) {
  constexpr int kFragments = TILE_KEYS / 8;
  const auto slot = [&](int other_part, int i) -> auto& {
    return exchange()
        .scores[other_part - 1][first_block + i / kFragments][i % kFragments][lane_index()];
  };
#pragma unroll
  for (int i = 0; i < ROW_BLOCKS * kFragments; ++i) {
    const Fragment& mine = scores[i / kFragments][i % kFragments];
    if (part > 0) slot(part, i) = {mine[0], mine[1], mine[2], mine[3]};
  }
  __syncthreads();
  if (part > 0) return;
#pragma unroll
  for (int other = 1; other < KEY_PARTS; ++other) {
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS * kFragments; ++i) {
      const Vector<float> theirs = slot(other, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i / kFragments][i % kFragments][j] += theirs.at[j];
    }
  }
}

__device__ inline void share_probs(int first_block, const Scores& probs,
                                   const float (&rescale)[ROW_BLOCKS][2]) {
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block) {
#pragma unroll
    for (int k = 0; k < kTileSteps; ++k) {
      Vector<u32> operand;
      pack_operand(probs[block][2 * k], probs[block][2 * k + 1], operand.at);
      exchange().probs[first_block + block][k][lane_index()] = operand;
    }
    if (fragment_column() == 0)
      exchange().rescale[first_block + block][fragment_row(0)] = {rescale[block][0],
                                                                  rescale[block][1]};
  }
}

// After the first few tiles the row max seldom changes, so the warp usually skips the multiplies.
__device__ inline void rescale_blocks(OutputAcc& acc, const float (&rescale)[kOutputBlocks][2]) {
  bool changed = false;
#pragma unroll
  for (const auto& each : rescale) changed |= each[0] != 1.0f | each[1] != 1.0f;
  if (!__ballot_sync(kAllLanes, changed)) return;
#pragma unroll
  for (int block = 0; block < kOutputBlocks; ++block) scale_rows(acc[block], rescale[block]);
}

__device__ inline void attend(const AttentionParams& p, const StreamK& sk, const Segment& segment) {
  const Request request = {warp_uniform(segment.request.index), warp_uniform(segment.request.nodes),
                           warp_uniform(segment.request.prefix),
                           warp_uniform(segment.request.table_row)};
  const int begin = warp_uniform(segment.begin), end = warp_uniform(segment.end);
  const int warp = warp_index(), key_part = KEY_PARTS > 1 ? warp / kSoftmaxWarps : 0,
            value_part = warp % VALUE_PARTS;
  const int score_block = (warp - key_part * kSoftmaxWarps) * ROW_BLOCKS;
  const int output_block = warp / VALUE_PARTS * kOutputBlocks;
  const int first_row = warp_uniform(segment.first_row) + score_block * kWarpRows;
  const bool has_rows = first_row < request.nodes * p.group;
  // The softmax takes the max before it scales, so any other scale is applied with the mask.
  const bool positive = p.scale >= kLeastScale;

  Pipeline pipe(p, request, segment);
  __syncthreads();  // the previous segment's last tile is no longer in use
  const Queries queries(p, segment, score_block * kWarpRows, key_part);
  pipe.start(begin);
  prefetch_mask(p, segment, score_block * kWarpRows);

  OnlineSoftmax softmax[ROW_BLOCKS];
  OutputAcc acc = {};
  for (int key = begin; key < end; key += TILE_KEYS) {
    Scores scores = {};
    u32 tile = pipe.acquire<0>();
    auto copies = pipe.refill<0>(key);
    if (COPY_AT == 0) copies(0, 1);
    if (has_rows)
      multiply_qk(queries, tile, key_part, scores, copies);
    else if (COPY_AT == 1)
      copies(0, 1);
    if (COPY_AT == 2) copies(0, 1);
    if constexpr (KEY_PARTS > 1) add_partial_scores(score_block, key_part, scores);

    float rescale[ROW_BLOCKS][2];
    if (kSharesProbs ? key_part == 0 : has_rows) {
#pragma unroll
      for (auto& each : scores) soft_cap(p, each);
      if (!positive || !request.unmasked(p, key, key + TILE_KEYS)) {
#pragma unroll
        for (int block = 0; block < ROW_BLOCKS; ++block) {
          if (!positive) scale_rows(scores[block], {p.scale, p.scale});
          apply_mask(p, request, first_row + block * kWarpRows, key, scores[block]);
        }
      }
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block)
        softmax[block].update(scores[block], positive ? p.scale : 1.0f, rescale[block]);
#if VALUE_PARTS > 1
      share_probs(score_block, scores, rescale);
#else
      rescale_blocks(acc, rescale);
#endif
    }

#if VALUES_IN_KEYS
    __syncthreads();
    auto more_copies = [](int, int) {};
#else
    tile = pipe.acquire<1>();
    auto more_copies = pipe.refill<1>(key);
#endif
    if (COPY_AT != 1) more_copies(0, 1);
#if VALUE_PARTS > 1
    float factors[kOutputBlocks][2];
#pragma unroll
    for (int block = 0; block < kOutputBlocks; ++block) {
      const auto each = exchange().rescale[output_block + block][fragment_row(0)];
      factors[block][0] = each.of_half[0], factors[block][1] = each.of_half[1];
    }
    rescale_blocks(acc, factors);
    const auto probs = [&](int block, int k, Operand& a) {
      const Vector<u32> shared = exchange().probs[output_block + block][k][lane_index()];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = shared.at[i];
    };
#else
    const auto probs = [&](int block, int k, Operand& a) {
      pack_operand(scores[block][2 * k], scores[block][2 * k + 1], a);
    };
#endif
    if (kSharesProbs || has_rows)
      multiply_pv(probs, tile, value_part, acc, more_copies);
    else if (COPY_AT == 1)
      more_copies(0, 1);
  }
  cp_async_wait_all();

  float factor[ROW_BLOCKS][2];
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block) {
    if (key_part > 0) break;
    softmax[block].finish(p, sk, segment, (score_block + block) * kWarpRows, true, factor[block]);
    if (kSharesProbs && fragment_column() == 0)
      exchange().factor[score_block + block][fragment_row(0)] = {factor[block][0],
                                                                 factor[block][1]};
  }
  if (kSharesProbs) __syncthreads();
#pragma unroll
  for (int block = 0; block < kOutputBlocks; ++block) {
    store_rows(p, sk, segment, (output_block + block) * kWarpRows, value_part * kValueSteps * 16,
               acc[block],
               kSharesProbs ? exchange().factor[output_block + block][fragment_row(0)].of_half
                            : factor[block % ROW_BLOCKS]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    attention_portable(const AttentionParams p, const StreamK sk) {
  pdl_wait();
  for_each_segment(p, sk, [&](const Segment& segment) { attend(p, sk, segment); });
}
