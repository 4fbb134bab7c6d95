// The mask and the online softmax of transposed.cu, on four warps.
//
// A warp takes a block of 16 keys. Where kKeyParts warps share a block, each takes every
// kKeyParts-th fragment of the rows. A row's keys lie in several warps, so the row maxes are kept
// in shared memory.
#pragma once

#include "attention/transposed.cuh"

class Softmax {
 public:
  static constexpr int kOwn = ceil_div(kFragments, kKeyParts);
  using Scores = Fragment[kOwn];

 private:
  static constexpr float kLowest = -3.4028235e38f;  // unlike -inf, it may be taken from -inf

  const AttentionParams& p;
  const Segment& segment;
  Position& at;
  const int warp = warp_index() % kWarpgroupWarps, thread = warp * kWarpSize + lane_index();
  const int block = warp % kKeyBlocks, part = kKeyParts > 1 ? warp / kKeyBlocks : 0;
  const float unit = power_of_two(kMissingPowers - query_powers(p));  // of the raw scores
  const float any_scale = SOFTCAP ? p.scale : p.scale * unit;
  // The row max is taken before the scale, so a scale that is not positive is applied beforehand.
  const bool positive = any_scale >= kLeastScale;
  const float scale = positive ? any_scale : 1.0f;
  int plain_end;
  RingState<HANDOVERS> to_pass = at.handover;
  RowPair<float> maxes[kOwn];
  float row_sum[kOwn][2] = {};  // over this lane's keys only

  __device__ static NamedBarrier<1> team() { return {2}; }

