// The arguments of the delta rule's kernels.
// Defined by the launcher: TYPE and STATE_TYPE.
#pragma once

#include "recurrent/trees.cuh"
#include "runtime/warp.cuh"

using T = TYPE;
using State = STATE_TYPE;
constexpr float kNormEpsilon = 1e-6f;

// The launcher fills these two, so their layouts must match its declarations in Python.
struct DeltaLayer {
  State* state;
  const T *k, *v;
  const float *g, *beta, *channel_g;
};

struct DeltaShape {
  i64 state[3], q[3], k[3], v[3];                      // strides in elements
  int nodes, slots, group, heads, key_dim, value_dim;  // `group` value heads share a key head
  int state_is_aligned;                                // so that its rows are whole 16-byte vectors
};

__device__ inline i64 offset(const i64 (&strides)[3], i64 first, i64 second, i64 third) {
  return first * strides[0] + second * strides[1] + third * strides[2];
}
