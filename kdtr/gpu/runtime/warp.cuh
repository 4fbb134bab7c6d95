// Reductions and scans over the lanes of a warp. Every lane must take part.
#pragma once

#include "runtime/ptx/ptx.cuh"

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that all lanes hold the same value, which then needs no register in each.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Over each aligned group of `kLanes` lanes.
template <int kLanes = kWarpSize, typename T>
__device__ inline T warp_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kLanes = kWarpSize>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = exact_max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The sum over this lane and the lower ones of its aligned group of `kLanes`.
template <int kLanes = kWarpSize, typename T>
__device__ inline T warp_running_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() % kLanes >= step) value += lower;
  }
  return value;
}