  // Calls `work(own, fragment, is_own)` for each of this warp's fragments. A warp that has none in
  // the last round repeats another's, so that nothing branches.
  template <typename Work>
  __device__ void for_fragments(Work work) const {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const int fragment = own * kKeyParts + part;
      const bool is_own = (own + 1) * kKeyParts <= kFragments || fragment < kFragments;
      work(own, is_own ? fragment : kFragments - 1, is_own);
    }
  }

  template <typename Work>
  __device__ void for_rows(Work work) const {
#pragma unroll 1
    for (int row = thread; row < TILE_ROWS; row += kWarpgroupThreads) work(row);
  }

  __device__ void mask(int key, Scores& scores) const {
    auto& masks = shared().masks;
#pragma unroll 1
    for (u32 i = thread; i < ceil_div(TILE_KEYS, 32) * TILE_ROWS; i += kWarpgroupThreads) {
      const int word = i / TILE_ROWS, row = i % TILE_ROWS;
      masks[word][row] =
          segment.request.visible(p, p.node(segment.first_row + row), key + 32 * word);
    }
    team().sync();
    const u32 bit = 1 << (block % 2 * 16 + fragment_row(0));
    for_fragments([&](int own, int fragment, bool) {
      const RowPair<u32> seen = row_pair(masks[block / 2], fragment);
      for (int i = 0; i < 4; ++i) {
        if (!(seen.at[i % 2] & bit << i / 2 * 8)) scores[own][i] = -infinity();
      }
    });
  }

  // Combines `value(own, row)` over a tile's keys, and gives each row's result to one thread's
  // `use(tile_row, result)`.
  template <typename Value, typename Combine, typename Use>
  __device__ void reduce(Value value, Combine combine, Use use) const {
    auto& of_block = shared().of_block;
    for_fragments([&](int own, int fragment, bool is_own) {
      RowPair<float> pair{{value(own, 0), value(own, 1)}};
#pragma unroll
      for (int step = kRowLanes; step < kWarpSize; step *= 2) {
        for (float& each : pair.at) each = combine(each, __shfl_xor_sync(kAllLanes, each, step));
      }
      if (is_own && lane_index() < kRowLanes) row_pair(of_block[block], fragment) = pair;
    });
    team().sync();
    for_rows([&](int row) {
      float result = of_block[0][row];
#pragma unroll
      for (int other = 1; other < kKeyBlocks; ++other)
        result = combine(result, of_block[other][row]);
      use(row, result);
    });
  }

  __device__ void read_maxes() {
    for_fragments(
        [&](int own, int fragment, bool) { maxes[own] = row_pair(shared().row_max, fragment); });
  }

  // The row maxes move only when some score passes its own by more than kMaxSlack. After a
  // segment's first tile that is rare, so most tiles need only this vote. Returns its result.
  __device__ bool raise_maxes(const Scores& scores, float* factors) {
    const auto top = [&](int own, int row) { return max(scores[own][row], scores[own][2 + row]); };
    float excess[4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i)
      excess[i % 4] = max(excess[i % 4], fmaf(top(i / 2, i % 2), scale, -maxes[i / 2].at[i % 2]));
    const float most = max(max(excess[0], excess[1]), max(excess[2], excess[3]));
    if (__builtin_expect(!team().any(most > kMaxSlack), true)) return false;
    reduce(
        top, [](float a, float b) { return max(a, b); },
        [&](int row, float tile_max) {
          float& row_max = shared().row_max[row];
          const float new_max = max(row_max, tile_max * scale);
          factors[row] = fast_exp2(row_max - new_max);
          row_max = new_max;
        });
    team().sync();
    for_fragments([&](int own, int fragment, bool) {
      const RowPair<float> factor = row_pair(factors, fragment);
      for (int row = 0; row < 2; ++row) row_sum[own][row] *= factor.at[row];
    });
    read_maxes();
    return true;
  }

  __device__ Handover& free_handover() {
    shared().handover_empty.wait(at.handover.previous_lap());
    return shared().handovers[at.handover.advance().stage];
  }

 public:
  __device__ Softmax(const AttentionParams& p, const Segment& segment, Position& at)
      : p(p), segment(segment), at(at) {
    const Request& request = segment.request;
    const bool plain = positive && request.unmasked(p, segment.begin, request.prefix);
    plain_end = warp_uniform(plain ? request.prefix : 0);
    for_rows([&](int row) {
      const bool real = segment.first_row + row < request.nodes * p.group;
      shared().row_max[row] = real ? kLowest : kSilencingMax;
      prefetch_mask(p, segment, row);
    });
    team().sync();
    read_maxes();
  }

  // Adds up what the score warps have written.
  __device__ void read(Scores& scores) {
    shared().scores_full.wait(at.scores_read);
    for_fragments([&](int own, int fragment, bool) {
#pragma unroll
      for (int other = 0; other < kKeyParts; ++other) {
        const Vector<float> its = shared().partial_scores(other * kKeyBlocks + block, fragment);
        for (int i = 0; i < 4; ++i) scores[own][i] = other ? scores[own][i] + its.at[i] : its.at[i];
      }
    });
    shared().scores_empty.arrive(at.scores_read.advance());
  }

  // Fills a handover from the scores that `get()` leaves in `scores`, for the tile at `key`.
  template <typename Get>
  __device__ void add_tile(int key, Scores& scores, Get get) {
    Handover& to = free_handover();
    get();
    soft_cap(p.cap_scale * unit, scores);
    if (__builtin_expect(key + TILE_KEYS > plain_end, false)) {
      if (!positive) scale_rows(scores, {any_scale, any_scale});
      if (!segment.request.unmasked(p, key, key + TILE_KEYS)) mask(key, scores);
    }
    const bool moved = raise_maxes(scores, to.factors);
    if (thread == 0) to.has_factors = moved;
    for_fragments([&](int own, int fragment, bool is_own) {
      for (int half = 0; half < 2; ++half) {
        float probs[2];
        for (int row = 0; row < 2; ++row) {
          probs[row] = fast_exp2(fmaf(scores[own][2 * half + row], scale, -maxes[own].at[row]));
          row_sum[own][row] += probs[row];
        }
        const u32 pair = raised(pack(Wide{}, probs[0], probs[1]), kProbPowers);
        if (is_own) to.probs[2 * block + half][fragment][lane_index()] = pair;
      }
    });
  }

  __device__ void hand_over() {
    if constexpr (WGMMA) fence_proxy_async();
    shared().handover_full.arrive(to_pass.advance());
  }

  __device__ void finish(const StreamK& sk) {
    Handover& to = free_handover();
    reduce([&](int own, int row) { return row_sum[own][row]; },
           [](float a, float b) { return a + b; },
           [&](int row, float sum) {
             to.factors[row] = finish_row(p, sk, segment, row, shared().row_max[row], sum, true) *
                               power_of_two(kMissingPowers - kProbPowers);
             const bool exists = segment.first_row + row < p.rows();
             to.outputs[row] = exists ? segment.destination(p, sk, row).output : nullptr;
           });
    hand_over();
  }
};

__device__ inline void softmax_warp(const AttentionParams& p, const StreamK& sk,
                                    const Segment& segment, Position& at) {
  Softmax softmax(p, segment, at);
  for (int key = warp_uniform(segment.begin), end = end_of_keys(p, segment); key < end;
       key += TILE_KEYS) {
    Softmax::Scores scores;
    softmax.add_tile(key, scores, [&] { softmax.read(scores); });
    softmax.hand_over();
  }
  softmax.finish(sk);
}
