// Shifts the committed nodes' inputs into the convolution's history, in place.
//
// The grid is [request, range of channels, layer]. A CTA reads all that its channels need before
// it writes, and no other CTA touches them. The layers' addresses are a kernel parameter, so a
// call needs no host-to-device copy.
// Defined by the launcher: MAX_LAYERS, THREADS, and those of conv.cuh.

#include "recurrent/conv.cuh"

struct ConvLayers {
  ConvLayer at[MAX_LAYERS];
};

// The history of a thread's channels after the first `length` nodes of `path`.
template <typename Path>
__device__ inline History shifted(const T* stored, const T* x, const ConvShape& shape, Path path,
                                  int length) {
  History before{}, after;
  if (length < kHistory) before.load(stored, shape);
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    const int node = clamp(path[max(length - kHistory + i, 0)], 0, shape.nodes - 1);
    after.rows[i] = load_row(x + node * shape.x[1]);
  }
#pragma unroll
  for (int i = 0; i < kHistory; ++i)
    if (length + i < kHistory) after.rows[i] = before.before_root(length - kHistory + i);
  return after;
}

extern "C" __global__ void recurrent_commit_conv(const __grid_constant__ ConvLayers layers,
                                                 const ConvShape shape, const INTS(state_slots),
                                                 const INTS(accepted_path),
                                                 const INTS(commit_len)) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 request = blockIdx.x;
  const int slot = state_slots[request];
  const int length = live_nodes(commit_len[request], shape.nodes, slot, shape.slots);
  if (length == 0) return;

  const ConvLayer& layer = layers.at[blockIdx.z];
  const int first = blockIdx.y * THREADS * WIDTH, mine = threadIdx.x * WIDTH;
  const int channels = min(shape.channels - first, THREADS * WIDTH);
  const T* const x = layer.x + request * shape.x[0] + first;
  T* const stored = layer.conv_state + slot * shape.conv_state[0] + first * shape.conv_state[1];
  T* const own = stored + mine * shape.conv_state[1];
  const auto path = accepted_path + request * shape.nodes;
  if (!History::is_packed(shape)) {
    if (mine >= channels) return;
    const History after = shifted(own, x + mine, shape, path, length);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) store_row(own + i * shape.conv_state[2], after.rows[i]);
    return;
  }

  // A packed history goes through shared memory, so that a warp's stores are coalesced.
  __shared__ Row packed[THREADS][kHistory];
  if (mine < channels)
    transpose<kHistory, WIDTH>(shifted(own, x + mine, shape, path, length).rows,
                               packed[threadIdx.x]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    const int at = i * THREADS + threadIdx.x;
    if (at * WIDTH < channels * kHistory)
      store_row(stored + at * WIDTH, packed[at / kHistory][at % kHistory]);
  }
}
