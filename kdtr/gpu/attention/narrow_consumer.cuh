// A consumer warpgroup for the last 8 rows of a row tile. A budget of 32 or 64, with its root,
// makes a few rows more than a multiple of 64, and a whole consumer for them would waste most of
// its work.
//
// A wgmma's left operand has 64 rows, but its right one can have as few as 8 columns. So this
// consumer computes the transposes, S^T = K Q^T and O^T = V^T P^T. In each of its fragments, a lane
// holds two keys or channels, of the query rows `fragment_column()` and the next. A row's keys are
// thus spread over all four warps, which agree on its max, and gather P, through shared memory.
#pragma once

#include "attention/hopper.cuh"

constexpr int kNarrowRows = 8;
constexpr int kNarrowPanelBytes = kNarrowRows * kPanelRowBytes;

template <typename Pipeline>
class NarrowConsumer {
  static constexpr int kTileRow = TILE_ROWS - kNarrowRows;
  static constexpr int kKeyBlocks = TILE_KEYS / kWarpgroupRows, kValueBlocks = kValuePanels;
  using Scores = Fragment[kKeyBlocks];
  using OutputAcc = Fragment[kValueBlocks];

  struct alignas(8) RowPair {
    float at[2];
  };

  const AttentionParams& p;
  const StreamK& sk;
  const Pipeline& pipe;
  const u32 queries;  // in shared memory; P follows them, and then each warp's row maxes or sums
  PipeState state;
  u32 query_phase = 0;

  __device__ u32 probs() const { return queries + kKeyPanels * kNarrowPanelBytes; }
  __device__ static int warp() { return threadIdx.x / kWarpSize % kWarpgroupWarps; }
  __device__ static int own_index(int half) { return warp() * kWarpRows + fragment_row(half); }
  __device__ static void sync() { NamedBarrier<1>{1}.sync(); }

