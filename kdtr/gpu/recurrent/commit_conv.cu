// Shifts the committed nodes' inputs into the convolution's history, in place.
//
// The grid is [request, range of channels, layer]. A thread reads all that its channels need before
// it writes, and no other thread touches them. The layers' addresses are a kernel parameter, so a
// call needs no host-to-device copy.
// Defined by the launcher: MAX_LAYERS, and those of conv.cuh.

#include "recurrent/conv.cuh"

struct ConvLayers {
  ConvLayer at[MAX_LAYERS];
};

extern "C" __global__ void recurrent_commit_conv(const __grid_constant__ ConvLayers layers,
                                                 const ConvShape shape, const Ints state_slots,
                                                 const Ints accepted_path, const Ints commit_len) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 request = blockIdx.x, channel = (i64(blockIdx.y) * blockDim.x + threadIdx.x) * WIDTH;
  const int slot = state_slots[request];
  const int length = live_nodes(commit_len[request], shape.nodes, slot, shape.slots);
  if (length == 0 || channel >= shape.channels) return;

  const ConvLayer& layer = layers.at[blockIdx.z];
  const T* const x = layer.x + request * shape.x[0] + channel;
  T* const stored = layer.conv_state + slot * shape.conv_state[0] + channel * shape.conv_state[1];
  History before{}, after;
  if (length < kHistory) before.load(stored, shape);
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    const int step = length - kHistory + i;
    const int node = clamp(accepted_path[request * shape.nodes + max(step, 0)], 0, shape.nodes - 1);
    after.rows[i] = load_row(x + node * shape.x[1]);
  }
#pragma unroll
  for (int i = 0; i < kHistory; ++i)
    if (length + i < kHistory) after.rows[i] = before.before_root(length - kHistory + i);
  after.store(stored, shape);
}
