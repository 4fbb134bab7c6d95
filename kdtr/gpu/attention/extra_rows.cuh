// Eight more rows for a GQA block, worked out by the four warps that otherwise only copy.
//
// A budget of 2^k nodes and the root leave a few rows over, which would take a block of their own.
// Here the products are transposed, so that rows are their narrow side. Each warp scores a quarter
// of a tile's keys, and then sums a quarter of the channels over all of them. Of every fragment, a
// lane holds rows 2 * (lane % 4) and the next, for key or channel lane / 4 and the one 8 on.
#pragma once

#include "attention/hopper.cuh"

constexpr int kExtraRows = 8;
constexpr int kGroupLines = kGroupWarps * kWarpRows;  // keys or channels, a fragment to each warp

// Through which the four warps combine their keys.
struct Meeting {
  Barriers<1> barrier;
  float rows[kGroupWarps][kExtraRows];

  __device__ void wait_for_all(u32& parity) const {
    barrier.arrive({});
    barrier.wait({0, parity});
    parity ^= 1;
  }

  // Leaves in each lane's two values their combination over all lanes that hold the same rows.
  // A `wait_for_all` must come before the next call.
  template <typename Combine>
  __device__ void reduce(float (&values)[2], u32& parity, Combine combine) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int step = kRowLanes; step < kWarpSize; step *= 2)
        values[i] = combine(values[i], __shfl_xor_sync(kAllLanes, values[i], step));
      if (lane_index() < kRowLanes)
        rows[threadIdx.x / kWarpSize][fragment_column() + i] = values[i];
    }
    wait_for_all(parity);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto of = [&](int warp) { return rows[warp][fragment_column() + i]; };
      values[i] = combine(combine(of(0), of(1)), combine(of(2), of(3)));
    }
  }
};

class ExtraRows {
 public:
  __device__ ExtraRows(const Problem& p, const Segment& segment) {
    const int row = segment.first_row + TILE_KEYS + fragment_row(0);
    const Element* mine = p.query(segment.request.index, segment.kv_head, min(row, p.rows() - 1));
    query = reinterpret_cast<const u32*>(mine + fragment_column());
  }

  // Leaves the weights of a tile of keys in shared memory.
  __device__ void weigh(const Problem& p, const Segment& segment, Bounds bounds, int key, u32 tile,
                        Meeting& meeting, u32& parity) {
    Scores scores = {};
    score(tile, scores);
    if (bounds.masked(p, segment, key)) hide(p, segment, key, scores);

    float new_top[2] = {top[0], top[1]};
#pragma unroll
    for (int i = 0; i < 4 * kKeyFragments; ++i)
      new_top[i % 2] = max(new_top[i % 2], scores[i / 4][i % 4] * p.scale);
    meeting.reduce(new_top, parity, [](float a, float b) { return max(a, b); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float shift = softmax_shift(new_top[row]);
      const float kept = new_top[row] == top[row] ? 1.0f : fast_exp2(top[row] - shift);
      top[row] = new_top[row];
      weight[row] *= kept;
#pragma unroll
      for (Fragment& sum : sums) sum[row] *= kept, sum[row + 2] *= kept;
#pragma unroll
      for (int i = 0; i < 2 * kKeyFragments; ++i) {
        float& score = scores[i / 2][i % 2 * 2 + row];
        weight[row] += score = fast_exp2(fmaf(score, p.scale, -shift));
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kKeyFragments; ++i) {
      const float* pair = scores[i / 2] + i % 2 * 2;
      shared_at<u32>(weights(line(i)) + fragment_column() * sizeof(Element)) =
          pack(Element{}, pair[0], pair[1]);
    }
    meeting.wait_for_all(parity);
  }

  __device__ void add_values(u32 tile) {
    const int lane = lane_index();
    const u32 first = tile + swizzled(lane / 16 * 8 + lane % 8, 2 * warp_index() + lane / 8 % 2);
#pragma unroll
    for (int key = 0; key < TILE_KEYS; key += 32) {
      u32 right[4], left[4];
      load_transposed_matrices(right, weights(key + lane));
#pragma unroll
      for (int i = 0; i < 2 * kSumFragments; ++i) {
        const int half = i / kSumFragments, panel = i % kSumFragments;
        load_transposed_matrices(left,
                                 first + panel * kPanelBytes + (key + 16 * half) * kPanelRowBytes);
        mma(Element{}, sums[panel], left, right[2 * half], right[2 * half + 1]);
      }
    }
  }

  __device__ void store(const Problem& p, const Teams& teams, const Segment& segment,
                        Meeting& meeting, u32& parity) {
    meeting.reduce(weight, parity, [](float a, float b) { return a + b; });
    meeting.wait_for_all(parity);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int tile_row = TILE_KEYS + fragment_column() + row;
      if (segment.first_row + tile_row >= p.rows()) continue;
      const bool real = segment.first_row + tile_row < segment.request.nodes * p.group;
      const float factor = reciprocal_or_zero(weight[row]);
      const Segment::Destination to = segment.destination(p, teams, tile_row);
      if (threadIdx.x < kRowLanes)
        *to.lse = real ? (top[row] + log2f(weight[row])) * to.lse_factor : -infinity();
#pragma unroll
      for (int i = 0; i < 2 * kSumFragments; ++i) {
        const float sum = sums[i / 2][i % 2 * 2 + row];
        to.output[line(i)] = from_float<Element>(real ? sum * factor : 0.0f);
      }
    }
  }

 private:
  static constexpr int kKeyFragments = TILE_KEYS / kGroupLines;
  static constexpr int kSumFragments = VALUE_SIZE / kGroupLines;
  using Scores = Fragment[kKeyFragments];

  const u32* query;  // read anew for each tile, since these warps have few registers
  float top[2] = {-infinity(), -infinity()};
  float weight[2] = {};  // over this lane's keys alone
  Fragment sums[kSumFragments] = {};

  // The i-th of this lane's keys or channels.
  static __device__ int line(int i) {
    return i / 2 * kGroupLines + threadIdx.x / kWarpSize * kWarpRows + fragment_row(i % 2);
  }

  // A key's eight weights, which lie behind the ring.
  static __device__ u32 weights(int key) {
    return tile_memory() + STAGES * kTileBytes + key * kExtraRows * sizeof(Element);
  }

  __device__ void score(u32 tile, Scores& scores) const {
#pragma unroll 2
    for (int step = 0; step < KEY_SIZE / 16; ++step) {
      const u32 low = query[8 * step], high = query[8 * step + kRowLanes];
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
        u32 left[4];
        load_step(tile + i * kGroupLines * kPanelRowBytes, warp_index() * kWarpRows, step, left);
        mma(Element{}, scores[i], left, low, high);
      }
    }
  }

  static __device__ void hide(const Problem& p, const Segment& segment, int key, Scores& scores) {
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
