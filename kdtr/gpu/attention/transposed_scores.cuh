// The score warps of transposed.cu: S^T = K Q^T.
//
// A warp takes a block of 16 keys for all rows. A wgmma reads the queries from shared memory.
// mma.sync needs them in registers, so for a wide head kKeyParts warps share a block, and each
// takes every kKeyParts-th step of the channels.
// Defined by the launcher: SCORE_BATCH.
#pragma once

#include "attention/transposed_softmax.cuh"

// ldmatrix gives a lane four neighbouring float8 channels, where a 16-bit operand has two pairs 8
// apart. A dot product takes its channels in any order, so the queries are reordered to match.
constexpr bool kWidensKeys = sizeof(CacheElement) < sizeof(ScoreOperand);

#if WGMMA
struct Queries {
  __device__ static u32 tile() { return tile_memory() + kRingBytes; }

  __device__ Queries(const AttentionParams& p, const Segment& segment, int warp) {
#pragma unroll 1
    for (int row = 8 * warp; row < TILE_ROWS; row += 8 * kScoreWarps)
      copy_queries<TILE_ROWS, 8>(p, segment, row, tile());
    cp_async_wait_all();
    if constexpr (kWidensKeys) {
      __syncwarp();
#pragma unroll 1
      for (int row = 8 * warp; row < TILE_ROWS; row += 8 * kScoreWarps)
        reorder(row + lane_index() % 8, query_powers(p));
    }
    fence_proxy_async();
    NamedBarrier<1>{1}.sync();
  }

  // A lane takes one step in each of a row's panels, and reads several before it writes any.
  __device__ static void reorder(int row, int powers) {
    constexpr int kBatch = 3;
    const u32 mine = tile() + swizzled(row, lane_index() / 8 * 2);
    const auto at = [&](int panel, int half) -> uint4& {
      return shared_at<uint4>((mine ^ 16 * half) + panel * kQueryPanelBytes);
    };
    const auto up = [&](u32 pair) { return raised(pair, powers); };
#pragma unroll
    for (int first = 0; first < kQueryPanels; first += kBatch) {
      uint4 steps[kBatch][2];
#pragma unroll
      for (int i = 0; i < kBatch && first + i < kQueryPanels; ++i)
        steps[i][0] = at(first + i, 0), steps[i][1] = at(first + i, 1);
#pragma unroll
      for (int i = 0; i < kBatch && first + i < kQueryPanels; ++i) {
        const auto [a, b] = steps[i];
        at(first + i, 0) = {up(a.x), up(a.z), up(b.x), up(b.z)};
        at(first + i, 1) = {up(a.y), up(a.w), up(b.y), up(b.w)};
      }
    }
  }

  __device__ void multiply(RowFragments& scores, const Operand& keys, int step) const {
    const u64 queries = tile_descriptor(tile(), step_offset(step, TILE_ROWS));
    wgmma<false>(ScoreOperand{}, scores, keys, queries, step > 0);
  }
};
#else
// One of a segment's query rows, from a lane's channel on.
struct QueryRow {
  const QueryElement *first_part, *rope;
  bool real;
  int lane_channel;

  __device__ QueryRow(const AttentionParams& p, const Segment& segment, int tile_row, int channel)
      : real(segment.first_row + tile_row < segment.request.nodes * p.group),
        lane_channel(channel) {
    const int request = segment.request.index, row = real ? segment.first_row + tile_row : 0;
    first_part = p.query(p.q, request, segment.kv_head, row) + channel;
    rope = p.query(p.q_rope, request, segment.kv_head, row) + channel;
  }

  // `channel` is counted from the lane's, and the two together must not cross from q to q_rope.
  template <typename T>
  __device__ T read(int channel) const {
    if (!real || lane_channel + channel >= KEY_SIZE) return 0;
    const bool in_rope = VALUES_IN_KEYS && channel >= VALUE_SIZE;
    return *reinterpret_cast<const T*>(in_rope ? rope + (channel - VALUE_SIZE)
                                               : first_part + channel);
  }
};

struct Queries {
  u32 words[kKeySteps][kFragments][2];

