// Eight more rows for a GQA block, worked out by the four warps that otherwise only copy.
//
// A budget of 2^k nodes and the root leave a few rows over, which would take a block of their own.
// Here the products are transposed, so that rows are their narrow side. Of each fragment, a lane
// holds rows 2 * (lane % 4) and the next, for two keys or channels that are 8 apart.
#pragma once

#include "attention/hopper.cuh"

constexpr int kExtraRows = 8;

class ExtraRows {
 public:
  // They arrive with the next tile that these warps copy.
  static __device__ void copy_queries(const Problem& p, const Segment& segment) {
    const Element* row = query_row(p, segment, TILE_KEYS + threadIdx.x % kExtraRows);
    const u64 from = reinterpret_cast<u64>(row) + threadIdx.x / kExtraRows * 16;
    if (threadIdx.x < KEY_SIZE)
      copy_async(queries() + threadIdx.x * 16, reinterpret_cast<const void*>(from), row != nullptr);
  }

  __device__ void start_first(u32 keys) {
    begin();
    multiply_keys(keys);
    end_products();
  }

  // With the values of the tile at `key`, and the keys of the next.
  __device__ void start_next(u32 values, int key, u32 keys) {
    begin();
#pragma unroll
    for (int i = 0; i < kSumFragments * TILE_KEYS / 16; ++i) {
      const int step = i / kSumFragments, panel = i % kSumFragments;
      const int offset = step * 16 * kPanelRowBytes + panel * kPanelBytes;
      narrow_product<true>(sums[panel], operand(values, offset), narrow(weights(key), step), true);
    }
    multiply_keys(keys);
    end_products();
  }

  // Waits for the products, and leaves the weights of the tile at `key` in shared memory.
  __device__ void weigh(const Problem& p, const Segment& segment, Bounds bounds, int key) {
    wait();
    if (bounds.masked(p, segment, key)) hide(p, segment, key);
    float highest[2] = {top[0], top[1]}, added[2];
#pragma unroll
    for (int i = 0; i < 4 * kKeyFragments; ++i)
      highest[i % 2] = max(highest[i % 2], scores[i / 4][i % 4] * p.scale);
    write_weights(p.scale, key, added);
    if (any_in_first_group((highest[0] > top[0] + kSlack) | (highest[1] > top[1] + kSlack))) {
      raise_top(highest);
      write_weights(p.scale, key, added);
      any_in_first_group(false);
    }
    weight[0] += added[0], weight[1] += added[1];
  }

