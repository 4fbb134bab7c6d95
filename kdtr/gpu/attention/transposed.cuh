// What the teams of transposed.cu share.
//
// Both products are transposed, so the query rows are the columns of their accumulators. In every
// fragment of 8 rows, a lane holds the rows 2 * (lane % 4) and the next, for two keys or channels.
// Defined by the launcher: WGMMA, 0 for mma.sync; FLOAT8_MMA, 1 if float8 keys and queries are
// multiplied as they are; SOFTMAX_WARPS, 0 if the score warps run the softmax; VALUE_WARPS;
// HANDOVERS; SHARED_BYTES.
#pragma once

#define WGMMA_COLUMNS TILE_ROWS

#include "attention/rows.cuh"
#include "attention/tile_loader.cuh"
#include "runtime/fp8.cuh"

constexpr int kScoreWarps = kWarpgroupWarps;
constexpr int kFragments = TILE_ROWS / 8;
constexpr int kKeyBlocks = TILE_KEYS / 16;
constexpr int kKeyParts = kScoreWarps / kKeyBlocks;  // warps that share a block's channels
constexpr int kMatrixBytes = 128;                    // 8 x 16 bytes, as ldmatrix and wgmma take
constexpr bool kScoresInMemory = SOFTMAX_WARPS || kKeyParts > 1;

// Keys and values take the stages in turn, so each stage is always read by the same teams.
constexpr int kTileStages = VALUES_IN_KEYS ? 1 : 2;
static_assert(STAGES % kTileStages == 0);

// The type in which P V is computed. float16 is the cheaper one to widen to.
using Wide = Choose<sizeof(QueryElement) == 1, float16, Element>;
using ScoreOperand = Choose<FLOAT8_MMA, QueryElement, Wide>;

// Widening is what limits this kernel, and a quarter of it is a multiplication by a power of two.
// bfloat16 has the range to leave that out: the cache's values then come out this many powers too
// small, and the queries and the probabilities make up for it.
constexpr int kMissingPowers =
    kFloat8 && Wide::kBias == bfloat16::kBias ? Wide::kBias - CacheElement::kBias : 0;
constexpr int kProbPowers = kMissingPowers ? 100 : 0;

__device__ inline float power_of_two(int exponent) { return __uint_as_float(exponent + 127 << 23); }

// Two bfloat16 values times 2^exponent.
__device__ inline u32 raised(u32 pair, int exponent) {
  return kMissingPowers ? multiply_pairs(bfloat16{}, pair, (exponent + 127 << 7) * 0x10001) : pair;
}

// The queries get half of the missing powers, and the scale's own, so that both they and the scores
// stay far from the ends of their range.
__device__ inline int query_powers(const AttentionParams& p) {
  const int of_scale = int(__float_as_uint(SOFTCAP ? p.cap_scale : p.scale) >> 23 & 0xff) - 127;
  return kMissingPowers ? kMissingPowers / 2 + clamp(of_scale, -64, 64) : 0;
}

// A step is the channels that one instruction sums over. They take 32 bytes as an operand.
constexpr int kStepChannels = 32 / sizeof(ScoreOperand);
constexpr int kKeySteps = ceil_div(KEY_SIZE, kStepChannels* kKeyParts);  // of each score warp

using Operand = u32[4];
using RowFragments = Fragment[kFragments];

// What the softmax passes to the value warps for each tile, and once more at a segment's end.
struct alignas(kMatrixBytes) Handover {
  union {
    u32 probs[TILE_KEYS / 8][kFragments][kWarpSize];  // a matrix is 8 keys of 8 rows
    Element* outputs[TILE_ROWS];                      // at the end; null past the last row
  };
  float factors[TILE_ROWS];  // for each row's output so far; at the end, they normalise it
  int has_factors;
};

struct Shared {
  Handover handovers[HANDOVERS];
  Vector<float> scores[kScoresInMemory ? kScoreWarps * kFragments * kWarpSize : 1];
  float row_max[TILE_ROWS];
  union {
    float of_block[kKeyBlocks][TILE_ROWS];  // maxes or sums, on their way to the row's thread
    u32 masks[kKeyBlocks][TILE_ROWS];
  };
  Mbarriers<STAGES> full, empty;
  Mbarriers<1> scores_full, scores_empty;
  Mbarriers<HANDOVERS> handover_full, handover_empty;

  __device__ Vector<float>& partial_scores(int warp, int fragment) {
    return scores[(warp * kFragments + fragment) * kWarpSize + lane_index()];
  }
};

// After the stages come a swizzled tile of queries, for wgmma alone, and then `Shared`.
constexpr int kQueryPanels = WGMMA * panels(KEY_SIZE * sizeof(QueryElement));
constexpr int kQueryPanelBytes = TILE_ROWS * kPanelRowBytes;
constexpr int kSharedOffset = kRingBytes + kQueryPanels * kQueryPanelBytes;
static_assert(kSharedOffset + sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return shared_at<Shared>(tile_memory() + kSharedOffset); }

// Where a warp is in each ring. All else is set up anew for each segment, which keeps the compiler
// from holding the prologue's addresses in registers throughout.
struct Position {
  PipeState stage;
  RingState<1> scores_written, scores_read;
  RingState<HANDOVERS> handover;
};

// A row tile of nothing but padding needs no keys.
__device__ inline int end_of_keys(const AttentionParams& p, const Segment& segment) {
  const bool has_rows = segment.first_row < segment.request.nodes * p.group;
  return warp_uniform(has_rows ? segment.end : segment.begin);
}

// The values of a lane's two rows in a fragment.
template <typename T>
struct alignas(2 * sizeof(T)) RowPair {
  T at[2];
};

template <typename T>
__device__ inline RowPair<T>& row_pair(T* rows, int fragment) {
  return reinterpret_cast<RowPair<T>*>(rows)[4 * fragment + lane_index() % kRowLanes];
}

// For each i below kCount, `load(i, words)` reads a block of the cache, `widen(words, operand)`
// widens it if it has only two words, and `multiply(i, operand)` uses it. The loads run kAhead
// blocks ahead, and `start()` is called once the first are under way. A wgmma's operand stays in
// its registers until it has run, so one batch is prepared while the one before runs.
template <int kCount, int kWords, int kBatch, int kAhead, typename Load, typename Start,
          typename Widen, typename Multiply>
__device__ inline void multiply_all(Load load, Start start, Widen widen, Multiply multiply) {
  u32 words[kCount][kWords];
#pragma unroll
  for (int i = 0; i < kAhead && i < kCount; ++i) load(i, words[i]);
  start();
#pragma unroll
  for (int first = 0; first < kCount; first += kBatch) {
    Operand operands[kBatch];
#pragma unroll
    for (int i = first; i < first + kBatch && i < kCount; ++i) {
      if (i + kAhead < kCount) load(i + kAhead, words[i + kAhead]);
      if constexpr (kWords == 2) {
        widen(words[i], operands[i - first]);
      } else {
        memcpy(operands[i - first], words[i], sizeof(Operand));
      }
      if constexpr (WGMMA) wgmma_fence_operand(operands[i - first]);
    }
    if constexpr (WGMMA) wgmma_fence();
#pragma unroll
    for (int i = first; i < first + kBatch && i < kCount; ++i) multiply(i, operands[i - first]);
    if constexpr (WGMMA) {
      wgmma_commit();
      if (first + kBatch < kCount) wgmma_wait<1>();
    }
  }
}