  __device__ Queries(const AttentionParams& p, const Segment& segment, int warp) {
    constexpr int kLaneChannels = kWidensKeys ? 4 : kStepChannels / 8;
    const int own = warp / kKeyBlocks * kStepChannels + lane_index() % kRowLanes * kLaneChannels;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const QueryRow from(p, segment, 8 * fragment + fragment_row(0), own);
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        const int channel = step * kKeyParts * kStepChannels;
        u32(&pair)[2] = words[step][fragment];
        if constexpr (!kWidensKeys) {
          pair[0] = from.read<u32>(channel), pair[1] = from.read<u32>(channel + kStepChannels / 2);
        } else if constexpr (sizeof(QueryElement) == 1) {
          widen<Wide, QueryElement>(from.read<u32>(channel), pair[0], pair[1]);
        } else {
          const u64 both = from.read<u64>(channel);
          pair[0] = raised(both, query_powers(p)), pair[1] = raised(both >> 32, query_powers(p));
        }
      }
    }
  }

  __device__ void multiply(RowFragments& scores, const Operand& keys, int step) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (step == 0) memset(scores[i], 0, sizeof(Fragment));
      mma(ScoreOperand{}, scores[i], keys, words[step][i][0], words[step][i][1]);
    }
  }
};
#endif

// Starts the products of the next tile of keys.
__device__ inline void multiply_keys(const Queries& queries, int warp, PipeState& state,
                                     RowFragments& scores) {
  constexpr int kStepBytes = kStepChannels * sizeof(CacheElement);
  const int vector = warp / kKeyBlocks * kStepBytes / 16 + (kWidensKeys ? 0 : lane_index() / 16);
  const u32 mine = state.tile() + swizzled(warp % kKeyBlocks * 16 + lane_index() % 16, vector);
  shared().full.wait(state);
  multiply_all<kKeySteps, kWidensKeys ? 2 : 4, SCORE_BATCH, WGMMA && kWidensKeys ? 2 : 0>(
      [&](int step, auto& words) {
        const int byte = step * kKeyParts * kStepBytes;
        ldmatrix(words, (mine ^ byte % kPanelRowBytes) + byte / kPanelRowBytes * kPanelBytes);
        if (step == kKeySteps - 1) shared().empty.arrive(state);
      },
      [] {},
      [](const auto& words, Operand& keys) {
        for (int i = 0; i < 2; ++i)
          widen<Wide, CacheElement, false, !kMissingPowers>(words[i], keys[i], keys[i + 2]);
      },
      [&](int step, const Operand& keys) { queries.multiply(scores, keys, step); });
  state = state.next(kTileStages);
}

__device__ inline void await_products(RowFragments& scores) {
  if constexpr (WGMMA) wgmma_wait<0>(), wgmma_fence_operand(scores);
}

__device__ inline void write_scores(RowFragments& scores, int warp, Position& at) {
  shared().scores_empty.wait(at.scores_written.previous_lap());
  await_products(scores);
#pragma unroll
  for (int i = 0; i < kFragments; ++i)
    shared().partial_scores(warp, i) = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
  shared().scores_full.arrive(at.scores_written.advance());
}

__device__ inline void score_warp(const AttentionParams& p, const StreamK& sk,
                                  const Segment& segment, Position& at) {
  const int warp = warp_index() % kScoreWarps;
  const int begin = warp_uniform(segment.begin), end = end_of_keys(p, segment);
  const Queries queries(p, segment, warp);
#if !SOFTMAX_WARPS
  Softmax softmax(p, segment, at);
#endif
  for (int key = begin; key < end; key += TILE_KEYS) {
    RowFragments products;
    multiply_keys(queries, warp, at.stage, products);
#if SOFTMAX_WARPS
    write_scores(products, warp, at);
#else
    // Passed on any sooner, the previous tile's P V would compete with this K Q^T, and then leave
    // the tensor cores idle during the softmax.
    if (key > begin) softmax.hand_over();
#if TILE_KEYS < 64
    write_scores(products, warp, at);
    Softmax::Scores scores;
    softmax.add_tile(key, scores, [&] { softmax.read(scores); });
#else
    softmax.add_tile(key, products, [&] { await_products(products); });
#endif
    if (key + TILE_KEYS >= end) softmax.hand_over();
#endif
  }
#if !SOFTMAX_WARPS
  softmax.finish(sk);
#endif
}