  __device__ void store(const Problem& p, const Teams& teams, const Segment& segment) {
    wait();
    reduce(weight, [](float a, float b) { return a + b; });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int tile_row = TILE_KEYS + fragment_column() + row;
      if (segment.first_row + tile_row >= p.rows()) continue;
      const bool real = segment.first_row + tile_row < segment.request.nodes * p.group;
      const float factor = real ? reciprocal_or_zero(weight[row]) : 0.0f;
      const Segment::Destination to = segment.destination(p, teams, tile_row);
      if (threadIdx.x < kRowLanes)
        *to.lse = real ? (top[row] + log2f(weight[row])) * to.lse_factor : -infinity();
#pragma unroll
      for (int i = 0; i < 2 * kSumFragments; ++i) {
        const float sum = sums[i / 2][i % 2 * 2 + row];
        to.output[line(i)] = from_float<Element>(fmaf(sum, factor, 0.0f));  // never -0.0
      }
    }
  }

 private:
  static constexpr int kLines = kGroupWarps * kWarpRows;  // the keys or channels of one product
  static constexpr int kKeyFragments = TILE_KEYS / kLines, kSumFragments = VALUE_SIZE / kLines;
  // A row's keys are spread over all four warps, so they only agree on a new top once a score is
  // this far above the old one. A weight of 2^8 fits either type.
  static constexpr float kSlack = 8.0f;

  Fragment scores[kKeyFragments] = {}, sums[kSumFragments] = {};
  float top[2] = {-infinity(), -infinity()};
  float weight[2] = {};  // over this lane's keys alone

  // Behind the ring lie the weights of two tiles, by key, and the queries, by vector and row.
  static constexpr int kWeightBytes = TILE_KEYS * kExtraRows * sizeof(Element);
  static __device__ u32 weights(u32 key) {
    return tile_memory() + STAGES * kTileBytes + key / TILE_KEYS % 2 * kWeightBytes;
  }
  static __device__ u32 queries() { return weights(0) + 2 * kWeightBytes; }

  // The `step`-th 16 keys or channels of either.
  static __device__ u64 narrow(u32 start, int step) {
    return describe(start, 8 * 16, 8 * 16) + step * 16;
  }

  // The i-th of this lane's keys or channels.
  static __device__ int line(int i) {
    return i / 2 * kLines + threadIdx.x / kWarpSize * kWarpRows + fragment_row(i % 2);
  }

  __device__ void begin() {
    fence_for_tensor_cores();
    pin(scores);
    pin(sums);
    begin_products();
  }

  __device__ void multiply_keys(u32 keys) {
#pragma unroll
    for (int i = 0; i < kKeyFragments * KEY_SIZE / 16; ++i) {
      const int step = i / kKeyFragments, fragment = i % kKeyFragments;
      const int offset = step_offset(step) + fragment * kLines * kPanelRowBytes;
      narrow_product<false>(scores[fragment], operand(keys, offset), narrow(queries(), step),
                            step > 0);
    }
  }

  __device__ void wait() {
    wait_for_products<0>();
    pin(scores);
    pin(sums);
  }

  // Over all lanes that hold the same rows. Another barrier must come before the next call.
  template <typename Combine>
  static __device__ void reduce(float (&values)[2], Combine combine) {
    __shared__ float rows[kGroupWarps][kExtraRows];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int step = kRowLanes; step < kWarpSize; step *= 2)
        values[i] = combine(values[i], __shfl_xor_sync(kAllLanes, values[i], step));
      if (lane_index() < kRowLanes)
        rows[threadIdx.x / kWarpSize][fragment_column() + i] = values[i];
    }
    any_in_first_group(false);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto of = [&](int warp) { return rows[warp][fragment_column() + i]; };
      values[i] = combine(combine(of(0), of(1)), combine(of(2), of(3)));
    }
  }

  __device__ void raise_top(float (&highest)[2]) {
    reduce(highest, [](float a, float b) { return max(a, b); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float kept = fast_exp2(top[row] - softmax_shift(highest[row]));
      top[row] = highest[row];
      weight[row] *= kept;
#pragma unroll
      for (Fragment& sum : sums) sum[row] *= kept, sum[row + 2] *= kept;
    }
  }

  __device__ void write_weights(float scale, int key, float (&total)[2]) const {
    total[0] = total[1] = 0.0f;
#pragma unroll
    for (int i = 0; i < 2 * kKeyFragments; ++i) {
      float pair[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float score = scores[i / 2][i % 2 * 2 + row];
        total[row] += pair[row] = fast_exp2(fmaf(score, scale, -softmax_shift(top[row])));
      }
      const int at = (line(i) * kExtraRows + fragment_column()) * sizeof(Element);
      shared_at<u32>(weights(key) + at) = pack(Element{}, pair[0], pair[1]);
    }
    fence_for_tensor_cores();
  }

  __device__ void hide(const Problem& p, const Segment& segment, int key) {
    // The lanes that hold the same rows look up one row's keys of one fragment each, and share.
    const int mine = fragment_row(0) % (2 * kKeyFragments);
    const int node = (segment.first_row + TILE_KEYS + fragment_column() + mine % 2) / p.group;
    const u32 found = segment.request.visible(p, node, key + line(mine & ~1) - fragment_row(0));
#pragma unroll
    for (int i = 0; i < 2 * kKeyFragments; ++i) {
      const u32 visible = __shfl_sync(kAllLanes, found, i * kRowLanes + lane_index() % kRowLanes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!(visible >> fragment_row(half) & 1)) scores[i / 2][2 * half + i % 2] = -infinity();
      }
    }
  }
};
