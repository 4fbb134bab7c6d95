// Tree attention for any head size and type, without tensor cores. It is simple rather than fast.
//
// A block is one warp, and takes one row and up to CHANNELS of its value channels. It goes through
// the keys 32 at a time: first each lane scores one key, and then each sums some channels.
// Defined by the launcher: CHANNELS.

#include "attention/problem.cuh"

constexpr int kLaneChannels = CHANNELS / kWarpSize;

__device__ inline float dot(const Element* left, const Element* right, int size) {
  float sum = 0.0f;
  for (int c = 0; c < size; ++c) sum += to_float(left[c]) * to_float(right[c]);
  return sum;
}

extern "C" __global__ void attention_general(const Problem p) {
  __shared__ float weights[kWarpSize];
  __shared__ const Element* values[kWarpSize];  // null for a hidden key

  const int lane = threadIdx.x, row = blockIdx.x % p.rows();
  const int kv_head = blockIdx.x / p.rows() % p.kv_heads;
  const Request request = Request::read(p, blockIdx.x / p.rows() / p.kv_heads);
  const int node = row / p.group, first_channel = blockIdx.y * CHANNELS + lane;
  const Element* query = p.query(request.index, kv_head, row);

  float top = -infinity(), weight = 0.0f, sums[kLaneChannels] = {};
  const int end = node < request.nodes ? request.end_key() : 0;
  for (int begin = request.first_key(p); begin < end; begin += kWarpSize) {
    const int page = request.page(p, begin + lane), slot = p.slot(begin + lane);
    const bool seen = request.visible(p, node, begin) >> lane & 1 && in_range(page, p.pages);
    const float score =
        seen ? dot(query, p.keys.row(page, slot, kv_head), p.key_size) * p.scale : -infinity();
    const float new_top = max(top, warp_max(score)), shift = softmax_shift(new_top);
    const float kept = exp2f(top - shift);
    top = new_top;

    __syncwarp();
    weights[lane] = exp2f(score - shift);
    values[lane] = seen ? p.values.row(page, slot, kv_head) : nullptr;
    weight = weight * kept + weights[lane];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const int channel = first_channel + i * kWarpSize;
      if (channel >= p.value_size) break;
      float sum = 0.0f;
      for (int key = 0; key < kWarpSize; ++key) {
        if (values[key]) sum += weights[key] * to_float(values[key][channel]);
      }
      sums[i] = sums[i] * kept + sum;
    }
  }

  weight = warp_sum(weight);
  const i64 output_row = p.output_row(request.index, kv_head, row);
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) {
    const int channel = first_channel + i * kWarpSize;
    if (channel >= p.value_size) break;
    p.output[output_row * p.value_size + channel] =
        from_float<Element>(sums[i] * reciprocal_or_zero(weight));
  }
  if (first_channel == 0) p.lse[output_row] = (top + log2f(weight)) * kLn2;
}
