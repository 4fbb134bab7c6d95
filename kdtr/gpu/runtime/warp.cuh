// Reductions and scans over the lanes of a warp. Every lane must take part.
#pragma once

#include "runtime/ptx/ptx.cuh"

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

// Broadcasts lane 0's value. The compiler then knows that it is warp-uniform, and can keep it in a
// uniform register.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_index() { return warp_uniform(threadIdx.x / kWarpSize); }

// Butterfly reductions over each aligned group of `kLanes` lanes. Every lane gets the result.
template <int kLanes = kWarpSize, typename T>
__device__ inline T warp_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kLanes = kWarpSize>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2)
    value = max_no_ftz(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// Inclusive prefix sum within each aligned group of `kLanes` lanes.
template <int kLanes = kWarpSize, typename T>
__device__ inline T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() % kLanes >= step) value += lower;
  }
  return value;
}