  // Reduces over all lanes that hold the same rows. A `sync` must separate two calls.
  template <typename Combine>
  __device__ void reduce(float (&values)[2], Combine combine) const {
    RowPair* const of_warp = &shared_at<RowPair>(probs() + kKeyBlocks * kNarrowPanelBytes) +
                             lane_index() % kRowLanes * kWarpgroupWarps;
#pragma unroll
    for (int step = kRowLanes; step < kWarpSize; step *= 2) {
      for (float& each : values) each = combine(each, __shfl_xor_sync(kAllLanes, each, step));
    }
    if (lane_index() < kRowLanes) of_warp[warp()] = {values[0], values[1]};
    sync();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      values[row] = combine(combine(of_warp[0].at[row], of_warp[1].at[row]),
                            combine(of_warp[2].at[row], of_warp[3].at[row]));
    }
  }

  __device__ void issue_kq(u32 keys, Scores& scores) const {
#pragma unroll
    for (int i = 0; i < ceil_div(KEY_SIZE * sizeof(QueryElement), 32) * kKeyBlocks; ++i) {
      const int step = i / kKeyBlocks, block = i % kKeyBlocks;
      const int offset = step_offset(step) + block * kWarpgroupRows * kPanelRowBytes;
      narrow_wgmma<QueryElement, false>(scores[block], tile_descriptor(keys, offset),
                                        tile_descriptor(queries, step_offset(step, kNarrowRows)),
                                        step > 0);
    }
  }

  __device__ void issue_vp(u32 values, OutputAcc& acc) const {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 16 * kValueBlocks; ++i) {
      const int step = i / kValueBlocks, block = i % kValueBlocks;
      const int offset = block * kPanelBytes + step * 16 * kPanelRowBytes;
      narrow_wgmma<Element, true>(acc[block], tile_descriptor(values, offset),
                                  tile_descriptor(probs(), step_offset(step, kNarrowRows)), true);
    }
  }

  // Runs `issue(tile)` on the next stage, and frees that stage once its wgmmas have completed.
  template <typename Acc, typename Issue>
  __device__ void consume(Acc& acc, Issue issue) {
    pipe.full.wait(state);
    fence_proxy_async();
    wgmma_fence_operand(acc);
    wgmma_fence();
    issue(state.tile());
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_fence_operand(acc);
    pipe.empty.arrive(state.advance());
  }

  // Each lane looks up the mask of one row for the warp's keys of one block, and passes it on.
  __device__ void mask(const Segment& segment, int key, Scores& scores) const {
    const int row = lane_index() % kNarrowRows, block = lane_index() / kNarrowRows % kKeyBlocks;
    const u32 word = segment.request.visible(p, p.node(segment.first_row + kTileRow + row),
                                             key + block * kWarpgroupRows + warp() * kWarpRows);
#pragma unroll
    for (int i = 0; i < 4 * kKeyBlocks; ++i) {
      const u32 seen =
          __shfl_sync(kAllLanes, word, i / 4 * kNarrowRows + fragment_column() + i % 2);
      if (!(seen >> fragment_row(i / 2 % 2) & 1)) scores[i / 4][i % 4] = -infinity();
    }
  }

  // Updates the online softmax, rescales the output so far, and writes P.
  __device__ void update(const Scores& scores, OnlineSoftmax& softmax, OutputAcc& acc) const {
    float tile_max[2] = {-infinity(), -infinity()};
#pragma unroll
    for (int i = 0; i < 4 * kKeyBlocks; ++i)
      tile_max[i % 2] = max(tile_max[i % 2], scores[i / 4][i % 4]);
    reduce(tile_max, [](float a, float b) { return max(a, b); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = max(softmax.row_max[row], tile_max[row] * p.scale);
      const float shift = softmax_shift(new_max), rescale = fast_exp2(softmax.row_max[row] - shift);
      softmax.row_max[row] = new_max;
      softmax.row_sum[row] *= rescale;
#pragma unroll
      for (int i = 0; i < 2 * kValueBlocks; ++i) acc[i / 2][i % 2 * 2 + row] *= rescale;
#pragma unroll
      for (int i = 0; i < 2 * kKeyBlocks; ++i) {
        const float prob = fast_exp2(fmaf(scores[i / 2][i % 2 * 2 + row], p.scale, -shift));
        const u32 vector = swizzled(fragment_column() + row, 2 * warp() + i % 2);
        softmax.row_sum[row] += prob;
        shared_at<u16>(probs() + i / 2 * kNarrowPanelBytes + vector + 2 * fragment_row(0)) =
            pack(Element{}, prob, 0.0f);
      }
    }
    fence_proxy_async();
    sync();
  }

  __device__ void store(const Segment& segment, OnlineSoftmax& softmax,
                        const OutputAcc& acc) const {
    reduce(softmax.row_sum, [](float a, float b) { return a + b; });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int tile_row = kTileRow + fragment_column() + row;
      const float factor = finish_row(p, sk, segment, tile_row, softmax.row_max[row],
                                      softmax.row_sum[row], own_index(0) == 0);
      if (segment.first_row + tile_row >= p.rows()) continue;
      Element* const output = segment.destination(p, sk, tile_row).output;
#pragma unroll
      for (int i = 0; i < 2 * kValueBlocks; ++i) {
        const int channel = i / 2 * kPanelChannels + own_index(i % 2);
        const float value = fmaf(acc[i / 2][i % 2 * 2 + row], factor, 0.0f);  // never -0.0
        if (channel < VALUE_SIZE) output[channel] = Element{u16(pack(Element{}, value, 0.0f))};
      }
    }
    sync();
  }

 public:
  __device__ NarrowConsumer(const AttentionParams& p, const StreamK& sk, const Pipeline& pipe,
                            u32 queries)
      : p(p), sk(sk), pipe(pipe), queries(queries) {}

  __device__ void run(const Segment& segment) {
    const bool has_rows = segment.request.nodes * p.group > segment.first_row + kTileRow;
    const KeyBounds bounds(p, segment);
    OnlineSoftmax softmax;
    OutputAcc acc = {};
    prefetch_mask(p, segment, kTileRow + lane_index() % kNarrowRows);
    pipe.queries_full.wait({0, query_phase});
    query_phase ^= 1;
    if (warp_uniform(has_rows)) {
      for (int key = segment.begin; key < bounds.end; key += TILE_KEYS) {
        Scores scores = {};
        consume(scores, [&](u32 keys) { issue_kq(keys, scores); });
        if (key + TILE_KEYS >= bounds.end) pipe.queries_empty.arrive({});
        soft_cap(p.cap_scale, scores);
        if (key + TILE_KEYS > bounds.unmasked_end) mask(segment, key, scores);
        update(scores, softmax, acc);
        consume(acc, [&](u32 values) { issue_vp(values, acc); });
      }
    } else {
      pipe.queries_empty.arrive({});
      for (int key = segment.begin; key < bounds.end; key += TILE_KEYS / 2)
        pipe.full.wait(state), pipe.empty.arrive(state.advance());
    }
    store(segment, softmax, acc);
  }
};
