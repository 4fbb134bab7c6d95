// Tree attention for any head size and type, without tensor cores. It is simple rather than fast.
//
// A CTA is one warp, and takes one row and up to CHANNELS of its value channels, so that a fixed
// number of registers serves any head size. It runs an online softmax over 32 keys at a time: each
// lane first scores one key, and then accumulates its own channels over all 32.
// Defined by the launcher: CHANNELS.

#include "attention/params.cuh"

constexpr int kLaneChannels = CHANNELS / kWarpSize;

__device__ inline float dot(const QueryElement* left, const CacheElement* right, int size) {
  float sum = 0.0f;
  for (int c = 0; c < size; ++c) sum += to_float(left[c]) * to_float(right[c]);
  return sum;
}

extern "C" __global__ void attention_general(const AttentionParams p) {
  __shared__ float probs[kWarpSize];
  __shared__ const CacheElement* values[kWarpSize];  // null for a masked key

  const int lane = threadIdx.x, row = blockIdx.x % p.rows();
  const int kv_head = blockIdx.x / p.rows() % p.kv_heads;
  const Request request = Request::read(p, blockIdx.x / p.rows() / p.kv_heads);
  const int node = p.node(row), first_channel = blockIdx.y * CHANNELS + lane;
  const QueryElement *query = p.query(p.q, request.index, kv_head, row),
                     *query_rope = p.query(p.q_rope, request.index, kv_head, row);

  float row_max = -infinity(), row_sum = 0.0f, acc[kLaneChannels] = {};
  const int end = node < request.nodes ? request.end_key() : 0;
  for (int begin = request.first_key(p); begin < end; begin += kWarpSize) {
    const int page = request.page(p, begin + lane), slot = p.slot(begin + lane);
    const bool seen = request.visible(p, node, begin) >> lane & 1 && in_range(page, p.pages);
    float score = -infinity();
    if (seen) {
      const CacheElement* key = p.keys.row(page, slot, kv_head);
      score = dot(query, key, p.q_size) + dot(query_rope, key + p.q_size, p.key_size - p.q_size);
      score = (SOFTCAP ? tanhf(score * p.cap_scale) : score) * p.scale;
    }
    const float new_max = max(row_max, warp_max(score)), shift = softmax_shift(new_max);
    const float rescale = exp2f(row_max - shift);
    row_max = new_max;

    __syncwarp();
    probs[lane] = exp2f(score - shift);
    values[lane] = seen ? p.values.row(page, slot, kv_head) : nullptr;
    row_sum = row_sum * rescale + probs[lane];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const int channel = first_channel + i * kWarpSize;
      if (channel >= p.value_size) break;
      float sum = 0.0f;
      for (int key = 0; key < kWarpSize; ++key) {
        if (values[key]) sum += probs[key] * to_float(values[key][channel]);
      }
      acc[i] = acc[i] * rescale + sum;
    }
  }

  row_sum = warp_sum(row_sum);
  float factor = p.value_scale;
  if (p.sinks && node < request.nodes)
    factor *= add_sink(p.sinks[p.head(kv_head, row)], row_max, row_sum);
  const i64 output_row = p.output_row(request.index, kv_head, row);
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) {
    const int channel = first_channel + i * kWarpSize;
    if (channel >= p.value_size) break;
    p.output[output_row * p.value_size + channel] =
        from_float<Element>(acc[i] * reciprocal_or_zero(row_sum) * factor);
  }
  if (first_channel == 0) p.lse[output_row] = (row_max + log2f(row_sum)) * kLn2;
}
