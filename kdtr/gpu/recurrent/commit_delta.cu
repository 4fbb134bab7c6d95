// Absorbs the committed nodes into the delta rule's state, in place.
//
// The grid is [block of a request's state, layer]. A CTA reads its block once, runs the recurrence
// on it in registers, and writes it once. The layers' addresses are a kernel parameter, so a call
// needs no host-to-device copy.
// Defined by the launcher: MAX_LAYERS, and those of recurrence.cuh.

#include "recurrent/recurrence.cuh"

struct DeltaLayers {
  DeltaLayer at[MAX_LAYERS];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    recurrent_commit_delta(const __grid_constant__ DeltaLayers layers,
                           const __grid_constant__ DeltaShape shape, const INTS(state_slots),
                           const INTS(accepted_path), const INTS(commit_len)) {
  pdl_wait();
  StateBlock block(layers.at[blockIdx.y], shape, blockIdx.x);
  const auto path = accepted_path + block.request * shape.nodes;
  const int slot = state_slots[block.request];
  const int length = live_nodes(commit_len[block.request], shape.nodes, slot, shape.slots);
  if (length == 0) return;

  block.load(slot);
  block.absorb_path(
      length, nullptr, [&](int step) { return clamp(path[step], 0, shape.nodes - 1); },
      [](int, const StagedNode&) {});
  block.store(slot);
}
