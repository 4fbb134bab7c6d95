// SiLU of a short causal convolution along each node's path.
//
// The grid is [request, range of channels, share of the nodes]. A lane owns a few channels, and
// keeps their weights and history in registers while its warp takes one node after another. Nodes
// are independent: each reads its ancestors' rows of `x` anew, which mostly hit in the caches.
// Defined by the launcher: WARPS, and those of conv.cuh.

#include "recurrent/conv.cuh"

__device__ inline float silu(float value) {
  return __fdividef(value, 1.0f + fast_exp2(-kLog2E * value));
}

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize)
    recurrent_verify_conv(const ConvLayer layer, const ConvShape shape, const T* weight,
                          const T* bias, const INTS(state_slots), INTS(parents),
                          const INTS(num_nodes), T* __restrict__ output) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 request = blockIdx.x;
  const i64 channel = (i64(blockIdx.y) * kWarpSize + threadIdx.x % kWarpSize) * WIDTH;
  int node = blockIdx.z * WARPS + threadIdx.x / kWarpSize;
  if (channel >= shape.channels || node >= shape.nodes) return;
  const T* const x = layer.x + request * shape.x[0] + channel;
  parents = parents + request * shape.nodes;

  const auto given_slot = state_slots.load(request);
  const auto given_count = num_nodes.load(request);
  Row weight_rows[TAPS], bias_row{};
#pragma unroll
  for (int i = 0; i < TAPS; ++i) weight_rows[i] = load_row(weight + channel * TAPS + i * WIDTH);
  if (bias) bias_row = load_row(bias + channel);

  // Starts the loads of a node's taps, newest first. A negative source is a row of the history.
  int sources[TAPS];
  Row taps[TAPS] = {};
  const auto load_taps = [&] {
#pragma unroll
    for (int tap = 0, at = node; tap < TAPS; ++tap) {
      sources[tap] = at;
      if (at >= 0) taps[tap] = load_row(x + at * shape.x[1]);
      if (tap < kHistory) at = at >= 0 ? legal_parent(parents.load(at), at) : at - 1;
    }
  };
  // The first node's come before the history, so that their latencies overlap.
  load_taps();
  const int slot = given_slot;
  const int count = live_nodes(given_count, shape.nodes, slot, shape.slots);
  History history{};
  if (count > 0) {
    const i64* const strides = shape.conv_state;
    history.load(layer.conv_state + slot * strides[0] + channel * strides[1], shape);
  }

  T weights[WIDTH][TAPS], values[WIDTH];
  memcpy(weights, weight_rows, sizeof weights);
  while (true) {
    float sums[WIDTH];
    memcpy(values, &bias_row, sizeof values);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums[i] = to_float(values[i]);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (tap > 0 && sources[tap] < 0) taps[tap] = history.before_root(sources[tap]);
      memcpy(values, &taps[tap], sizeof values);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        sums[i] += to_float(weights[i][kHistory - tap]) * to_float(values[i]);
    }
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = from_float<T>(silu(sums[i]));
    Row result{};
    if (node < count) memcpy(&result, values, sizeof values);
    store_row(output + (request * shape.nodes + node) * shape.channels + channel, result);

    node += gridDim.z * WARPS;
    if (node >= shape.nodes) return;
    load_taps();
  }
}
